"""What each kind of attention caches."""

from dataclasses import replace

from kvtransfer.errors import LayoutError
from kvtransfer.model.dtypes import DS_MLA_BYTES, DS_MLA_LATENT, DS_MLA_ROPE, SCALE_TILE
from kvtransfer.model.families.base import CHUNKED, SLIDING, Layer, Part

_V4_ROW, _V4_SCALES = 576, 8
"""The bytes of a row of DeepSeek-V4's "fp8_ds_mla": 448 fp8 and 64 bf16 values, and the scales."""


def gqa(layer: Layer) -> list[Part]:
    """A K and a V of some heads, of every token or of those in a window or a chunk."""
    if layer.dtype == "fp8_ds_mla":
        raise LayoutError(f"dtype {layer.dtype} is for MLA, and {layer.get('model_type')} has none")
    slides = layer.kind.endswith(("sliding", SLIDING)) and layer.get("sliding_window")
    window = layer["sliding_window"] if slides else None
    chunked = layer.kind == CHUNKED and layer.served and layer.get("attention_chunk_size")
    chunk = layer["attention_chunk_size"] if chunked else None
    if overrides := layer.get("per_layer_config"):
        layer = layer.having(**{int(k): v for k, v in overrides.items()}.get(layer.index, {}))
    elif window is None and layer.get("global_head_dim"):
        layer = layer.having(head_dim=layer["global_head_dim"])
        if layer.get("attention_k_eq_v") and layer.get("num_global_key_value_heads"):
            layer = layer.having(num_key_value_heads=layer["num_global_key_value_heads"])
    shape = layer.first("num_key_value_heads", "num_attention_heads"), head_dim(layer)
    return [
        Part(layer.index, name, *shape, layer.dtype, window=window, chunk=chunk) for name in "kv"
    ]


def head_dim(layer: Layer) -> int:
    if layer.get("head_dim") is not None:
        return layer["head_dim"]
    return layer["hidden_size"] // layer["num_attention_heads"]


def mimo(layer: Layer) -> list[Part]:
    """GQA whose V is narrower than its K, and whose windowed layers have sizes of their own."""
    if layer.kind == SLIDING:
        names = "num_key_value_heads", "head_dim", "v_head_dim"
        own = {name: layer[f"swa_{name}"] for name in names if layer.get(f"swa_{name}")}
        layer = layer.having(**{"num_key_value_heads": 2 * layer["num_key_value_heads"]} | own)
    keys, values = gqa(layer)
    return [keys, replace(values, channels=layer["v_head_dim"])]


def block_sparse(layer: Layer) -> list[Part]:
    """MiniMax-M3's GQA, with one key per token by which its indexer picks blocks."""
    key = Part(layer.index, "indexer", 1, layer["index_head_dim"], "bfloat16", side="indexer")
    return [*gqa(layer), key]


def mla(layer: Layer) -> list[Part]:
    """One head, shared by all query heads: the latent, then the RoPE key."""
    latent, rope = layer["kv_lora_rank"], layer["qk_rope_head_dim"]
    if layer.dtype != "fp8_ds_mla":
        return [Part(layer.index, "latent", 1, latent + rope, layer.dtype)]
    if (latent, rope) != (DS_MLA_LATENT, DS_MLA_ROPE):
        raise LayoutError(
            f"dtype {layer.dtype} holds a latent of 512 and a RoPE key of 64, "
            f"not {latent} and {rope}"
        )
    return [Part(layer.index, "latent", 1, DS_MLA_BYTES, layer.dtype)]


def sparse_mla(layer: Layer) -> list[Part]:
    """MLA with an indexer's keys, unless the layer reuses the choice of an earlier indexer."""
    if kinds := layer.get("indexer_types") or layer.get("index_topk_pattern"):
        reuses = kinds[layer.index] in ("shared", "S")
    else:
        since = max(layer.index - layer.get("index_skip_topk_offset", 2) + 1, 0)
        reuses = since % max(layer.get("index_topk_freq", 1), 1) != 0
    return mla(layer) + ([] if reuses else _indexer(layer))


