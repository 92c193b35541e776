"""Gather-to-scatter in host memory.

Two things make scattered fragments as fast as one memcpy. Addresses are listed a batch ahead, so
that the source can be prefetched across jumps that the hardware cannot foresee. And copies into a
pool use streaming stores, which skip the read that an ordinary store makes of its destination.
"""

from typing import Any

import numpy as np

from kvtransfer.layout import Ints
from kvtransfer.native.machine import (
    LINE,
    fence,
    free,
    malloc,
    memcpy,
    native,
    prefetch,
    process_vm_readv,
    stream_line,
    values,
    words,
)
from kvtransfer.native.tiles import STREAMING, SUM, Axis, Tile, loops

MIXERS = 0x9E3779B1, 0x85EBCA6B
"""A checksum is the sum of the 32-bit words, each times an odd key that is mixed from its place.

A sum can be taken in any order and in pieces of any size, so every layout and device agrees on it.
"""

SUM_MASK = (1 << 63) - 1
"""Keeps a checksum apart from a status."""

_BATCH = 512
SCRATCH = 24 * _BATCH
"""The bytes of a batch: each fragment's source, destination and size."""
_PREFETCH_BYTES = 2048
_IOV_MAX = 1024
_VECTORS = 16 * (1 + _IOV_MAX)
"""The bytes of the iovecs of one process_vm_readv."""


@native
def _stream(batch: Ints, count: int) -> None:
    ahead, at, lead = 0, 0, 0
    for fragment in range(count):
        src, dst, size = batch[3 * fragment], batch[3 * fragment + 1], batch[3 * fragment + 2]
        if (dst | size) % LINE:
            memcpy(dst, src, size)
            lead -= size
            continue
        for offset in range(0, size, LINE):
            while lead < _PREFETCH_BYTES and ahead < count:
                prefetch(batch[3 * ahead] + at)
                at, lead = at + LINE, lead + LINE
                if at >= batch[3 * ahead + 2]:
                    ahead, at = ahead + 1, 0
            stream_line(dst + offset, src + offset)
            lead -= LINE


@native
def _key(word: int) -> Any:
    mixed = np.uint32(np.uint32(word) * np.uint32(MIXERS[0]))
    return np.int64(np.uint32((mixed ^ mixed >> np.uint32(15)) * np.uint32(MIXERS[1]) | 1))


@native
def _sum(src: int, place: int, size: int) -> int:
    total = 0
    if (place | size) % 4:
        octets = values(src, size, np.uint8)
        for at in range(size):
            total += (np.int64(octets[at]) << 8 * ((place + at) & 3)) * _key((place + at) >> 2)
    else:
        whole = values(src, size >> 2, np.uint32)
        for at in range(size >> 2):
            total += np.int64(whole[at]) * _key((place >> 2) + at)
    return total


@native
def _flush(batch: Ints, count: int, mode: int) -> int:
    total = 0
    if mode == STREAMING:
        _stream(batch, count)
        return total
    for fragment in range(count):
        if fragment + 4 < count:
            for offset in range(0, min(batch[3 * (fragment + 4) + 2], 512), LINE):
                prefetch(batch[3 * (fragment + 4)] + offset)
        if mode == SUM:
            total += _sum(batch[3 * fragment], batch[3 * fragment + 1], batch[3 * fragment + 2])
        else:
            memcpy(batch[3 * fragment + 1], batch[3 * fragment], batch[3 * fragment + 2])
    return total


@native
def _transpose(src: int, dst: int, axis: Axis, width: int) -> None:
    """Copy single values along an axis. A constant size compiles to one load and one store."""
    for index in range(axis.size):
        to, source = dst + index * axis.dst, src + index * axis.src
        if width == 2:
            memcpy(to, source, 2)
        elif width == 4:
            memcpy(to, source, 4)
        else:
            memcpy(to, source, 1)


