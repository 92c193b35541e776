"""What a model caches, read from its config.json.

Only the architectures listed here are derived. A config with the usual fields can still belong to
a model that caches something else, so an unknown one is refused instead of guessed.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from kvtransfer.errors import LayoutError, UnsupportedModelError
from kvtransfer.model.dtypes import DS_MLA_BYTES, DS_MLA_LATENT, DS_MLA_ROPE, SCALE_TILE

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Part:
    """What one layer caches of one kind, per token and over all ranks."""

    layer: int
    name: str
    heads: int
    channels: int
    dtype: str
    _: KW_ONLY
    window: int | None = None
    state: bool = False
    """Recurrent state: cached once per sequence instead of once per token."""
    side: str = ""
    """Names a side cache: a tensor per layer, whose blocks hold its parts one after another."""
    chunk: int | None = None
    """Chunked attention: a token attends only within its own chunk of this many tokens."""
    compression: int = 1
    """The tokens that one cached row sums up."""


def _number(config: Config, name: str) -> int:
    value = config.get(name)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 1 <= value <= 1 << 24:
        raise UnsupportedModelError(
            f"config.json of this {config['model_type']} model has {name} = {value!r}; "
            "it must be a positive integer"
        )
    return value


def _never(config: Config, layer: int) -> bool:
    return False


def _always(config: Config, layer: int) -> bool:
    return True


def _all_but_every_nth(config: Config, layer: int) -> bool:
    return (layer + 1) % _number(config, "sliding_window_pattern") != 0


def _all_but_every_nth_and_the_last(config: Config, layer: int) -> bool:
    return _all_but_every_nth(config, layer) and layer + 1 < config["num_hidden_layers"]


def _upper_layers(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config.get("max_window_layers", 28)


def _window(config: Config, layer: int, slides: Callable[[Config, int], bool]) -> int | None:
    if kinds := config.get("layer_types"):
        kind = kinds[layer] if layer < len(kinds) else "missing"
        # Chunked attention reads less than the whole cache, so keeping all of it is safe.
        if kind not in ("full_attention", "chunked_attention", "sliding_attention"):
            raise UnsupportedModelError(
                f"layer {layer} of this {config['model_type']} model has type {kind!r}, "
                "whose cache cannot be derived; declare it with KVLayout.from_parts"
            )
        sliding = kind == "sliding_attention"
    else:
        sliding = slides(config, layer)
    return _number(config, "sliding_window") if sliding and config.get("sliding_window") else None


@dataclass(frozen=True)
class _Gqa:
    """A K and a V of some heads per layer."""

    defaults: Config = field(default_factory=dict)
    """What the architecture means by a missing field. Nested text configs omit many."""
    slides: Callable[[Config, int], bool] = _never
    """Which layers have a window, where the config has no `layer_types`."""

    def __call__(self, config: Config, dtype: str) -> list[Part]:
        if dtype == "fp8_ds_mla":
            raise LayoutError(f"dtype {dtype} is for MLA, and {config['model_type']} has none")
        config = {**self.defaults, **config}
        # The last layers of some models attend to an earlier layer's cache and keep none.
        layers = _number(config, "num_hidden_layers") - (config.get("num_kv_shared_layers") or 0)
        parts = []
        for layer in range(layers):
            window = _window(config, layer, self.slides)
            heads, channels = self._shape(config, layer, window)
            parts += [Part(layer, name, heads, channels, dtype, window=window) for name in "kv"]
        return parts

    @staticmethod
    def _shape(config: Config, layer: int, window: int | None) -> tuple[int, int]:
        if overrides := config.get("per_layer_config"):
            config = {**config, **{int(k): v for k, v in overrides.items()}.get(layer, {})}
        elif window is None and config.get("global_head_dim"):
            config = {**config, "head_dim": config["global_head_dim"]}
            if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
                config["num_key_value_heads"] = config["num_global_key_value_heads"]
        grouped = config.get("num_key_value_heads") is not None
        heads = _number(config, "num_key_value_heads" if grouped else "num_attention_heads")
        if config.get("head_dim") is not None:
            return heads, _number(config, "head_dim")
        return heads, _number(config, "hidden_size") // _number(config, "num_attention_heads")


def _mla(config: Config, dtype: str) -> list[Part]:
    """One head per layer, shared by all query heads: the latent, then the RoPE key."""
    latent, rope = _number(config, "kv_lora_rank"), _number(config, "qk_rope_head_dim")
    channels = latent + rope
    if dtype == "fp8_ds_mla":
        if (latent, rope) != (DS_MLA_LATENT, DS_MLA_ROPE):
            raise LayoutError(
                f"dtype {dtype} holds a latent of 512 and a RoPE key of 64, not {latent} and {rope}"
            )
        channels = DS_MLA_BYTES
    parts = []
    for layer in range(_number(config, "num_hidden_layers")):
        parts.append(Part(layer, "latent", 1, channels, dtype))
        if config.get("index_head_dim"):
            values = _number(config, "index_head_dim")
            scales = -(-values // SCALE_TILE)
            parts.append(Part(layer, "indexer", 1, values, "float8_e4m3fn", side="indexer"))
            parts.append(Part(layer, "indexer_scale", 1, scales, "float32", side="indexer"))
    return parts


_7B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32}
_MISTRAL = {**_7B, "num_key_value_heads": 8}
_GEMMA2 = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "num_hidden_layers": 26,
    "sliding_window": 4096,
    "sliding_window_pattern": 2,
}
_GEMMA3 = {**_GEMMA2, "sliding_window_pattern": 6}
_GEMMA3N = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "num_hidden_layers": 35,
    "num_kv_shared_layers": 15,
    "sliding_window": 512,
    "sliding_window_pattern": 5,
}
_GEMMA4 = {**_GEMMA3, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512}
_FAMILIES: dict[str, Callable[[Config, str], list[Part]]] = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "mistral4"], _mla),
    "llama": _Gqa(_7B),
    "llama4_text": _Gqa({"head_dim": 128, "num_key_value_heads": 8}),
    "mistral": _Gqa({**_MISTRAL, "sliding_window": 4096}, _always),
    "ministral": _Gqa({**_MISTRAL, "sliding_window": 4096}, _always),
    "ministral3": _Gqa({"head_dim": 128, "num_key_value_heads": 8}, _always),
    "mixtral": _Gqa(_MISTRAL, _always),
    **dict.fromkeys(
        ["qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"],
        _Gqa(slides=_upper_layers),
    ),
    "qwen3": _Gqa({"head_dim": 128}, _upper_layers),
    "qwen3_vl_text": _Gqa({"head_dim": 128}),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe", "qwen3_vl_moe_text"], _Gqa()),
    "gemma": _Gqa({"head_dim": 256, "num_key_value_heads": 16}),
    "gemma2": _Gqa(_GEMMA2, _all_but_every_nth),
    "gemma3_text": _Gqa(_GEMMA3, _all_but_every_nth),
    "gemma3n_text": _Gqa(_GEMMA3N, _all_but_every_nth),
    "gemma4_text": _Gqa(_GEMMA4, _all_but_every_nth_and_the_last),
    "phi3": _Gqa(slides=_always),
    "phi3small": _Gqa(),  # Block-sparse attention skips reads, but caches every token.
}


def parts_of(config: Config, dtype: str) -> list[Part]:
    family = _FAMILIES.get(config["model_type"])
    if family is None:
        raise UnsupportedModelError(
            f"the cache of architecture {config['model_type']!r} cannot be derived from its "
            f"config.json; the known ones are {', '.join(sorted(_FAMILIES))}"
        )
    try:
        return family(config, dtype)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"config.json of this {config['model_type']} model has a malformed field: {error}"
        ) from error