def deepseek(layer: Layer) -> list[Part]:
    """MLA, with an indexer if the config has one. The small vision models turn MLA off."""
    if layer.get("use_mla") is False and not layer.get("kv_lora_rank"):
        return gqa(layer.having(head_dim=None))
    if not layer.get("index_head_dim"):
        return mla(layer)
    return sparse_mla(layer) if layer.served else mla(layer) + _indexer(layer)


def _indexer(layer: Layer, compression: int = 1) -> list[Part]:
    values = layer["index_head_dim"]
    keys = Part(layer.index, "indexer", 1, values, "float8_e4m3fn", side="indexer")
    scales = replace(keys, name="indexer_scale", channels=-(-values // SCALE_TILE), dtype="float32")
    return [replace(part, compression=compression) for part in (keys, scales)]


def pooled_mla(layer: Layer) -> list[Part]:
    """GLM-5.3's latent with no RoPE key, an indexer's pooled keys, and a ring of the open pool."""
    pool = layer["index_kpool"]
    latent = Part(layer.index, "latent", 1, layer["kv_lora_rank"], layer.dtype)
    ring = Part(layer.index, "ring", 1, pool * 2 * layer["index_head_dim"], "bfloat16", state=True)
    plain = not layer.get("qk_rope_head_dim") and layer.dtype != "fp8_ds_mla"
    return [*([latent] if plain else mla(layer)), *_indexer(layer, pool), ring]


def pooled_gqa(layer: Layer) -> list[Part]:
    """Qwen4's GQA with an indexer's keys. An engine pools them, and has a ring of the open pool."""
    pool, size = layer["indexer_compress_ratio"], layer["indexer_head_dim"]
    keys = Part(layer.index, "indexer", 1, size, "bfloat16", side="indexer")
    if not layer.served:
        return [*gqa(layer), keys]
    if "mrope_section" in (layer.get("rope_parameters") or ()):
        size = -(-size // 4) * 4 + 12  # Three positions in int64 follow each key.
    ring = Part(layer.index, "ring", 1, size << (pool - 1).bit_length(), "bfloat16", state=True)
    return [*gqa(layer), replace(keys, compression=pool), ring]


def recent(layer: Layer) -> list[Part]:
    """The latents of DeepSeek-V4's last tokens, which each of its layers keeps."""
    return [replace(part, window=layer["sliding_window"]) for part in _v4_rows(layer, "recent")]


def compressed(layer: Layer, *, indexed: bool) -> list[Part]:
    """DeepSeek-V4's latents of whole groups of tokens, and the inputs of the group still open."""
    ratio = layer["compress_rate_csa" if indexed else "compress_rate_hca"]
    groups = 2 if indexed else 1  # An indexed layer's rows each read the group before theirs too.

    def inputs(name: str, size: str) -> Part:
        channels = 2 * groups * layer[size]  # A value and its gate.
        return Part(layer.index, name, 1, channels, "float32", window=groups * ratio, side=name)

    parts = [replace(part, compression=ratio) for part in _v4_rows(layer, "latent")]
    parts += [*recent(layer), inputs("compressor", "head_dim")]
    if indexed:
        parts += [*_indexer(layer, ratio), inputs("indexer_compressor", "index_head_dim")]
    return parts


def _v4_rows(layer: Layer, name: str) -> list[Part]:
    row = Part(layer.index, name, 1, layer["head_dim"], layer.dtype, side=name)
    if layer.dtype != "fp8_ds_mla":
        return [row]
    if row.channels != DS_MLA_LATENT:
        raise LayoutError(f"dtype {layer.dtype} holds a head_dim of 512, not {row.channels}")
    row = replace(row, channels=_V4_ROW, dtype="uint8")
    return [row, replace(row, name=f"{name}_scale", channels=_V4_SCALES)]
