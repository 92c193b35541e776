"""A copy, as the kernels take it: addresses, strides and counts, and no model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvtransfer.layout import Ints


class Row(NamedTuple):
    """The shape of one token in one plane."""

    heads: int
    channels: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.heads * self.channels * self.itemsize


class Axis(NamedTuple):
    size: int
    src_stride: int
    dst_stride: int


class Loops(NamedTuple):
    """Each token is `outer.size * inner.size` fragments of `width` contiguous bytes."""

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

    @classmethod
    def packed(cls, address: int, planes: int, counts: Ints, row: Row) -> "End":
        """A dense buffer: [plane][token][head][channel]."""
        ends = np.cumsum(counts) * row.nbytes
        starts = address + np.arange(planes) * int(ends[-1])
        runs = ends - counts * row.nbytes
        return cls(starts, runs, row.nbytes, row.channels * row.itemsize, row.itemsize, True)


@dataclass(frozen=True, eq=False)
class Copy:
    """For every plane and run `r`: `counts[r]` rows from `src` to `dst`."""

    src: End
    dst: End
    counts: Ints
    row: Row

    @property
    def nbytes(self) -> int:
        return len(self.src.planes) * int(self.counts.sum()) * self.row.nbytes

    def fragments(self) -> tuple[Ints, Ints, Ints]:
        """Sources, destinations and sizes, with neighbours joined. Each run must be one span."""
        outer, inner, width, fused = self.loops()
        assert fused or self.counts.max() == 1
        places = []
        for end, side in ((self.src, 1), (self.dst, 2)):
            within = np.add.outer(*(np.arange(axis.size) * axis[side] for axis in (outer, inner)))
            places.append(np.add.outer(np.add.outer(end.planes, end.runs), within.ravel()).ravel())
        (src, dst), per_run = places, outer.size * inner.size
        sizes = np.tile(np.repeat(self.counts * width, per_run), len(self.src.planes))
        apart = (src[:-1] + sizes[:-1] != src[1:]) | (dst[:-1] + sizes[:-1] != dst[1:])
        # Planes may lie in separate allocations, which one descriptor cannot span.
        apart[len(self.counts) * per_run - 1 :: len(self.counts) * per_run] = True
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
