"""A config.json, reduced to what the forward pass needs. What we cannot run is refused here."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.model.families import Config, parts_of
from kvtransfer_services.engine.attention import Pattern, Sparsity
from kvtransfer_services.engine.models.rope import SCALINGS, RopeConfig


@dataclass(frozen=True)
class Phi3SmallConfig:
    """The scales are those of the maximal update parametrisation (muP) that it was trained in."""

    embedding_scale: float
    logit_scale: float
    gegelu_limit: float
    unused_tokens: tuple[int, ...]
    """They pad the vocabulary, and the tokenizer has no text for them."""

    @classmethod
    def parse(cls, config: Config) -> "Phi3SmallConfig":
        return cls(
            embedding_scale=config["mup_embedding_multiplier"] or 1.0,
            logit_scale=1 / (config["mup_width_multiplier"] or 1.0),
            gegelu_limit=config["gegelu_limit"] or math.inf,
            unused_tokens=tuple(config.get("dummy_token_indices") or ()),
        )


def respell(config: Config) -> Config:
    """The config, with the fields that all models share under Llama's names."""
    linear = {"type": "linear", "factor": 1 / config.get("rope_position_scale", 1)}
    return {
        "tie_word_embeddings": True,
        **config,
        "intermediate_size": config["ff_intermediate_size"],
        "rms_norm_eps": config["layer_norm_epsilon"],
        "rope_theta": config["rope_embedding_base"],
        "rope_scaling": config.get("rope_scaling") or linear,
        "attention_bias": True,  # The published configs say false, and the weights have them.
    }


def attention_scale(config: Config, head_dim: int) -> float:
    if config["mup_use_scaling"]:
        return float(config["mup_attn_multiplier"] / head_dim)
    return 1 / math.sqrt(head_dim)


