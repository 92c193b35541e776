"""What each kind of recurrent layer keeps.

A convolution keeps its last `kernel - 1` inputs. It has a part for each piece that TP shards by
itself, and a part's heads are what TP shards.
"""

from kvtransfer.model.dtypes import ITEMSIZE, dtype_name
from kvtransfer.model.families.attention import gqa, head_dim
from kvtransfer.model.families.base import Layer, Part


def _state(layer: Layer, name: str, heads: int, channels: int, dtype: str | None = None) -> Part:
    if dtype in (None, "auto"):  # State keeps the model's dtype when attention is quantised.
        model = layer.get("dtype") or layer.get("torch_dtype") or "bfloat16"
        dtype = layer.dtype if ITEMSIZE[layer.dtype] > 1 else model
    return Part(layer.index, name, heads, channels, dtype_name(dtype), state=True)


def _conv(layer: Layer, kernel: str, **pieces: tuple[int, int]) -> list[Part]:
    """Each piece is a name, with its heads and the inputs of each head."""
    history = layer[kernel] - 1
    return [
        _state(layer, f"conv_{name}", heads, channels * history)
        for name, (heads, channels) in pieces.items()
        if history
    ]


def mamba(layer: Layer) -> list[Part]:
    if layer.get("mamba_d_inner"):
        width = layer["mamba_d_inner"]
    else:
        width = layer["mamba_expand"] * layer["hidden_size"]
    conv = _conv(layer, "mamba_d_conv", x=(width, 1))
    return [*conv, _state(layer, "recurrent", width, layer["mamba_d_state"])]


def mamba2(layer: Layer) -> list[Part]:
    heads, size = layer["mamba_n_heads"], layer["mamba_d_state"]
    if layer.get("mamba_d_head", "auto") != "auto":
        channels = layer["mamba_d_head"]
    elif layer.get("mamba_d_ssm"):
        channels = layer["mamba_d_ssm"] // heads
    else:
        channels = layer["mamba_expand"] * layer["hidden_size"] // heads
    groups = layer["mamba_n_groups"], size
    conv = _conv(layer, "mamba_d_conv", x=(heads, channels), b=groups, c=groups)
    dtype = layer.get("mamba_ssm_cache_dtype")
    return [*conv, _state(layer, "recurrent", heads, channels * size, dtype)]


def gated_delta_net(layer: Layer) -> list[Part]:
    keys = layer["linear_num_key_heads"], layer["linear_key_head_dim"]
    heads, channels = layer["linear_num_value_heads"], layer["linear_value_head_dim"]
    conv = _conv(layer, "linear_conv_kernel_dim", q=keys, k=keys, v=(heads, channels))
    dtype = layer.get("mamba_ssm_dtype")
    return [*conv, _state(layer, "recurrent", heads, channels * keys[1], dtype)]


def kda(layer: Layer) -> list[Part]:
    """Kimi's delta attention."""
    heads, channels = each = layer["linear_num_heads"], layer["linear_head_dim"]
    conv = _conv(layer, "linear_conv_kernel_dim", q=each, k=each, v=each)
    return [*conv, _state(layer, "recurrent", heads, channels**2, "float32")]


def lightning(layer: Layer) -> list[Part]:
    """Linear attention with no convolution."""
    return [_state(layer, "recurrent", layer["num_attention_heads"], head_dim(layer) ** 2)]


def short_conv(layer: Layer) -> list[Part]:
    return _conv(layer, "conv_L_cache", x=(layer["hidden_size"], 1))


def gqa_and_mamba(layer: Layer) -> list[Part]:
    return gqa(layer) + mamba(layer)


def gqa_and_mamba2(layer: Layer) -> list[Part]:
    return gqa(layer) + mamba2(layer)


def gated_delta_net_and_ngrams(layer: Layer) -> list[Part]:
    """Some of Qwen4's layers also convolve n-gram embeddings, whole on every rank."""
    if layer.index + 1 not in (layer.get("ple_layer_ids") or ()):
        return gated_delta_net(layer)
    inputs = layer["hc_count"] * layer["hidden_size"] * layer["ngram_size"]
    return gated_delta_net(layer) + _conv(layer, "ple_conv_kernel_size", ngrams=(1, inputs))


def inkling(layer: Layer) -> list[Part]:
    """GQA, with convolutions over its K, its V, its output and the MLP's output."""
    if layer.kind == "hybrid_sliding":
        heads = layer["swa_num_key_value_heads"]
        layer = layer.having(num_key_value_heads=heads, head_dim=layer["swa_head_dim"])
    keys, values = gqa(layer)
    kv, output = (keys.heads, keys.channels), (layer["hidden_size"], 1)
    return [keys, values, *_conv(layer, "conv_kernel_size", k=kv, v=kv, out=output, mlp=output)]


def zaya(layer: Layer) -> list[Part]:
    """GQA, with two convolutions in a row over Q and K, and half of V a token late."""
    keys, values = gqa(layer)
    layer = layer.having(kernel=layer["cca_time0"] + layer["cca_time1"] - 1)
    queries = layer["num_attention_heads"], keys.channels
    conv = _conv(layer, "kernel", q=queries, k=(keys.heads, keys.channels))
    return [keys, values, *conv, _state(layer, "late_v", 1, keys.heads * keys.channels // 2)]


def griffin(layer: Layer) -> list[Part]:
    width = layer.first("lru_width", "hidden_size")
    conv = _conv(layer, "conv1d_width", x=(width, 1))
    return [*conv, _state(layer, "recurrent", width, 1, "float32")]


def rwkv(layer: Layer) -> list[Part]:
    """The last input of each of its two blocks, then a numerator, a denominator and a maximum."""
    width = layer["hidden_size"]
    return [_state(layer, "conv_x", width, 2), _state(layer, "recurrent", width, 3, "float32")]


def xlstm(layer: Layer) -> list[Part]:
    """For each head a matrix, a normaliser and a maximum."""
    heads = layer["num_heads"]
    keys, values = (
        -(-int(layer["hidden_size"] * float(layer.get(factor))) // 64) * 64 // heads
        for factor in ("qk_dim_factor", "v_dim_factor")
    )
    return [_state(layer, "recurrent", heads, keys * values + keys + 1)]
