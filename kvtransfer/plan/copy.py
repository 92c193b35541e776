"""A copy, as the kernels take it: addresses, strides and counts, and no model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from kvtransfer.layout import Ints

FEW = 256
"""Python goes through this many numbers faster than numpy starts, when the caches are cold."""


def lowest(numbers: Ints) -> int:
    return int(min(numbers.tolist()) if len(numbers) <= FEW else numbers.min())


def highest(numbers: Ints) -> int:
    return int(max(numbers.tolist()) if len(numbers) <= FEW else numbers.max())


def total(numbers: Ints) -> int:
    return int(sum(numbers.tolist()) if len(numbers) <= FEW else numbers.sum())


class Row(NamedTuple):
    """The shape of one token in one plane."""

    heads: int
    channels: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.heads * self.channels * self.itemsize


class Axis(NamedTuple):
    """One loop of a copy: its length, and its step in bytes on each side."""

    size: int
    src_stride: int
    dst_stride: int


class Loops(NamedTuple):
    """The loops of a copy. A token is `outer.size * inner.size` fragments of `width` bytes."""

    outer: Axis
    inner: Axis
    width: int
    fused: bool
    """The tokens of a run are adjacent on both sides, so their fragments join up."""


@dataclass(frozen=True, eq=False)
class End:
    """One side of a copy. A value is at `planes[p] + runs[r]`, plus its indexes times strides."""

    planes: Ints
    runs: Ints
    token_stride: int
    head_stride: int
    channel_stride: int
    staging: bool = False
    """The bytes are read again at once, so they had best stay in the processor's cache."""

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.token_stride, self.head_stride, self.channel_stride

    @classmethod
    def packed(cls, address: int, planes: int, counts: Ints, row: Row) -> "End":
        """A dense buffer: [plane][token][head][channel]."""
        ends = np.cumsum(counts) * row.nbytes
        starts = address + np.arange(planes) * int(ends[-1])
        runs = ends - counts * row.nbytes
        return cls(starts, runs, row.nbytes, row.channels * row.itemsize, row.itemsize, True)


@dataclass(frozen=True, eq=False)
class Copy:
    """One kernel launch. For every plane and run `r`, it copies `counts[r]` rows."""

    src: End
    dst: End
    counts: Ints
    row: Row

    @cached_property
    def nbytes(self) -> int:
        return len(self.src.planes) * int(self.counts.sum()) * self.row.nbytes

    @cached_property
    def longest(self) -> int:
        """The most rows in one run."""
        return highest(self.counts)

    def parts(self, limit: int) -> Iterator["Copy"]:
        """Split the copy into copies of at most `limit` bytes, or of one run of one plane."""
        if self.nbytes <= limit:
            yield self
            return
        planes, runs = len(self.src.planes), len(self.counts)
        plane_step = max(limit * planes // self.nbytes, 1)
        run_step = runs
        if self.nbytes > limit * planes:
            run_step = max(limit // (self.longest * self.row.nbytes), 1)
        for plane, run in product(range(0, planes, plane_step), range(0, runs, run_step)):
            some = slice(run, run + run_step)
            src, dst = (
                replace(end, planes=end.planes[plane : plane + plane_step], runs=end.runs[some])
                for end in (self.src, self.dst)
            )
            yield Copy(src, dst, self.counts[some], self.row)

    @property
    def fragment_count(self) -> int:
        """The length of `fragments`, without listing them."""
        outer, inner, _, fused = self.loops()
        spans = len(self._stretches[0]) if fused or self._single_rows else int(self.counts.sum())
        return len(self.src.planes) * spans * outer.size * inner.size

    def fragments(self) -> Ints:
        """Three rows: the source, the destination and the size of each contiguous piece."""
        outer, inner, *_ = self.loops()
        src, dst, sizes = self._stretches
        table = np.empty((3, len(self.src.planes), len(sizes), outer.size * inner.size), np.int64)
        for side, end, runs in ((1, self.src, src), (2, self.dst, dst)):
            within = np.add.outer(*(np.arange(axis.size) * axis[side] for axis in (outer, inner)))
            table[side - 1] = np.add.outer(np.add.outer(end.planes, runs), within.ravel())
        table[2] = sizes[:, None]
        return table.reshape(3, -1)

    @property
    def _single_rows(self) -> bool:
        """Whether each run is a single row, such as a whole page."""
        return self.longest == 1

    @cached_property
    def _stretches(self) -> tuple[Ints, Ints, Ints]:
        """Offsets and sizes within a plane, with the runs that touch on both sides joined.

        They are joined by address and not by token, since an allocator that frees a request's
        last block first hands out its blocks in descending order afterwards.
        """
        _, _, width, fused = self.loops()
        src, dst, counts = self.src.runs, self.dst.runs, self.counts
        if not (fused or self._single_rows):
            tokens = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            src = np.repeat(src, counts) + tokens * self.src.token_stride
            dst = np.repeat(dst, counts) + tokens * self.dst.token_stride
            return src, dst, np.full_like(tokens, width)
        order = np.argsort(dst, kind="stable")
        src, dst, sizes = src[order], dst[order], counts[order] * width
        apart = (src[:-1] + sizes[:-1] != src[1:]) | (dst[:-1] + sizes[:-1] != dst[1:])
        firsts = np.flatnonzero(np.concatenate([[True], apart]))
        return src[firsts], dst[firsts], np.add.reduceat(sizes, firsts)

    def loops(self) -> Loops:
        """Merge the axes that are contiguous on both sides."""
        src, dst, width = self.src, self.dst, self.row.itemsize
        axes = [
            Axis(self.row.channels, src.channel_stride, dst.channel_stride),
            Axis(self.row.heads, src.head_stride, dst.head_stride),
        ]
        left = []
        for axis in sorted(axes, key=lambda axis: axis.dst_stride):
            if axis.src_stride == axis.dst_stride == width:
                width *= axis.size
            elif axis.size > 1:
                left.append(axis)
        inner, outer = [*left, Axis(1, 0, 0), Axis(1, 0, 0)][:2]
        return Loops(outer, inner, width, src.token_stride == dst.token_stride == width)


def batches(copies: Iterable[Copy], limit: int) -> Iterator[list[Copy]]:
    """Regroup copies into lists of at most `limit` bytes, or of one run of one plane."""
    batch, size = list[Copy](), 0
    for part in (part for copy in copies for part in copy.parts(limit)):
        if batch and size + part.nbytes > limit:
            yield batch
            batch, size = [], 0
        batch.append(part)
        size += part.nbytes
    if batch:
        yield batch