@native
def run(address: int, scratch: int) -> int:
    """Copy a tile, or return its checksum. For that, its destination gives each byte's place."""
    tile, (outer, inner, width) = Tile(address), loops(address)
    src_planes = words(tile.src_planes, tile.planes)
    dst_planes = words(tile.dst_planes, tile.planes)
    src_runs, dst_runs = words(tile.src_runs, tile.runs), words(tile.dst_runs, tile.runs)
    counts, token = words(tile.counts, tile.runs), Axis(0, tile.src_token, tile.dst_token)
    fused, mode = token.src == width and token.dst == width, tile.mode
    batch, listed, total = words(scratch, 3 * _BATCH), 0, 0
    for plane in range(len(src_planes)):
        for each in range(len(counts)):
            steps, size = (1, width * counts[each]) if fused else (counts[each], width)
            for t in range(steps):
                for o in range(outer.size):
                    src = src_planes[plane] + src_runs[each] + t * token.src + o * outer.src
                    dst = dst_planes[plane] + dst_runs[each] + t * token.dst + o * outer.dst
                    if size <= 4 and size != 3 and mode != SUM:
                        _transpose(src, dst, inner, size)
                        continue
                    for i in range(inner.size):
                        batch[3 * listed] = src + i * inner.src
                        batch[3 * listed + 1] = dst + i * inner.dst
                        batch[3 * listed + 2] = size
                        listed += 1
                        if listed == _BATCH:
                            total += _flush(batch, listed, mode)
                            listed = 0
    total += _flush(batch, listed, mode)
    fence()  # Streaming stores are not ordered with what follows.
    return total & SUM_MASK


@native
def _append(vectors: Ints, count: int, start: int, size: int) -> int:
    """Add an iovec, or lengthen the last one. Return how many there are."""
    if count and vectors[2 * count - 2] + vectors[2 * count - 1] == start:
        vectors[2 * count - 1] += size
        return count
    vectors[2 * count], vectors[2 * count + 1] = start, size
    return count + 1


@native
def is_in_one_order(address: int) -> bool:
    """Whether each of a tile's runs is one fragment on both sides."""
    tile, (_, inner, width) = Tile(address), loops(address)
    return bool(inner.size == 1 and tile.src_token == width and tile.dst_token == width)


@native
def read(pid: int, address: int, scratch: int) -> bool:
    """Read a tile that is in one order out of another process, straight into its destination."""
    tile, most = Tile(address), SCRATCH // 32
    src_planes = words(tile.src_planes, tile.planes)
    dst_planes = words(tile.dst_planes, tile.planes)
    src_runs, dst_runs = words(tile.src_runs, tile.runs), words(tile.dst_runs, tile.runs)
    counts, theirs = words(tile.counts, tile.runs), scratch + 16 * most
    here, there, total = 0, 0, 0
    for plane in range(tile.planes):
        for each in range(tile.runs):
            size = counts[each] * tile.src_token
            here = _append(words(scratch, 2 * most), here, dst_planes[plane] + dst_runs[each], size)
            there = _append(
                words(theirs, 2 * most), there, src_planes[plane] + src_runs[each], size
            )
            total += size
            if max(here, there) == most or (plane == tile.planes - 1 and each == tile.runs - 1):
                if process_vm_readv(pid, scratch, here, theirs, there, 0) != total:
                    return False
                here, there, total = 0, 0, 0
    return True


@native
def stage(pid: int, address: int) -> int:
    """Read a tile's source out of another process, and point the tile at that copy.

    Return the memory to free, or 0 if it fails. process_vm_readv pins pages anew for each fragment,
    which makes small ones slow. So it reads each run's whole span, and the tile picks from there.
    """
    tile = Tile(address)
    planes, runs = words(tile.src_planes, tile.planes), words(tile.src_runs, tile.runs)
    within = (tile.heads - 1) * tile.src_head + (tile.channels - 1) * tile.src_channel
    counts, size, listed = words(tile.counts, tile.runs), 0, 0
    for count in counts:
        size += tile.planes * ((count - 1) * tile.src_token + within + tile.itemsize)
    memory = malloc(_VECTORS + 8 * (tile.planes + tile.runs) + size)
    if not memory:
        return 0
    tile.src_planes, tile.src_runs = memory + _VECTORS, memory + _VECTORS + 8 * tile.planes
    new_planes, new_runs = words(tile.src_planes, tile.planes), words(tile.src_runs, tile.runs)
    ours, theirs = words(memory, 2), words(memory + 16, 2 * _IOV_MAX)
    ours[0], ours[1] = tile.src_runs + 8 * tile.runs, 0
    for plane in range(tile.planes):
        new_planes[plane] = ours[0] + ours[1]
        for each in range(tile.runs):
            span = (counts[each] - 1) * tile.src_token + within + tile.itemsize
            listed = _append(theirs, listed, planes[plane] + runs[each], span)
            new_runs[each] = ours[0] + ours[1] - new_planes[plane]
            ours[1] += span
            if listed == _IOV_MAX or (plane == tile.planes - 1 and each == tile.runs - 1):
                if process_vm_readv(pid, memory, 1, memory + 16, listed, 0) != ours[1]:
                    free(memory)
                    return 0
                ours[0], ours[1], listed = ours[0] + ours[1], 0, 0
    return int(memory)
