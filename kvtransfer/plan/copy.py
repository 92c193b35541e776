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
