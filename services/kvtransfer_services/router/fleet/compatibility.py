"""Which workers can serve together. Pure, so routers that see the same fleet agree."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from kvtransfer.errors import TransferError
from kvtransfer.layout import KVLayout
from kvtransfer.model.fingerprint import DRAFTER, Fingerprint, Side, difference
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


def misfits(own: Side, listed: Sequence[tuple[str, Kind]]) -> list[str | None]:
    """For each live worker, given with the role that it is listed under: why it may not serve.

    `own` is the router's model. Workers of different fingerprints never pair, so never conflict.
    """
    alone = [_misfit(role, kind, own) for role, kind in listed]
    groups = defaultdict[str, Counter[Kind]](Counter)
    for (_, kind), reason in zip(listed, alone, strict=True):
        if not reason:
            groups[kind.model][kind] += 1
    together = {kind: why for group in groups.values() for kind, why in _strangers(group).items()}
    return [reason or together.get(kind) for (_, kind), reason in zip(listed, alone, strict=True)]


def _misfit(role: str, kind: Kind, own: Side) -> str | None:
    """Any weights will do. Another config will not: the tokenizer might not be that model's."""
    if kind.role != role:
        return f"its role is {kind.role}, not {role}; list it under --{kind.role}"
    ours, theirs = (Fingerprint.parse(model).config for model in (own.model, kind.model))
    if ours == theirs:
        return None
    fields = {name: text for name, text in kind.layouts[0].config.items() if name[:2] != "--"}
    fields.pop(DRAFTER, None)  # The router has no options of an engine's to compare.
    differs = difference(Side("in the worker", theirs, fields), own._replace(model=ours))
    return f"its model is {kind.model}, and {differs}; give the router and its workers one config"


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
