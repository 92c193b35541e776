"""Times a pull's planning, from block tables to addresses, once the peer's layout is known."""

import time
import tracemalloc
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from kvtransfer.plan import Joiner, Planner, block_tables
from kvtransfer_services.bench.transfer.shapes import Shape

LENGTHS = [4096 * 4**power for power in range(5)]


@dataclass(frozen=True)
class PlanningCost:
    """The time and the memory that one plan takes."""

    tokens: int
    median_ms: float
    peak_bytes: int


def cost(shape: Shape, tokens: int, repeats: int) -> PlanningCost:
    shape = replace(shape, tokens=tokens)
    source, destination = shape.source, shape.destination
    planner, tables = Planner([source], destination), shape.draw(np.random.default_rng(0))
    bases = np.arange(len(source.tensors)) << 40
    joiner, blocks = Joiner(bases, bases), tables.ours.tolist()
    pool = shape.pool_blocks(destination)

    def plan() -> float:
        began = time.perf_counter()
        ours = block_tables(destination, pool, blocks, range(tokens), tokens)
        joined = list(joiner.join(planner.plan(0, tokens), [tables.theirs], ours))
        seconds = time.perf_counter() - began
        assert sum(copy.nbytes for _, copies in joined for copy in copies) == shape.nbytes
        return seconds

    milliseconds = median(plan() for _ in range(repeats)) * 1e3
    tracemalloc.start()
    try:
        plan()
        return PlanningCost(tokens, milliseconds, tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
