"""Convert packed rows from one encoding to another, with torch, on whichever device they are."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvtransfer.model.dtypes import DS_MLA_LATENT, DS_MLA_SCALES_END, ITEMSIZE, SCALE_TILE
from kvtransfer.plan import Selection


class Encoding(NamedTuple):
    """How some planes store the values of one head and token."""

    dtype: str
    channels: int
    scales: tuple[float, ...]
    """One for each plane."""

    @classmethod
    def of(cls, selection: Selection) -> "Encoding":
        scales = tuple(selection.layout.planes[index].scale for index in selection.planes)
        return cls(selection.like.dtype, selection.like.channels, scales)


def convert(packed: Tensor, src: Encoding, dst: Encoding) -> Tensor:
    """Convert bytes to bytes, both [plane][token][head][channel], by way of float32."""
    cells = packed.view(len(src.scales), -1, src.channels * ITEMSIZE[src.dtype])
    values = _decode(cells, src.dtype)
    if (scales := _scales(src, packed.device)) is not None:
        values = values * scales
    if (scales := _scales(dst, packed.device)) is not None:
        values = values / scales
    return _encode(values, dst.dtype).flatten()


def _scales(encoding: Encoding, device: torch.device) -> Tensor | None:
    if set(encoding.scales) == {1}:
        return None
    return torch.tensor(encoding.scales, dtype=torch.float32, device=device)[:, None, None]


def _decode(cells: Tensor, dtype: str) -> Tensor:
    if dtype != "fp8_ds_mla":
        return cells.view(getattr(torch, dtype)).float()
    tiles = _decode(cells[..., :DS_MLA_LATENT], "float8_e4m3fn").unflatten(-1, (-1, SCALE_TILE))
    scales = _decode(cells[..., DS_MLA_LATENT:DS_MLA_SCALES_END], "float32")
    rope = _decode(cells[..., DS_MLA_SCALES_END:], "bfloat16")
    return torch.cat([(tiles * scales[..., None]).flatten(-2), rope], -1)


def _encode(values: Tensor, dtype: str) -> Tensor:
    if dtype != "fp8_ds_mla":
        target = getattr(torch, dtype)
        # Saturate: a value just out of range would become infinite, or NaN in fp8.
        limit = torch.finfo(target).max
        return values.clamp(-limit, limit).to(target).view(torch.uint8)
    tiles = values[..., :DS_MLA_LATENT].unflatten(-1, (-1, SCALE_TILE))
    scales = tiles.abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max
    # Up to a power of two, as vLLM writes them and as some of its kernels assume.
    mantissas, exponents = torch.frexp(scales.clamp_min(torch.finfo(torch.float32).tiny))
    scales = ((exponents - (mantissas == 0.5).int() + 127) << 23).view(torch.float32)
    latent = _encode((tiles / scales[..., None]).flatten(-2), "float8_e4m3fn")
    rope = _encode(values[..., DS_MLA_LATENT:], "bfloat16")
    return torch.cat([latent, _encode(scales, "float32"), rope], -1)
