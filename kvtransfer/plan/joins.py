"""Turn moves into copies whose fragments are as large as the two pools allow.

A layout may declare as several planes what is one stretch of memory: a head's K and then its V, or
all the layers of a block. So planes, heads and tokens are joined wherever they are neighbours on
both sides. That depends only on the two pools, and is compiled once. Which blocks are neighbours
depends on the pull, and `Copy.fragments` joins those.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kvtransfer.layout import Ints
from kvtransfer.plan.copy import Axis, Copy, End, Row
from kvtransfer.plan.planner import Move
from kvtransfer.plan.runs import Runs
from kvtransfer.plan.selection import Selection

_ONCE = Axis(1, 0, 0)
"""An axis that is gone, because it was joined into the width."""
_VARIES = 0
"""The size of an axis whose length each pull decides."""


class _Loop(NamedTuple):
    """`width` bytes that are contiguous on both sides, and the axes along which they repeat."""

    block: Axis
    slot: Axis
    head: Axis
    channel: Axis
    width: int

    def widened(self) -> "_Loop":
        """The same bytes, with each axis that continues the width joined into it."""
        for name in ("channel", "head", "slot"):
            size, *strides = axis = getattr(self, name)
            if axis != _ONCE and (size == 1 or (size and strides == [self.width] * 2)):
                return self._replace(**{name: _ONCE, "width": self.width * size}).widened()
        return self

    def fragments(self, block_size: int) -> int:
        """How many fragments a whole block takes."""
        fused = self.slot.src_stride == self.slot.dst_stride == self.width
        slots = 1 if fused else self.slot.size or block_size
        return slots * self.head.size * self.channel.size


class _Span(NamedTuple):
    """One or more joined planes, by their addresses in block 0."""

    loop: _Loop
    dst: int
    src: int


class _Stencil(NamedTuple):
    """A copy without its blocks: the spans that share a loop."""

    loop: _Loop
    src: Ints
    dst: Ints

    def at(self, src: Sequence[Ints], dst: Sequence[Ints], counts: Ints) -> Copy:
        """The copy of some runs. `src` and `dst` each have the runs' blocks and their slots."""
        block, slot, head, channel, width = self.loop

        def end(side: int, planes: Ints, runs: Sequence[Ints]) -> End:
            offsets = runs[0] * block[side]
            if slot != _ONCE:
                offsets += runs[1] * slot[side]
            return End(planes, offsets, slot[side], head[side], channel[side])

        counts = np.ones_like(counts) if slot == _ONCE else counts
        row = Row(head.size, channel.size, width)
        return Copy(end(1, self.src, src), end(2, self.dst, dst), counts, row)


class _Compiled(NamedTuple):
    """The stencils for one set of moves between two pools."""

    any_run: list[_Stencil]
    whole_block: list[_Stencil]
    """For a run that fills its block on both sides. Empty unless that saves fragments."""


class Joiner:
    """Makes the copies from one source pool to one destination pool, given their tensors."""

    def __init__(self, src: Ints, dst: Ints) -> None:
        self.src, self.dst = src, dst
        self._compile = lru_cache(maxsize=1024)(lambda pairs: _compile(pairs, src, dst))

    def join(
        self, moves: Iterable[Move], theirs: Sequence[Ints], ours: Sequence[Ints]
    ) -> Iterator[tuple[list[Move], list[Copy]]]:
        """Yield each set of moves that share their blocks, and copies of exactly their bytes.

        `theirs` and `ours` are the block tables. Moves that convert are left out.
        """
        sets = defaultdict[tuple[Runs, int, int], list[Move]](list)
        for move in moves:
            if not move.converts:
                sets[move.runs, move.src.like.group, move.dst.like.group].append(move)
        for (runs, *_), members in sets.items():
            compiled = self._compile(tuple((move.src, move.dst) for move in members))
            first, counts = members[0], runs.counts
            src, dst = first.src.slots(runs, theirs), first.dst.slots(runs, ours)
            size = first.dst.group.block_size
            if not compiled.whole_block or runs.rows == size * len(runs):
                alike = compiled.whole_block or compiled.any_run
                yield members, [stencil.at(src, dst, counts) for stencil in alike]
                continue
            whole = counts == size
            copies = [
                stencil.at([at[kept] for at in src], [at[kept] for at in dst], counts[kept])
                for stencils, kept in ((compiled.whole_block, whole), (compiled.any_run, ~whole))
                if kept.any()
                for stencil in stencils
            ]
            yield members, copies


def _compile(pairs: Sequence[tuple[Selection, Selection]], src: Ints, dst: Ints) -> _Compiled:
    def stencils(slots: int) -> list[_Stencil]:
        return _join([span for pair in pairs for span in _spans(*pair, src, dst, slots)])

    def cost(stencils: list[_Stencil]) -> int:
        return sum(len(each.src) * each.loop.fragments(size) for each in stencils)

    (theirs, ours), any_run = pairs[0], stencils(_VARIES)
    size = ours.group.block_size
    whole = stencils(size) if theirs.group.block_size == size else any_run
    return _Compiled(any_run, whole if cost(whole) < cost(any_run) else [])


def _spans(theirs: Selection, ours: Selection, src: Ints, dst: Ints, slots: int) -> list[_Span]:
    row, strides = ours.row, (theirs.like.strides, ours.like.strides)
    sizes, width = (_VARIES, slots, row.heads, row.channels), row.itemsize
    if ours.like.opaque:
        sizes, width = (_VARIES, 1, 1, 1), math.prod(row)
    block, slot, head, channel = map(Axis, sizes, *strides)
    loop = _Loop(block, slot, head, channel, width)
    starts = zip(ours.starts(dst).tolist(), theirs.starts(src).tolist(), strict=True)
    return [_Span(loop, *pair) for pair in starts]


def _join(spans: list[_Span]) -> list[_Stencil]:
    """Join spans until nothing changes, since one join can make further planes neighbours."""
    while True:
        spans = [span._replace(loop=span.loop.widened()) for span in spans]
        spans.sort(key=lambda span: (span.loop[:-1], span.dst))
        joined = spans[:1]
        for span in spans[1:]:
            if both := _as_one(joined[-1], span):
                joined[-1] = both
            else:
                joined.append(span)
        if len(joined) == len(spans):
            break
        spans = joined
    stencils = []
    for loop, members in groupby(sorted(joined), key=lambda span: span.loop):
        _, dst, src = zip(*members, strict=True)
        stencils.append(_Stencil(loop, np.array(src), np.array(dst)))
    return stencils


def _as_one(first: _Span, second: _Span) -> _Span | None:
    """Both as one span, if the second begins where the first ends, within one block."""
    loop, width = first.loop, first.loop.width + second.loop.width
    touch = second.src - first.src == second.dst - first.dst == loop.width
    # Tensors that touch but do not interleave may be separate allocations.
    if touch and loop[:-1] == second.loop[:-1] and width <= min(loop.block[1:]):
        return first._replace(loop=loop._replace(width=width))
    return None
