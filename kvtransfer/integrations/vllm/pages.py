"""What each attention backend keeps inside a page.

vLLM gives every layer as a strided `[blocks, heads, tokens, content]`, whatever the backend does
with those bytes. So the backend decides here, and a shape can only confirm. Backends go by their
exact class: two report the name FLASH_ATTN, and a subclass may shuffle its pages.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.utils import deep_gemm

from kvtransfer.layout import Group, Strides, dtype_name
from kvtransfer.model.dtypes import DS_MLA_BYTES

_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INDEXER_VALUES, _INDEXER_SCALE_BYTES = 128, 4
_CHUNKED = re.compile(r"^ChunkedLocalAttention_\d+_")
"""How vLLM names the subclass that masks a backend's attention. Its pages are the backend's."""


@dataclass(frozen=True)
class Layer:
    """One layer in vLLM, and the view of its cache."""

    name: str
    spec: Any
    module: Any
    view: Tensor

    @property
    def backend(self) -> str:
        return str(self.module.get_attn_backend().__name__)

    @property
    def cache_dtype(self) -> str:
        """The dtype as --kv-cache-dtype spells it. A quantised view's own is always uint8."""
        if getattr(self.spec, "model_version", None):  # Not all of DeepSeek-V4's modules have it.
            return str(self.spec.cache_dtype_str)
        return str(getattr(self.module, "kv_cache_dtype", "auto"))

    @property
    def strides(self) -> Strides:
        block, head, slot, channel = (each * self.view.itemsize for each in self.view.stride())
        return Strides(block, slot, head, channel)


class Piece(NamedTuple):
    """A plane, before it is known whose heads it holds."""

    part: str
    dtype: str
    channels: int
    offset: int
    strides: Strides
    scale: float = 1.0


def pieces_of(layer: Layer, rows: Group) -> list[Piece] | None:
    """Describe a page, if we know it. ROCm's builds shuffle some, and have their own fp8."""
    if torch.version.hip or rows.compression > 1:  # A model's own kernels write compressed pages.
        return None
    # Without the hybrid manager a chunked layer stays opaque, as the first release describes it.
    read = _BACKENDS.get(_CHUNKED.sub("", layer.backend) if rows.chunk else layer.backend)
    return read(layer) if read and layer.view.shape[1] == layer.spec.num_kv_heads else None


def _encoding(layer: Layer, part: str) -> tuple[str, float] | None:
    """Return the dtype and the scale, if one number does for the whole layer."""
    if layer.view.dtype in _FLOATS:
        return dtype_name(layer.view.dtype), 1.0
    if layer.cache_dtype in _FP8 and getattr(layer.module, f"_{part}_scale").numel() == 1:
        return _FP8[layer.cache_dtype], float(getattr(layer.module, f"_{part}_scale_float"))
    return None


def _k_then_v(layer: Layer) -> list[Piece] | None:
    """Describe a page in which each token of each head has its K, and then its V."""
    k, v = _encoding(layer, "k"), _encoding(layer, "v")
    keys, values, strides = layer.spec.head_size, layer.spec.head_size_v, layer.strides
    if not (k and v and layer.view.shape[3] == keys + values):
        return None
    return [
        Piece("k", k[0], keys, 0, strides, k[1]),
        Piece("v", v[0], values, keys * strides.channel, strides, v[1]),
    ]


def _cpu(layer: Layer) -> list[Piece] | None:
    """Describe a page whose heads have K as `[channels, tokens]`, then V as `[tokens, channels]`.

    Matrix units such as AMX take tiles instead.
    """
    _, _, tokens, content = layer.view.shape
    channels, strides, size = layer.spec.head_size, layer.strides, layer.view.itemsize
    plain = getattr(layer.module, "isa", None) in ("vec", "vec16") and layer.view.dtype in _FLOATS
    if not plain or (content, strides.slot) != (2 * channels, content * size):
        return None
    dtype = dtype_name(layer.view.dtype)
    return [
        Piece("k", dtype, channels, 0, strides._replace(slot=size, channel=tokens * size)),
        Piece(
            "v", dtype, channels, tokens * channels * size, strides._replace(slot=channels * size)
        ),
    ]


def _latent(layer: Layer) -> list[Piece] | None:
    """Describe a page in which each token has the latent, and then the RoPE key."""
    content = layer.view.shape[3]
    if (layer.cache_dtype, content) == ("fp8_ds_mla", DS_MLA_BYTES):
        return [Piece("latent", "fp8_ds_mla", content, 0, layer.strides)]
    if (encoding := _encoding(layer, "k")) and content == layer.spec.head_size:
        return [Piece("latent", encoding[0], content, 0, layer.strides, encoding[1])]
    return None


def _indexer(layer: Layer) -> list[Piece] | None:
    """Describe a page that has the values of all its tokens, and then their scales."""
    _, _, tokens, content = layer.view.shape
    values, scale, strides = _INDEXER_VALUES, _INDEXER_SCALE_BYTES, layer.strides
    usual = content == strides.slot == values + scale
    if not usual or getattr(layer.module, "uses_shuffled_layout", False):
        return None
    # On some GPUs, later releases keep four exponents in place of the float32.
    exponents = getattr(deep_gemm, "mqa_logits_use_mx_scales", bool)()
    dtype, channels = ("uint8", scale) if exponents else ("float32", 1)
    scales = strides._replace(slot=scale, channel=scale // channels)
    return [
        Piece("indexer", "float8_e4m3fn", values, 0, strides._replace(slot=values)),
        Piece("indexer_scale", dtype, channels, tokens * values, scales),
    ]


_K_THEN_V = [
    "FlashAttentionBackend",
    "FlashAttentionDiffKVBackend",
    "FlashInferBackend",
    "FlexAttentionBackend",
    "TritonAttentionBackend",
    "TritonAttentionDiffKVBackend",
    "TritonFlashAttentionBackend",
    "TritonFlashInferBackend",
]
_LATENT = [
    "CPUMLABackend",
    "CutlassMLABackend",
    "FlashAttnMLABackend",
    "FlashAttnMLASparseBackend",
    "FlashAttnMLASparseFA4Backend",
    "FlashInferMLABackend",
    "FlashInferMLASparseSM90Backend",
    "FlashInferMLASparseTRTLLMBackend",
    "FlashMLABackend",
    "FlashMLASparseBackend",
    "TokenspeedMLABackend",
    "TritonMLABackend",
]
_BACKENDS: dict[str, Callable[[Layer], list[Piece] | None]] = {
    **dict.fromkeys(_K_THEN_V, _k_then_v),
    **dict.fromkeys(_LATENT, _latent),
    "CPUAttentionBackend": _cpu,
    "DeepseekV32IndexerBackend": _indexer,
}