def sparsity(config: Config, layer: int) -> Sparsity | None:
    every, stride = config["dense_attention_every_n_layers"], config["blocksparse_vert_stride"]
    if every and (layer + 1) % every == 0:
        return None
    alike = config["blocksparse_homo_head_pattern"]
    step = 0 if alike else max(stride // config["num_attention_heads"], 1)
    local = config["blocksparse_num_local_blocks"]
    return Sparsity(config["blocksparse_block_size"], local, stride, step)


def stretch(rope: RopeConfig, fields: Config, max_model_len: int) -> RopeConfig:
    """LongRoPE has one set of factors for the trained length, and another for beyond it.

    A token's KV must not depend on how long its request will grow, so the worker's limit decides.
    """
    length, magnitude = "short", 1.0
    if max_model_len > rope.trained_positions:
        length, magnitude = "long", math.sqrt(1 + math.log(rope.factor, rope.trained_positions))
    if fields.get(f"{length}_mscale", 0) > 0:
        magnitude = fields[f"{length}_mscale"]
    return replace(rope, stretches=tuple(fields[f"{length}_factor"]), attention_factor=magnitude)


_GROUPED = ("llama", "mistral", "qwen2", "qwen3", "phi3small")
_LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2")


@dataclass(frozen=True)
class GQAConfig:
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool
    normed_heads: bool
    patterns: tuple[Pattern, ...]
    """For each layer."""


@dataclass(frozen=True)
class MLAConfig:
    query_rank: int | None
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class MoEConfig:
    first_layer: int
    experts: int
    shared: int
    width: int
    chosen: int
    scoring: str
    method: str
    groups: int
    groups_chosen: int
    normalise: bool
    scale: float


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    layers: int
    heads: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    attention: GQAConfig | MLAConfig
    rope: RopeConfig
    mixture: MoEConfig | None
    phi3_small: Phi3SmallConfig | None

    @classmethod
    def parse(cls, config: Config, max_model_len: int | None = None) -> "ModelConfig":
        _require("architecture", config.get("model_type"), (*_GROUPED, *_LATENT))
        is_phi = config["model_type"] == "phi3small"
        activation = "gegelu" if is_phi else "silu"
        _require("activation", config.get("hidden_act", activation), (activation,))
        try:
            if quantisation := config.get("quantization_config"):
                _require("quantisation", quantisation.get("quant_method"), ("unquantised weights",))
            config = respell(config) if is_phi else config
            attention = _latent(config) if config["model_type"] in _LATENT else _grouped(config)
            return cls(
                vocab_size=config["vocab_size"],
                hidden_size=config["hidden_size"],
                mlp_width=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=config["num_attention_heads"],
                max_positions=config.get("max_position_embeddings", 2048),
                norm_eps=config.get("rms_norm_eps", 1e-6),
                tied_embeddings=config.get("tie_word_embeddings", False),
                attention_bias=config.get("attention_bias", False),
                mlp_bias=config.get("mlp_bias", False),
                attention=attention,
                rope=_rope(config, attention, max_model_len),
                mixture=_mixture(config) if config.get("n_routed_experts") else None,
                phi3_small=Phi3SmallConfig.parse(config) if is_phi else None,
            )
        except KeyError as missing:
            raise UnsupportedModelError(f"the model's config.json lacks {missing}") from None
        except (AttributeError, TypeError, ZeroDivisionError) as error:
            raise UnsupportedModelError(f"the model's config.json is malformed: {error}") from None


def _require(what: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise UnsupportedModelError(
            f"the model's {what} is {value}, and the embedded engine runs only "
            f"{', '.join(map(str, supported))}; choose another model, or serve this one with vLLM"
        )


def _grouped(config: Config) -> GQAConfig:
    # The library reads heads and windows for the layout, and so the two cannot disagree.
    keys = [part for part in parts_of(config, "float32") if part.name == "k"]
    family, dim = config["model_type"], keys[0].channels
    is_phi = family == "phi3small"
    return GQAConfig(
        kv_heads=keys[0].heads,
        head_dim=dim,
        scale=attention_scale(config, dim) if is_phi else dim**-0.5,
        qkv_bias=family == "qwen2" or config.get("attention_bias", False),
        normed_heads=family == "qwen3",
        patterns=tuple(
            Pattern(key.window, sparsity(config, key.layer) if is_phi else None) for key in keys
        ),
    )


def _latent(config: Config) -> MLAConfig:
    return MLAConfig(
        query_rank=config["q_lora_rank"],
        rank=config["kv_lora_rank"],
        nope_dim=config["qk_nope_head_dim"],
        rope_dim=config["qk_rope_head_dim"],
        value_dim=config["v_head_dim"],
    )


def _rope(
    config: Config, attention: GQAConfig | MLAConfig, max_model_len: int | None
) -> RopeConfig:
    # transformers 5 gathers under rope_parameters what older configs spread over the top level.
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    fields = {key: value for key, value in {**config, **given}.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    long = ("su", "longrope") if config["model_type"] == "phi3small" else ()
    _require("RoPE type", kind, (*SCALINGS, *long))
    _require("partial_rotary_factor", fields.get("partial_rotary_factor", 1), (1,))
    positions = fields.get("max_position_embeddings", 2048)
    trained = fields.get("original_max_position_embeddings", positions)
    rope = RopeConfig(
        kind=kind,
        dim=attention.rope_dim if isinstance(attention, MLAConfig) else attention.head_dim,
        interleaved=isinstance(attention, MLAConfig) and fields.get("rope_interleave", True),
        theta=fields.get("rope_theta", 10_000.0),
        factor=fields.get("factor", positions / trained),
        trained_positions=trained,
        slow_turns=fields["low_freq_factor"] if kind == "llama3" else fields.get("beta_slow", 1),
        fast_turns=fields["high_freq_factor"] if kind == "llama3" else fields.get("beta_fast", 32),
        truncate=fields.get("truncate", True),
        attention_factor=fields.get("attention_factor") if kind == "yarn" else None,
        mscale=fields.get("mscale", 0),
        mscale_all_dim=fields.get("mscale_all_dim", 0),
    )
    return stretch(rope, fields, max_model_len or positions) if kind in long else rope


def _mixture(config: Config) -> MoEConfig:
    # The makers' configs spell out the routing; those that transformers saves imply it.
    v3 = config["model_type"] != "deepseek_v2"
    scoring = config.get("scoring_func", "sigmoid" if v3 else "softmax")
    method = config.get("topk_method", "noaux_tc" if v3 else "greedy")
    _require("scoring_func", scoring, ("softmax", "sigmoid"))
    _require("topk_method", method, ("greedy", "group_limited_greedy", "noaux_tc"))
    _require("moe_layer_freq", config.get("moe_layer_freq", 1), (1,))
    return MoEConfig(
        first_layer=config.get("first_k_dense_replace", 0),
        experts=config["n_routed_experts"],
        shared=config.get("n_shared_experts") or 0,
        width=config["moe_intermediate_size"],
        chosen=config["num_experts_per_tok"],
        scoring=scoring,
        method=method,
        groups=1 if method == "greedy" else config["n_group"],
        groups_chosen=1 if method == "greedy" else config["topk_group"],
        normalise=config.get("norm_topk_prob", v3),
        scale=config.get("routed_scaling_factor", 1.0),
    )
