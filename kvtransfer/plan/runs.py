"""Cut a range of tokens into runs that are contiguous on both sides."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from kvtransfer.layout import Group, Ints
from kvtransfer.plan.copy import total


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of tokens. Run `r` is `counts[r]` rows of one block, from token `starts[r]` on."""

    starts: Ints
    counts: Ints

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, part: slice) -> "Runs":
        return Runs(self.starts[part], self.counts[part])

    @cached_property
    def rows(self) -> int:
        return total(self.counts)

    @cached_property
    def _pages(self) -> dict[tuple[int, int, int], tuple[Ints, Ints]]:
        return {}

    def pages(self, group: Group) -> tuple[Ints, Ints]:
        """Where each run begins: its place in a block table, and its slot. Like sides share it."""
        if (paging := (group.block_size, group.ranks, group.interleave)) not in self._pages:
            pages = (rows := group.row(self.starts)) // group.block_size
            self._pages[paging] = pages, rows - pages * group.block_size
        return self._pages[paging]

    def split(self, most: int, group: Group) -> "list[Runs]":
        """Split the runs into parts of at most `most` rows. `group` is that of either side."""
        if self.rows <= most:
            return [self]
        firsts = np.cumsum(self.counts) - self.counts
        cuts = np.union1d(firsts, np.arange(0, self.rows, most))
        run = np.searchsorted(firsts, cuts, side="right") - 1
        starts = group.token(group.row(self.starts[run]) + cuts - firsts[run])
        finer = Runs(starts, np.diff(cuts, append=self.rows))
        bounds = np.searchsorted(cuts, np.arange(0, self.rows + most, most)).tolist()
        return [finer[a:b] for a, b in pairwise(bounds)]


def cut(tokens: range, src: Group, dst: Group) -> dict[int, Runs]:
    """The destination's share of `tokens`, by the source rank that holds it."""
    first, last = dst.rows(tokens.start), dst.rows(tokens.stop)
    if first >= last:
        return {}
    # No boundary of a block or of the interleave falls inside an aligned grain.
    turns = [group.interleave for group in (src, dst) if group.ranks > 1]
    grain = math.gcd(src.block_size, dst.block_size, *turns)
    edges = np.arange(first // grain * grain, last + grain, grain)
    edges[0], edges[-1] = first, last
    rows, counts = edges[:-1], edges[1:] - edges[:-1]
    starts = dst.token(rows)
    if src.ranks == 1:
        return {0: _join(starts, counts, rows, src, dst, grain)}

    owners = src.owner(starts).astype(np.min_scalar_type(src.ranks))  # Narrow keys sort by radix.
    order = np.argsort(owners, kind="stable")
    runs = _join(starts[order], counts[order], rows[order], src, dst, grain)
    bounds = np.searchsorted(src.owner(runs.starts), np.arange(src.ranks + 1)).tolist()
    return {
        rank: runs[bounds[rank] : bounds[rank + 1]]
        for rank in range(src.ranks)
        if bounds[rank] < bounds[rank + 1]
    }


def _join(starts: Ints, counts: Ints, dst_rows: Ints, src: Group, dst: Group, grain: int) -> Runs:
    """Join each grain to the one before, where it goes on in the same block on both sides."""
    if grain >= min(src.block_size, dst.block_size):
        return Runs(starts, counts)
    joins = dst_rows[:-1] + counts[:-1] == dst_rows[1:]
    if not joins.any():
        return Runs(starts, counts)
    src_rows, owners = src.row(starts), src.owner(starts)
    joins &= (src_rows[:-1] + counts[:-1] == src_rows[1:]) & (owners[:-1] == owners[1:])
    joins &= (src_rows[1:] % src.block_size != 0) & (dst_rows[1:] % dst.block_size != 0)
    heads = np.flatnonzero(np.concatenate([[True], ~joins]))
    return Runs(starts[heads], np.add.reduceat(counts, heads))


def whole_pages(tokens: range, group: Group) -> dict[int, Runs]:
    """One run of one "row" for each page that `tokens` touch, between equal geometries."""
    first, last = group.rows(tokens.start), group.rows(tokens.stop)
    if first >= last:
        return {}
    rows = np.arange(first - first % group.block_size, last, group.block_size)
    return {group.rank: Runs(group.token(rows), np.ones_like(rows))}
