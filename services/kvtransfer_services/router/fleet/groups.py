"""Workers with one fingerprint form a group. KV, and an answer that has begun, stay within it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvtransfer.model.fingerprint import Side, difference
from kvtransfer_services.router.fleet.worker import Worker


@dataclass(frozen=True)
class Group:
    fingerprint: str
    prefill: list[Worker]
    decode: list[Worker]
    reason: str | None
    """Why its prefill workers wait, if it has no decode worker."""

    @property
    def state(self) -> str:
        if not self.decode:
            return "waiting"
        return "disaggregated" if self.prefill else "decode-only"


def groups_of(workers: Sequence[Worker]) -> list[Group]:
    """The groups of workers that are fit to serve."""
    decoders, groups = [worker for worker in workers if worker.role == "decode"], []
    for model in dict.fromkeys(worker.model for worker in workers):
        prefill = [each for each in workers if (each.model, each.role) == (model, "prefill")]
        decode = [each for each in decoders if each.model == model]
        groups.append(Group(model, prefill, decode, None if decode else _why(prefill[0], decoders)))
    return groups


def _why(prefill: Worker, decoders: Sequence[Worker]) -> str:
    def side(where: str, worker: Worker) -> Side:
        return Side(where, worker.model, worker.info.layout.config if worker.info else {})

    if not decoders:
        return "no decode worker is ready"
    differs = difference(side("here", prefill), side("there", decoders[0]))
    return f"no decode worker has its model; compared with {decoders[0].address}, {differs}"


@dataclass(eq=False)
class Affinity:
    """Keeps all choices of one request in one group. Until its first token, it may still move."""

    model: str | None = None
    begun: bool = False
    deserted_at: float | None = None
    """Since when it has waited for its group to have a decode worker."""
    _calls: int = 0

    def among(self, workers: list[Worker]) -> list[Worker]:
        return [each for each in workers if each.model == self.model] if self.model else workers

    @contextmanager
    def calling(self, worker: Worker) -> Iterator[None]:
        self.model, self.deserted_at, self._calls = worker.model, None, self._calls + 1
        try:
            yield
        finally:
            self._calls -= 1
            if not (self._calls or self.begun):
                self.model = None
