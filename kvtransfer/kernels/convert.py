"""Convert packed rows from one encoding to another, with torch, on whichever device they are."""

import torch
from torch import Tensor

from kvtransfer.model.dtypes import DS_MLA_LATENT, DS_MLA_SCALES_END, SCALE_TILE
from kvtransfer.plan import Selection


def convert(packed: Tensor, src: Selection, dst: Selection) -> Tensor:
    """Convert bytes to bytes, both [plane][token][head][channel], by way of float32."""
    cells = packed.view(len(src), -1, src.like.channels * src.like.itemsize)
    values = _decode(cells, src.like.dtype)
    if (scales := _scales(src, packed.device)) is not None:
        values = values * scales
    if (scales := _scales(dst, packed.device)) is not None:
        values = values / scales
    return _encode(values, dst.like.dtype).flatten()


def _scales(selection: Selection, device: torch.device) -> Tensor | None:
    scales = [selection.layout.planes[index].scale for index in selection.planes]
    if set(scales) == {1}:
        return None
    return torch.tensor(scales, dtype=torch.float32, device=device)[:, None, None]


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
