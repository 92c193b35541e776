"""The caches that the transfer benchmark moves."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvtransfer.layout import Ints, KVLayout, Part, Sharding

_MIN_POOL_TOKENS = 8192


class BlockTables(NamedTuple):
    """One request's blocks, in the source's pool and in the destination's."""

    theirs: Ints
    ours: Ints


@dataclass(frozen=True)
class Shape:
    """A cache to move. The source holds all of it, and the destination one rank of `sharding`."""

    parts: tuple[Part, ...]
    block_size: int
    tokens: int = 4096
    sharding: Sharding = field(default_factory=Sharding)
    rank: int = 0
    order: str = "nhd"

    @cached_property
    def source(self) -> KVLayout:
        return replace(self, sharding=Sharding(), rank=0).destination

    @cached_property
    def destination(self) -> KVLayout:
        size, order, sharding = self.block_size, self.order, self.sharding
        return KVLayout.from_parts(
            "bench", self.parts, block_size=size, order=order, sharding=sharding, rank=self.rank
        )

    def pool_blocks(self, layout: KVLayout) -> int:
        """Return room for twice the request or more, so that no pool stays in the CPU's cache."""
        return layout.groups[0].blocks(max(2 * self.tokens, _MIN_POOL_TOKENS))

    @property
    def nbytes(self) -> int:
        rows = self.destination.groups[0].rows(self.tokens)
        return rows * sum(plane.row_bytes for plane in self.destination.planes)

    def draw(self, random: np.random.Generator, run: int | None = 1) -> BlockTables:
        """Draw random blocks in runs of `run` neighbours, or all in one run if it is None."""

        def table(layout: KVLayout) -> Ints:
            pool, count = self.pool_blocks(layout), layout.groups[0].blocks(self.tokens)
            if run is None or run >= count:
                return np.arange(count) + random.integers(pool - count + 1)
            firsts = random.permutation(pool // run) * run
            return np.add.outer(firsts, np.arange(run)).ravel()[:count]

        return BlockTables(table(self.source), table(self.destination))

    def rows(self, tables: BlockTables) -> tuple[Ints, Ints]:
        """Return the rows that a request reads and writes, found without the planner."""
        group, slots = self.destination.groups[0], np.arange(self.block_size)
        mine = np.arange(group.rank, self.tokens, group.ranks)
        read, written = (np.add.outer(table * len(slots), slots).ravel() for table in tables)
        return read[mine], written[: len(mine)]


def _gqa(layers: int, heads: int) -> tuple[Part, ...]:
    return tuple(Part(i, name, heads, 128, "bfloat16") for i in range(layers) for name in "kv")


_MLA = tuple(Part(layer, "latent", 1, 576, "bfloat16") for layer in range(61))

SHAPES = {
    "mla64": Shape(_MLA, 64),
    "mla16": Shape(_MLA, 16),
    "gqa": Shape(_gqa(80, 2), 16),
    "vllm-gqa": Shape(_gqa(32, 8), 16, order="lbnhpd"),
    "reshard": Shape(_gqa(32, 8), 16, sharding=Sharding(tp=4), rank=1),
    "short": Shape(_MLA, 64, tokens=128),
    "dcp": Shape(_MLA, 64, tokens=16384, sharding=Sharding(tp=4, dcp=4), rank=1),
}
