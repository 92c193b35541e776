"""Reads Mistral's params.json as the config.json that the same model would have."""

from collections.abc import Mapping
from typing import Any

_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
}


def from_mistral(params: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the fields that shape the cache, and keep the others for the fingerprint."""
    config = {"sliding_window": None} | {_NAMES.get(key, key): params[key] for key in params}
    windows, layers = config["sliding_window"], params.get("n_layers", 0)
    if isinstance(windows, list) and windows and layers in range(1 << 13):  # A repeating pattern.
        kinds = ["sliding_attention" if each else "full_attention" for each in windows]
        config["layer_types"] = kinds * (int(layers) // len(kinds))
        sizes = [each for each in windows if each] or [None]
        # Several sizes stay a list, which is refused where a layout is derived.
        config["sliding_window"] = sizes[0] if sizes.count(sizes[0]) == len(sizes) else sizes
    # The file names an architecture only if that is no transformer.
    if (kind := params.get("model_type", "transformer")) == "transformer":
        kind = "mistral4" if params.get("kv_lora_rank") else "mistral"
    kind = "mistral_large_4" if params.get("dsa") else kind
    return config | {"model_type": kind, "dtype": params.get("dtype") or "bfloat16"}
