"""Decode attention on CUDA, straight from the pages, for GQA and for absorbed MLA.

A program attends the heads that share a KV head to one split of one request's context, so each
byte is read once and a small batch still fills the device. A second kernel merges the splits.
Lengths are read on the device, so a CUDA graph of these launches serves contexts of any length.
"""

# mypy: allow-untyped-decorators

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtransfer_services.engine.attention.batch import Pattern, Segment, Sparsity

_HEAD_TILE = tl.constexpr(16)
_MAX_SPLITS = tl.constexpr(32)
_MASKED = tl.constexpr(-1e30)
_PROGRAMS_PER_PROCESSOR = 2
_LAUNCH = {"num_warps": 4, "num_stages": 3}


@triton.jit
def _load(
    rows: tl.tensor, valid: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Load COUNT channels from each row's pointer. The rest are 0, whatever the memory holds."""
    channels = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + channels, mask=valid[:, None] & (channels < COUNT), other=0.0)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["positions"])
def _attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    MAIN_PADDED: tl.constexpr,
    TAIL_PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    LOCAL: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend to one split. A key is MAIN and then TAIL channels; in MLA, MAIN is also the value."""
    request, split, splits = tl.program_id(2), tl.program_id(1), tl.num_programs(1)
    kv_head = tl.program_id(0) % KV_HEADS
    members = tl.program_id(0) // KV_HEADS * _HEAD_TILE + tl.arange(0, _HEAD_TILE)
    heads, real = kv_head * GROUP + members, members < GROUP
    rows = request * KV_HEADS * GROUP + heads
    query = _load(queries + rows * (MAIN + TAIL), real, MAIN, MAIN_PADDED)
    if TAIL:
        query_tail = _load(queries + rows * (MAIN + TAIL) + MAIN, real, TAIL, TAIL_PADDED)

    position = tl.load(positions + request).to(tl.int32)
    first = tl.maximum(position + 1 - WINDOW, 0)
    share = tl.cdiv(position + 1 - first, splits * TILE) * TILE
    first += split * share
    stop = tl.minimum(first + share, position + 1)
    best, total = tl.full([_HEAD_TILE], _MASKED, tl.float32), tl.zeros([_HEAD_TILE], tl.float32)
    mixed = tl.zeros([_HEAD_TILE, MAIN_PADDED], tl.float32)
    # Blocks are looked up a tile ahead, which leaves all of Triton's pipeline stages to the KV.
    table, tile = tables + request * table_width, tl.arange(0, TILE)
    blocks = tl.load(table + (first + tile) // BLOCK, mask=first + tile < stop, other=0)
    for start in range(first, stop, TILE):
        tokens = start + tile
        valid = tokens < stop
        at = ((blocks * BLOCK + tokens % BLOCK) * KV_HEADS + kv_head) * (MAIN + TAIL)
        blocks = tl.load(table + (tokens + TILE) // BLOCK, mask=tokens + TILE < stop, other=0)
        key = _load(keys + at, valid, MAIN, MAIN_PADDED)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL:
            key_tail = tl.trans(_load(keys + at + MAIN, valid, TAIL, TAIL_PADDED))
            scores, value = tl.dot(query_tail, key_tail, scores, input_precision="ieee"), key
        else:
            value = _load(values + at, valid, MAIN, MAIN_PADDED)
        seen = valid[None, :]
        if STRIDE > 1:
            coarse = tokens[None, :] // SPARSE_BLOCK
            distant = (coarse + heads[:, None] * HEAD_STEP + 1) % STRIDE == 0
            seen = seen & (distant | (coarse > position // SPARSE_BLOCK - LOCAL))
        scores = tl.where(seen, scores * scale, _MASKED)
        previous, best = best, tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - best[:, None]), tl.exp2(previous - best)
        total = total * fade + tl.sum(weights, 1)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")

    total, rows = tl.maximum(total, 1.0), rows * splits + split  # An empty split sums to 0.
    tl.store(log_sums + rows, best + tl.log2(total), mask=real)
    out = parts + rows[:, None] * MAIN_PADDED + tl.arange(0, MAIN_PADDED)[None, :]
    tl.store(out, mixed / total[:, None], mask=real[:, None])


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    MAIN: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, split, channels = tl.program_id(0), tl.arange(0, _MAX_SPLITS), tl.arange(0, PADDED)
    log_sum = tl.load(log_sums + row * splits + split, mask=split < splits, other=_MASKED)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    part = _load(parts + (row * splits + split) * PADDED, split < splits, PADDED, PADDED)
    mixed = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * MAIN + channels, mixed, mask=channels < MAIN)


def attend_paged(
    queries: Tensor, keys: Tensor, values: Tensor | int, segment: Segment, pattern: Pattern
) -> Tensor:
    (requests, heads, channels), kv_heads = queries.shape, keys.shape[1]
    main, values = (values, keys) if isinstance(values, int) else (channels, values)
    shape = (kv_heads, heads // kv_heads, main, channels - main)
    padded = [max(triton.next_power_of_2(count), 16) for count in shape[2:]]
    sparse = pattern.sparsity or Sparsity(1, 1, 1, 0)  # A stride of 1 skips nothing.
    head_tiles = kv_heads * triton.cdiv(heads // kv_heads, _HEAD_TILE.value)
    token_bytes = padded[0] * keys.itemsize * (1 if values is keys else 2)
    splits, tile = _sizes(requests * head_tiles, token_bytes, queries.device)
    parts = queries.new_empty(requests, heads, splits, padded[0], dtype=torch.float32)
    log_sums = parts.new_empty(requests, heads, splits)
    out = queries.new_empty(requests, heads, main)
    _attend_split[head_tiles, splits, requests](
        *(queries.contiguous(), keys, values, segment.tables, segment.positions, parts, log_sums),
        *(segment.tables.shape[1], pattern.scale * math.log2(math.e), *shape, *padded),
        *(pattern.window or 1 << 30, sparse.block, sparse.local, sparse.stride, sparse.head_step),
        *(segment.block_size, tile),
        **_LAUNCH,
    )
    _merge[(requests * heads,)](parts, log_sums, out, splits, main, padded[0])
    return out


def _sizes(programs: int, token_bytes: int, device: torch.device) -> tuple[int, int]:
    """Return enough splits to fill the device, and the largest tile that lets them share it."""
    chip: Any = torch.cuda.get_device_properties(device)
    splits = _PROGRAMS_PER_PROCESSOR * chip.multi_processor_count // programs
    # A program keeps two tiles in shared memory, and its queries in less than half of another.
    room = chip.shared_memory_per_block_optin / (2.5 * _PROGRAMS_PER_PROCESSOR * token_bytes)
    return min(max(splits, 1), _MAX_SPLITS.value), next((n for n in (64, 32) if n <= room), 16)
