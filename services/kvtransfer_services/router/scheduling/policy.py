"""Which worker takes a request. Pure, so that `bench trace` runs the very code that serves.

A policy gives each candidate a cost, and the cheapest wins. Of equals, the one that has rested
longest wins, so ties rotate.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvtransfer.errors import ConfigError

MISS_WEIGHT = 4
"""A token that must be computed again also delays everyone behind it, so it counts for several."""
LOAD_WEIGHT = 1 / 4
"""A token that must be loaded from the store is far cheaper than that, but not free."""
REQUEST_TOKENS = 256
"""What a request weighs however short it is."""
REST_CREDIT = 1 / 8
"""The share of a prompt that a worker is let off for each round in which it was passed over.

Without it, the first worker to cache a common system prompt would get all of a light load, while
the other caches stayed empty.
"""
EXCESS_WEIGHT = 8
"""What it costs, in prompts, to have computed more than the others. A worker that is idle just now
is no bargain if it does the most in the long run, since its cache also turns over fastest."""
MOST_EXCESS = 1 / 4
"""Beyond this it is taken to be the faster machine."""


class Candidate(NamedTuple):
    requests: int
    """In progress there."""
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
    """Time is counted in tokens. A slow worker needs no speed of its own: its backlog lasts."""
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
    """Underscores do for hyphens, as other routers spell these names that way."""
    if (policy := POLICIES.get(name.replace("_", "-"))) is None:
        raise ConfigError(f"--policy is {name}; choose {', '.join(POLICIES)}")
    return policy


def choose(policy: Policy, candidates: Sequence[Candidate], tokens: int) -> int:
    """The position of the winner."""
    costs = [(policy(candidate, tokens), -candidate.rested) for candidate in candidates]
    return costs.index(min(costs))
