"""How long the router takes to choose, with the hashing of the prompt."""

import random
import time
from statistics import median

from kvtransfer.keys import Prompt
from kvtransfer_services.router.fleet.index import CAPACITY, Chains, KeySpace
from kvtransfer_services.router.scheduling.balancer import Balancer, Standing
from kvtransfer_services.router.scheduling.policy import cache_aware

_SPACE = KeySpace("model", "bfloat16", 16)
_REPEATS = 500


def decision(tokens: int, count: int) -> dict[str, float]:
    """Among `count` workers of one role. Each has a full index, with a part of the prompt in it."""
    prompt = Prompt(random.choices(range(1 << 16), k=tokens))
    keys, workers = Chains(prompt)[_SPACE].keys[:CAPACITY], []
    for _ in range(count):
        workers.append(worker := Standing(space=_SPACE, backlog=random.randrange(10_000)))
        worker.index.update(random.getrandbits(64) for _ in range(CAPACITY - len(keys)))
        worker.index.update(keys[: random.randint(0, len(keys))])
    balancer, times = Balancer(cache_aware), []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        balancer.pick(workers, Chains(prompt), tokens)
        times.append((time.perf_counter() - began) * 1e3)
    return {"median_ms": median(times), "p99_ms": sorted(times)[_REPEATS * 99 // 100]}
