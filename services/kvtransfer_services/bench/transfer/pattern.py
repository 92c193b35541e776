"""The source pool's contents as a formula, so that another process can verify every byte."""

import torch
from torch import Tensor

from kvtransfer import KVLayout, PagedCache
from kvtransfer_services.bench.transfer.shapes import Shape, Tables

_ODD = -0x61C8864680B583EB
"""Multiplying by an odd number keeps 64-bit words distinct, and spreads them over all bytes."""


def _words(source: KVLayout, plane: int, rows: Tensor, heads: range) -> Tensor:
    """What those rows of the source pool hold, as `[rows, heads, words]`. No word is zero."""
    held = source.planes[plane]
    per_head = held.channels * held.itemsize // 8
    columns = torch.arange(heads.start * per_head, heads.stop * per_head, device=rows.device)
    places = ((plane << 48) + (rows << 16) + 1)[:, None] + columns
    return places.mul_(_ODD).view(len(rows), len(heads), per_head)


def _rows(cache: PagedCache, plane: int) -> Tensor:
    return cache.view(*cache.layout.planes[plane].key).flatten(0, 1).view(torch.int64)


def fill(source: PagedCache) -> None:
    for index, plane in enumerate(source.layout.planes):
        rows = _rows(source, index)
        every = torch.arange(len(rows), device=rows.device)
        rows.copy_(_words(source.layout, index, every, plane.heads))


def check_and_clear(destination: PagedCache, shape: Shape, tables: Tables) -> bool:
    """Whether the tokens arrived intact. It zeroes them, so the whole pool should be zero again."""
    read, written = (torch.from_numpy(rows).to(destination.device) for rows in shape.rows(tables))
    intact = True
    for index, plane in enumerate(destination.layout.planes):
        rows = _rows(destination, index)
        intact &= torch.equal(rows[written], _words(shape.source, index, read, plane.heads))
        rows[written] = 0
    return intact


def is_clear(cache: PagedCache) -> bool:
    return not any(tensor.view(torch.int64).count_nonzero() for tensor in cache.tensors)
