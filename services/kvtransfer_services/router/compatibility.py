"""Which workers may take traffic, and which one takes a request. Every decision is pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvtransfer.client import WorkerInfo


@dataclass(frozen=True)
class Candidate:
    address: str
    load: int
    """This router's requests in progress there."""


def least_loaded(candidates: Sequence[Candidate], turn: int) -> Candidate:
    """Ties rotate with `turn`, or an idle fleet would send everything to its first worker."""
    least = min(candidate.load for candidate in candidates)
    tied = [candidate for candidate in candidates if candidate.load == least]
    return tied[turn % len(tied)]


def agreed_model(own: str, reported: Iterable[str]) -> str:
    """The fingerprint that a worker must have, given the router's own and those of all workers.

    The router needs no weights, so its copy of the model may be of another revision than any
    worker's. Then the commonest revision wins. Another config never does: the tokenizer would
    not be that model's.
    """
    config = own.partition("@")[0]
    votes = Counter(model for model in reported if model.partition("@")[0] == config)
    return own if own in votes else max(votes, key=votes.__getitem__, default=own)


def misfit(info: WorkerInfo, role: str, model: str) -> str | None:
    """Why a worker may not serve in this role, if so."""
    if info.role != role:
        return f"its role is {info.role}, not {role}; list it under --{info.role}"
    if info.layout.model != model:
        return f"its model is {info.layout.model}, not {model}; load one checkpoint everywhere"
    return None
