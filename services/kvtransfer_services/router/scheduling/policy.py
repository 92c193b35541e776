"""Chooses the worker that takes a request. Pure, so that `bench trace` runs the code that serves.

A policy gives each candidate a cost, and the cheapest wins. Of equals, the one that has rested
longest wins, so ties rotate.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from kvtransfer.errors import ConfigError

if TYPE_CHECKING:  # The command line lists the policies, and must start without numpy.
    from kvtransfer_services.router.fleet.index import Chain, KeySpace
    from kvtransfer_services.router.fleet.worker import WorkerState

MISS_WEIGHT = 4
"""The cost of a token that must be computed again, which also delays everyone behind it."""
LOAD_WEIGHT = 1 / 4
"""The cost of a token that must be loaded from the store: far less, but not nothing."""
REQUEST_TOKENS = 256
"""The cost of a request in progress, however short it is."""
REST_CREDIT = 1 / 8
"""The share of a prompt that a worker is let off for each round in which it was passed over.

Without it, the first worker to cache a common system prompt would get all of a light load, while
the other caches stayed empty.
"""
EXCESS_WEIGHT = 8
"""The cost, in prompts, of having computed more than the others. A worker that is idle just now
is no bargain if it does the most in the long run, since its cache also turns over fastest."""
MOST_EXCESS = 1 / 4
"""The most excess that counts. A worker with more is taken to be the faster machine."""
_HALF_LIFE = 1 << 22
"""The tokens of each worker's work after which the past counts half."""
_NOISE = 1 << 12
"""A lead of this many tokens is chance, and must not keep ties from rotating."""


class Candidate(NamedTuple):
    """What a policy knows of one worker, for one prompt."""

    requests: int
    backlog: int
    """Tokens that a prefill worker has yet to compute, or that a decode worker attends to."""
    cached: int
    """Tokens of this prompt that it holds."""
    rested: float
    """Rounds since it was last chosen. A round is as many choices as there are candidates."""
    excess: float = 0.0
    """By what share it has lately computed more than the average worker, if it has."""
    stored: int = 0
    """Tokens of this prompt that it could load from the store."""


Policy = Callable[[Candidate, int], float]
"""The cost of giving a candidate a prompt of so many tokens."""


def cache_aware(candidate: Candidate, tokens: int) -> float:
    """Weigh the queue against the cache, in tokens. A slow worker's backlog simply lasts longer."""
    requests, backlog, cached, rested, excess, stored = candidate
    queue = backlog + REQUEST_TOKENS * requests
    fairness = EXCESS_WEIGHT * min(excess, MOST_EXCESS) - REST_CREDIT * rested
    loaded = max(stored - cached, 0)
    lacks = MISS_WEIGHT * (tokens - cached - loaded) + LOAD_WEIGHT * loaded
    return queue + lacks + fairness * tokens


def least_load(candidate: Candidate, tokens: int) -> float:
    return candidate.requests


def round_robin(candidate: Candidate, tokens: int) -> float:
    return 0


POLICIES: Mapping[str, Policy] = {
    "cache-aware": cache_aware,
    "least-load": least_load,
    "round-robin": round_robin,
}


def policy_named(name: str) -> Policy:
    """Look up a policy. Underscores do for hyphens, as other routers spell the names that way."""
    if (policy := POLICIES.get(name.replace("_", "-"))) is None:
        raise ConfigError(f"--policy is {name}; choose {', '.join(POLICIES)}")
    return policy


def choose(policy: Policy, candidates: Sequence[Candidate], tokens: int) -> int:
    """Return the position of the cheapest candidate."""
    costs = [(policy(candidate, tokens), -candidate.rested) for candidate in candidates]
    return costs.index(min(costs))


_State = TypeVar("_State", bound="WorkerState")


class Pick(NamedTuple, Generic[_State]):
    """The chosen worker, and what is cached of the prompt."""

    worker: _State
    cached: int
    """How many of the prompt's tokens it is thought to hold, or to be able to load."""
    holder: _State
    """The worker that holds the most, which load may have ruled out."""
    held: int
    candidate: Candidate
    among: int


@dataclass
class Balancer:
    """Chooses among the workers of one role."""

    policy: Policy
    choices: int = 0

    def pick(
        self,
        workers: Sequence[_State],
        chains: Mapping["KeySpace", "Chain"],
        tokens: int,
        stored: Mapping["KeySpace", int] = {},
    ) -> Pick[_State]:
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
        if mean > _HALF_LIFE:
            for worker in workers:
                worker.computed /= 2
        holder = matches.index(max(matches))
        cached = max(matches[winner], candidates[winner].stored)
        most = workers[holder], matches[holder]
        return Pick(workers[winner], cached, *most, candidates[winner], len(workers))
