"""Decides which workers can serve together. Pure, so routers that see the same fleet agree."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from kvtransfer import KVLayout, TransferError
from kvtransfer.model.fingerprint import DRAFTER, Fingerprint, Side, difference
from kvtransfer.plan import Planner


@dataclass(frozen=True, eq=False)
class WorkerSpec:
    """All that decides whether a worker fits. Alike workers share one, from `spec_of`."""

    role: str
    layouts: tuple[KVLayout, ...]
    """One for each rank."""
    allow_lossy: bool

    @property
    def model(self) -> str:
        return self.layouts[0].model


spec_of = lru_cache(maxsize=256)(WorkerSpec)


def incompatibilities(own: Side, listed: Sequence[tuple[str, WorkerSpec]]) -> list[str | None]:
    """Say why each live worker may not serve, or None. Each comes with its listed role.

    `own` is the router's model. Workers of different fingerprints never pair, so never conflict.
    """
    alone = [_check_alone(role, spec, own) for role, spec in listed]
    groups = defaultdict[str, Counter[WorkerSpec]](Counter)
    for (_, spec), reason in zip(listed, alone, strict=True):
        if not reason:
            groups[spec.model][spec] += 1
    together = {spec: why for group in groups.values() for spec, why in _excluded(group).items()}
    return [reason or together.get(spec) for (_, spec), reason in zip(listed, alone, strict=True)]


def _check_alone(role: str, spec: WorkerSpec, own: Side) -> str | None:
    """Check a worker's role and config, on which the tokenizer depends. Any weights will do."""
    if spec.role != role:
        return f"its role is {spec.role}, not {role}; list it under --{spec.role}"
    ours, theirs = (Fingerprint.parse(model).config for model in (own.model, spec.model))
    if ours == theirs:
        return None
    fields = {name: text for name, text in spec.layouts[0].config.items() if name[:2] != "--"}
    fields.pop(DRAFTER, None)  # The router has no options of an engine's to compare.
    differs = difference(Side("in the worker", theirs, fields), own._replace(model=ours))
    return f"its model is {spec.model}, and {differs}; give the router and its workers one config"


def _excluded(workers: Counter[WorkerSpec]) -> dict[WorkerSpec, str]:
    """Find who must stay out so that every decode worker can pull from every prefill worker.

    Each kind of prefill worker proposes a fleet: the decode workers that can pull from it, and the
    prefill workers that all of those can pull from. The largest wins. If none has a decode worker,
    the prefill workers stay out, since decode can serve alone.
    """
    sources = [spec for spec in workers if spec.role == "prefill"]
    readers = [spec for spec in workers if spec.role == "decode"]

    def sources_unfit_for(kept: Sequence[WorkerSpec]) -> dict[WorkerSpec, str]:
        return {
            source: why for source in sources for to in kept if (why := _check_pair(source, to))
        }

    proposals = []
    for source in sources:
        out = {reader: why for reader in readers if (why := _check_pair(source, reader))}
        if kept := [reader for reader in readers if reader not in out]:
            proposals.append(out | sources_unfit_for(kept))
    if not proposals:
        return sources_unfit_for(readers)
    return min(proposals, key=lambda out: sum(workers[spec] for spec in out))


@lru_cache(maxsize=1024)
def _check_pair(source: WorkerSpec, reader: WorkerSpec) -> str | None:
    """Ask the planner why KV cannot move from one to the other. None means that it can."""
    try:
        for layout in reader.layouts:
            Planner(source.layouts, layout, allow_lossy=reader.allow_lossy)
    except TransferError as error:
        return f"KV cannot move from prefill to decode: {error}"
    return None
