"""What a router believes of each worker, and the choice that follows. No sockets and no clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from kvtransfer_services.router.fleet.index import Chain, KeySpace, PrefixIndex
from kvtransfer_services.router.scheduling.policy import Candidate, Policy, choose

_NO_SPACE = KeySpace("", "", 1)
_MEMORY = 1 << 22
"""Tokens of each worker's work after which the past counts half."""
_NOISE = 1 << 12
"""A lead of this many tokens is chance, and must not keep ties from rotating."""


@dataclass(eq=False, kw_only=True)
class Standing:
    space: KeySpace = _NO_SPACE
    index: PrefixIndex = field(default_factory=PrefixIndex)
    requests: int = 0
    backlog: int = 0
    chosen_at: int = 0
    uses_store: bool = False
    computed: float = 0
    """Tokens that it was lately given to prefill."""


_Standing = TypeVar("_Standing", bound=Standing)


class Pick(NamedTuple, Generic[_Standing]):
    worker: _Standing
    cached: int
    """How many of the prompt's tokens it is thought to hold, or to be able to load."""
    holder: _Standing
    """The worker that holds the most, which load may have ruled out."""
    held: int


@dataclass
class Balancer:
    """Chooses among the workers of one role."""

    policy: Policy
    choices: int = 0

    def pick(
        self,
        workers: Sequence[_Standing],
        chains: Mapping[KeySpace, Chain],
        tokens: int,
        stored: Mapping[KeySpace, int] = {},
    ) -> Pick[_Standing]:
        self.choices += 1
        mean = sum(worker.computed for worker in workers) / len(workers)
        matches = [worker.index.match(chains[worker.space]) for worker in workers]
        candidates = [
            Candidate(
                worker.requests,
                worker.backlog,
                cached,
                (self.choices - worker.chosen_at) / len(workers),
                max(worker.computed - mean - _NOISE, 0) / (mean + _NOISE),
                stored.get(worker.space, 0) if worker.uses_store else 0,
            )
            for worker, cached in zip(workers, matches, strict=True)
        ]
        winner = choose(self.policy, candidates, tokens)
        workers[winner].chosen_at = self.choices
        if mean > _MEMORY:
            for worker in workers:
                worker.computed /= 2
        holder = matches.index(max(matches))
        cached = max(matches[winner], candidates[winner].stored)
        return Pick(workers[winner], cached, workers[holder], matches[holder])
