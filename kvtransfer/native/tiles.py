"""Copies in native form. Each is cut into tiles, and a thread or a message takes one tile."""

import struct as packing
from collections.abc import Iterable
from typing import NamedTuple

from kvtransfer.native.machine import Struct, memcpy, native, offset_of, size_of, struct, words
from kvtransfer.plan import Copy
from kvtransfer.plan.planner import MAX_PLANES, MAX_RUNS

CACHED, STREAMING, SUM = range(3)
"""The modes of a tile: a copy that stays in the cache, one that does not, or a checksum."""


@struct
class Tile(Struct):
    """For every plane `p` and run `r`, `counts[r]` rows to copy.

    On each side, a value is at `planes[p] + runs[r]`, plus its indexes times the strides.
    """

    mode: int
    heads: int
    channels: int
    itemsize: int
    src_token: int
    src_head: int
    src_channel: int
    dst_token: int
    dst_head: int
    dst_channel: int
    planes: int
    runs: int
    """The lengths of the arrays, whose addresses follow."""
    src_planes: int
    dst_planes: int
    src_runs: int
    dst_runs: int
    counts: int


@struct
class _Flat(Struct):
    """A copy. A tile's first ten fields follow, and then its five arrays."""

    tiles: int
    plane_step: int
    run_step: int
    planes: int
    runs: int


_TILE, _SHAPE = size_of(Tile), offset_of(Tile, "planes")
_FLAT = size_of(_Flat) + _SHAPE
ROOM = _TILE + 8 * (MAX_PLANES + MAX_RUNS)
"""The bytes of a tile with the arrays of a packed side."""
_pack = packing.Struct(f"{_FLAT // 8}q").pack


def flatten(copies: Iterable[Copy], limit: int, summing: bool = False) -> tuple[bytes, int]:
    """Return the copies in native form, and their count of tiles.

    A tile has at most `limit` bytes, or one run of one plane.
    """
    pieces, total = [], 0
    for copy in copies:
        src, dst, planes, runs = copy.src, copy.dst, len(copy.src.planes), len(copy.counts)
        fit = max(limit // (copy.longest * copy.row.nbytes), 1)
        run_step = -(-runs // -(-runs // min(fit, MAX_RUNS)))  # Equal parts.
        plane_step = min(fit // run_step, MAX_PLANES)
        tiles = -(-planes // plane_step) * -(-runs // run_step)
        mode = SUM if summing else CACHED if dst.staging else STREAMING
        strides = [*src.strides, *dst.strides]
        pieces.append(_pack(tiles, plane_step, run_step, planes, runs, mode, *copy.row, *strides))
        for array in (src.planes, dst.planes, src.runs, dst.runs, copy.counts):
            assert array.itemsize == 8
            pieces.append(array.tobytes())
        total += tiles
    return b"".join(pieces), total


class Axis(NamedTuple):
    """One loop of a tile: its length, and its step in bytes on each side."""

    size: int
    src: int
    dst: int


@native
def cut(address: int, index: int, into: int) -> None:
    """Describe one tile of flattened copies as a `Tile`."""
    flat = _Flat(address)
    while index >= flat.tiles:
        index -= flat.tiles
        address += _FLAT + 8 * (2 * flat.planes + 3 * flat.runs)
        flat = _Flat(address)
    memcpy(into, address + _FLAT - _SHAPE, _SHAPE)
    tile, per_plane = Tile(into), -(-flat.runs // flat.run_step)
    plane, run = index // per_plane * flat.plane_step, index % per_plane * flat.run_step
    tile.planes = min(flat.plane_step, flat.planes - plane)
    tile.runs = min(flat.run_step, flat.runs - run)
    tile.src_planes = address + _FLAT + 8 * plane
    tile.dst_planes = tile.src_planes + 8 * flat.planes
    tile.src_runs = address + _FLAT + 8 * (2 * flat.planes + run)
    tile.dst_runs, tile.counts = tile.src_runs + 8 * flat.runs, tile.src_runs + 16 * flat.runs


@native
def pack_into(address: int, buffer: int) -> int:
    """Make a tile's destination a dense buffer of [plane][token][head][channel]. Return its size.

    The tile must have `ROOM`.
    """
    tile, size = Tile(address), 0
    tile.dst_planes, tile.dst_runs = address + _TILE, address + _TILE + 8 * tile.planes
    tile.dst_channel, tile.dst_head = tile.itemsize, tile.channels * tile.itemsize
    tile.dst_token, tile.mode = tile.heads * tile.dst_head, CACHED
    planes, runs = words(tile.dst_planes, tile.planes), words(tile.dst_runs, tile.runs)
    counts = words(tile.counts, tile.runs)
    for run in range(tile.runs):
        runs[run] = size
        size += counts[run] * tile.dst_token
    for plane in range(tile.planes):
        planes[plane] = buffer + plane * size
    return tile.planes * size


@native
def reverse(address: int) -> None:
    """Exchange a tile's source and destination."""
    tile = Tile(address)
    tile.src_planes, tile.dst_planes = tile.dst_planes, tile.src_planes
    tile.src_runs, tile.dst_runs = tile.dst_runs, tile.src_runs
    tile.src_token, tile.dst_token = tile.dst_token, tile.src_token
    tile.src_head, tile.dst_head = tile.dst_head, tile.src_head
    tile.src_channel, tile.dst_channel = tile.dst_channel, tile.src_channel


@native
def loops(address: int) -> tuple[Axis, Axis, int]:
    """Merge the axes that are contiguous on both sides. Return those left, and the width."""
    tile = Tile(address)
    inner = Axis(tile.channels, tile.src_channel, tile.dst_channel)
    outer, width = Axis(tile.heads, tile.src_head, tile.dst_head), tile.itemsize
    if outer.dst < inner.dst:
        inner, outer = outer, inner
    for _ in range(2):
        if inner.size == 1 or (inner.src == width and inner.dst == width):
            inner, outer, width = outer, Axis(1, 0, 0), width * inner.size
    return outer, inner, width
