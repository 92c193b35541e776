"""Which workers can serve together. Pure, so routers that see the same fleet agree."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from kvtransfer.errors import TransferError
from kvtransfer.layout import KVLayout
from kvtransfer.plan import Planner


@dataclass(frozen=True, eq=False)
class Kind:
    """All that decides whether a worker fits. Workers that are alike share one, from `kind_of`."""

    role: str
    layouts: tuple[KVLayout, ...]
    """One for each rank."""
    allow_lossy: bool

    @property
    def model(self) -> str:
        return self.layouts[0].model


kind_of = lru_cache(maxsize=256)(Kind)


def misfits(fingerprint: str, listed: Sequence[tuple[str, Kind]]) -> list[str | None]:
    """For each worker, given with the role that it is listed under: why it may not serve, if so."""
    model = agreed_model(fingerprint, (kind.model for _, kind in listed))
    alone = [_misfit(role, kind, model) for role, kind in listed]
    kinds = Counter(kind for (_, kind), reason in zip(listed, alone, strict=True) if not reason)
    together = _strangers(kinds)
    return [reason or together.get(kind) for (_, kind), reason in zip(listed, alone, strict=True)]


def agreed_model(own: str, reported: Iterable[str]) -> str:
    """The fingerprint that a worker must have, given the router's own and those of all workers.

    The router needs no weights, so its copy of the model may be of another revision than any
    worker's. Then the commonest revision wins. Another config never does: the tokenizer would
    not be that model's.
    """
    config = own.partition("@")[0]
    votes = Counter(model for model in reported if model.partition("@")[0] == config)
    # After a "+", an engine says what else its KV depends on.
    ours = [model for model in votes if model.partition("+")[0] == own]
    return max(ours or votes, key=votes.__getitem__, default=own)


def _misfit(role: str, kind: Kind, model: str) -> str | None:
    if kind.role != role:
        return f"its role is {kind.role}, not {role}; list it under --{kind.role}"
    if kind.model != model:
        return f"its model is {kind.model}, not {model}; load one checkpoint everywhere"
    return None


def _strangers(workers: Counter[Kind]) -> dict[Kind, str]:
    """Who must stay out so that every decode worker can pull from every prefill worker.

    Each kind of prefill worker proposes a fleet: the decode workers that can pull from it, and the
    prefill workers that all of those can pull from. The largest wins. If none has a decode worker,
    the prefill workers stay out, since decode can serve alone.
    """
    sources = [kind for kind in workers if kind.role == "prefill"]
    readers = [kind for kind in workers if kind.role == "decode"]

    def sources_unfit_for(kept: Sequence[Kind]) -> dict[Kind, str]:
        return {source: why for source in sources for to in kept if (why := _obstacle(source, to))}

    proposals = []
    for source in sources:
        out = {reader: why for reader in readers if (why := _obstacle(source, reader))}
        if kept := [reader for reader in readers if reader not in out]:
            proposals.append(out | sources_unfit_for(kept))
    if not proposals:
        return sources_unfit_for(readers)
    return min(proposals, key=lambda out: sum(workers[kind] for kind in out))


@lru_cache(maxsize=1024)
def _obstacle(source: Kind, reader: Kind) -> str | None:
    """The planner has the last word on what can move, so it is asked."""
    try:
        for layout in reader.layouts:
            Planner(source.layouts, layout, allow_lossy=reader.allow_lossy)
    except TransferError as error:
        return f"KV cannot move from prefill to decode: {error}"
    return None
