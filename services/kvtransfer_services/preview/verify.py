"""Runs a plan on real tensors, and compares with a reference that knows nothing of plans.

The reference makes one dense array of each plane for the whole model, and puts every token where
the address formula says. Pools start out poisoned, so a stray write shows as well as a missed one.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvtransfer import ConfigError, KVLayout, PagedCache, host
from kvtransfer.connector.reader.pull import PullState
from kvtransfer.layout import Ints
from kvtransfer.plan import Joiner, Planner
from kvtransfer.plan.planner import values_per_head
from kvtransfer.transport.sink import Destination, Sink

_POISON = 0xA5
Reference = dict[tuple[int, str], Tensor]
"""The KV by plane: [rows, all heads, values], in numbers that every encoding holds exactly."""


def _pool(layout: KVLayout, tables: list[Ints], reference: Reference, query: int) -> PagedCache:
    """Return a poisoned pool, with the reference's tokens that it holds and that `query` sees."""
    count = 1 + max(len(tables[plane.group]) for plane in layout.planes)
    pages = [planes[0].strides.block for planes in layout.tensors.values()]
    tensors = [torch.full((count, page), _POISON, dtype=torch.uint8) for page in pages]
    for plane in layout.planes if reference else ():
        group = layout.groups[plane.group]
        run, ranks, size = group.interleave, group.ranks, group.block_size
        token = torch.arange(len(reference[plane.key]))  # Or the number of a compressed row.
        token = token[token // run % ranks == group.rank]
        token = token[token > query - (group.window or query + 1)]
        if group.chunk:
            token = token[token >= query // group.chunk * group.chunk]
        row = token // (run * ranks) * run + token % run
        cells = reference[plane.key][token, plane.heads.start : plane.heads.stop]
        shape = count, size, len(plane.heads), plane.channels, plane.itemsize
        pool = tensors[plane.tensor].as_strided(shape, (*plane.strides, 1), plane.offset)
        blocks = torch.from_numpy(tables[plane.group])[row // size]
        pool[blocks, row % size] = _encode(cells, plane.dtype).unflatten(-1, pool.shape[-2:])
    return PagedCache(layout, tensors)


def _random_tables(layout: KVLayout, tokens: int) -> list[Ints]:
    counts = [group.blocks(tokens) for group in layout.groups]
    return [np.random.permutation(count + 1)[:count] for count in counts]


def _encode(cells: Tensor, dtype: str) -> Tensor:
    if dtype != "fp8_ds_mla":
        return cells.to(getattr(torch, dtype)).view(torch.uint8)
    scales = _encode(torch.ones(*cells.shape[:-1], 4), "float32")
    latent, rope = _encode(cells[..., :512], "float8_e4m3fn"), _encode(cells[..., 512:], "bfloat16")
    return torch.cat([latent, scales, rope], -1)


def _random_reference(layouts: list[KVLayout], tokens: int) -> Reference:
    reference: Reference = {}
    planes = [plane for layout in layouts for plane in layout.planes]
    groups = {
        plane.key: layout.groups[plane.group] for layout in layouts for plane in layout.planes
    }
    for plane in sorted(planes, key=lambda plane: -plane.heads.stop):
        if plane.key not in reference:
            rows = 1 if groups[plane.key].state else tokens // groups[plane.key].compression
            shape = rows, plane.heads.stop, values_per_head(plane)
            reference[plane.key] = torch.randint(0, 9, shape, dtype=torch.int16)
            if any(other.dtype == "fp8_ds_mla" for other in planes if other.key == plane.key):
                reference[plane.key][..., :512:128] = 448  # fp8's largest, so that each scale is 1.
    return reference


def _with_layers(layouts: Sequence[KVLayout], layers: range) -> Iterator[KVLayout]:
    for layout in layouts:
        if planes := [plane for plane in layout.planes if plane.layer in layers]:
            numbers = sorted({plane.tensor for plane in planes})
            yield replace(
                layout, planes=tuple(replace(p, tensor=numbers.index(p.tensor)) for p in planes)
            )


def _layer_groups(layouts: Sequence[KVLayout]) -> list[range]:
    """Return each layer by itself, to bound the memory, unless layers share a tensor."""
    layers = sorted({plane.layer for layout in layouts for plane in layout.planes})
    tensors = [planes for layout in layouts for planes in layout.tensors.values()]
    if any(planes[0].layer != planes[-1].layer for planes in tensors):
        return [range(layers[-1] + 1)]
    return [range(layer, layer + 1) for layer in layers]


def verify(
    sources: Sequence[KVLayout], destinations: Sequence[KVLayout], tokens: int, allow_lossy: bool
) -> bool:
    def agrees(sources: list[KVLayout], destinations: list[KVLayout]) -> bool:
        _check_memory([*sources, *[destinations[0]] * 4], tokens)
        reference = _random_reference([*sources, *destinations], tokens)
        theirs = [_random_tables(layout, tokens) for layout in sources]
        filled = [_pool(*each, reference, tokens - 1) for each in zip(sources, theirs, strict=True)]
        for layout in destinations:
            ours = _random_tables(layout, tokens)
            got, wanted = _pool(layout, ours, {}, tokens), _pool(layout, ours, reference, tokens)
            sink = Sink(replace(threads, cache=got), ours, PullState())
            moves = Planner(sources, layout, allow_lossy=allow_lossy).plan(0, tokens)
            for rank, source in enumerate(filled):
                joiner = Joiner(source.addresses, got.addresses)
                its = [move for move in moves if move.source == rank]
                threads.loop.run(sink.read(its, joiner, theirs[rank]))
            if not all(map(np.array_equal, got.tensors, wanted.tensors)):
                return False
        return True

    with ExitStack() as opened:
        threads = Destination.start(opened, PagedCache.allocate(destinations[0], 1), None)
        return all(
            agrees([*_with_layers(sources, layers)], [*_with_layers(destinations, layers)])
            for layers in _layer_groups([*sources, *destinations])
        )


def _check_memory(layouts: Sequence[KVLayout], tokens: int) -> None:
    needed = sum(
        at.bytes_per_block * max(at.groups[plane.group].blocks(tokens) for plane in at.planes)
        for at in layouts
    )
    memory = host.free_memory()
    if needed > memory / 2:
        raise ConfigError(
            f"--verify would take {needed / 2**30:.0f} GiB of the "
            f"{memory / 2**30:.0f} that are free; use fewer --tokens"
        )
