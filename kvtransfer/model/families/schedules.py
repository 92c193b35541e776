"""Which kind each layer is, for configs that do not list their `layer_types`."""

from kvtransfer.model.families.base import CHUNKED, FULL, LINEAR, SLIDING, Layer, Schedule

_NEMOTRON = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
_V4 = {0: SLIDING, 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def always(kind: str) -> Schedule:
    return lambda layer: kind


def every(period: int | str, others: str = SLIDING, *, first: bool = False) -> Schedule:
    """Full attention ends each period, or is first in it. A text names the period's field."""

    def kind(layer: Layer) -> str:
        length = period if isinstance(period, int) else layer[period]
        return others if (layer.index + (not first)) % length else FULL

    return kind


def listed(name: str, others: str) -> Schedule:
    """Full attention in the layers that a field lists."""
    return lambda layer: FULL if layer.index in (layer.get(name) or ()) else others


def if_served(schedule: Schedule) -> Schedule:
    """For a model whose default layout keeps every token, although an engine keeps fewer."""
    return lambda layer: schedule(layer) if layer.served else FULL


def uniform(layer: Layer) -> str:
    """All layers slide if the config has a window, unless it turns that off."""
    return FULL if layer.get("use_sliding_window") is False else SLIDING


def qwen(layer: Layer) -> str:
    slides = layer.get("use_sliding_window") and layer.index >= layer.get("max_window_layers", 28)
    return SLIDING if slides else FULL


def dots1(layer: Layer) -> str:
    return SLIDING if layer.index >= layer.get("max_window_layers", 62) else FULL


def qwen2_moe(layer: Layer) -> str:
    lower = layer.index < layer.get("max_window_layers", 28)
    return every(2)(layer) if layer.get("use_sliding_window") and lower else FULL


def gemma4(layer: Layer) -> str:
    last = layer.index + 1 == layer["num_hidden_layers"]
    return FULL if last else every("sliding_window_pattern")(layer)


def muse_glimmer(layer: Layer) -> str:
    return SLIDING if (layer["num_hidden_layers"] - 1 - layer.index) % 4 else FULL


def _has_rope(layer: Layer) -> bool:
    if flags := layer.get("no_rope_layers"):  # Despite the name, 1 marks a layer with RoPE.
        return bool(flags[layer.index])
    return (layer.index + 1) % layer["no_rope_layer_interval"] != 0


def llama4(layer: Layer) -> str:
    return CHUNKED if _has_rope(layer) else FULL


def smollm3(layer: Layer) -> str:
    return SLIDING if layer.get("use_sliding_window") and not _has_rope(layer) else FULL


def exaone(layer: Layer) -> str:
    if isinstance(pattern := layer.get("sliding_window_pattern"), str):
        return SLIDING if pattern[layer.index % len(pattern)] == "L" else FULL
    return every("sliding_window_pattern")(layer) if layer.get("sliding_window") else FULL


def cohere2_moe(layer: Layer) -> str:
    dense, place = layer.get("first_k_dense_replace", 0), layer.index + 1
    if place <= dense:
        return every("prefix_dense_sliding_window_pattern")(layer)
    return SLIDING if (place - dense) % layer["sliding_window_pattern"] else FULL


def mimo(layer: Layer) -> str:
    if flags := layer.get("hybrid_layer_pattern"):
        return SLIDING if flags[layer.index] else FULL
    return every(6)(layer) if layer.index else FULL


def minimax(layer: Layer) -> str:
    if flags := layer.get("attn_type_list"):
        return FULL if flags[layer.index] else LINEAR
    return every(2, LINEAR, first=True)(layer)


def minimax_m3(layer: Layer) -> str:
    flags = (layer.get("sparse_attention_config") or {}).get("sparse_attention_freq")
    return "minimax_m3_sparse" if flags and flags[layer.index] else FULL


def jamba(layer: Layer) -> str:
    place = layer.index % layer["attn_layer_period"]
    return FULL if place == layer.get("attn_layer_offset") else LINEAR


def nemotron_h(layer: Layer) -> str:
    letter: str = layer.get("hybrid_override_pattern")[layer.index]
    return _NEMOTRON.get(letter, letter)


def olmo_hybrid(layer: Layer) -> str:
    only = layer.index + 1 == layer["num_hidden_layers"] < 4
    return FULL if only else every(4, LINEAR)(layer)


def kimi(layer: Layer) -> str:
    if numbers := (layer.get("linear_attn_config") or {}).get("kda_layers"):
        return LINEAR if layer.index + 1 in numbers else FULL
    return every(4, LINEAR, first=True)(layer) if layer.index else LINEAR


def lfm2(layer: Layer) -> str:
    return FULL if layer.get("full_attn_idxs") is None else listed("full_attn_idxs", "conv")(layer)


def deepseek_v4(layer: Layer) -> str:
    if ratios := layer.get("compress_ratios"):
        return _V4.get(ratios[layer.index], f"compressed by {ratios[layer.index]}")
    return _V4[4 if layer.index > 2 and layer.index % 2 else 128]


def inkling(layer: Layer) -> str:
    local = layer.get("local_layer_ids")
    slides = (layer.index + 1) % 6 if local is None else layer.index in local
    return "hybrid_sliding" if slides else "hybrid"


def griffin(layer: Layer) -> str:
    kinds = layer.get("block_types") or ("recurrent", "recurrent", "attention")
    return SLIDING if kinds[layer.index % len(kinds)] == "attention" else LINEAR


def unlisted(layer: Layer) -> str:
    """For an architecture whose config must list its layers."""
    return "missing"
