"""Reads a config.json for the forward pass, and refuses a model that the engine cannot run."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.model.families import Config, parts_of
from kvtransfer_services.engine.attention import Pattern, Sparsity
from kvtransfer_services.engine.models.rope import RopeConfig, scale_rope, yarn_gain

_GQA_MODELS = ("llama", "mistral", "qwen2", "qwen3", "phi3small")
_MLA_MODELS = ("deepseek_v2", "deepseek_v3", "kimi_k2")


@dataclass(frozen=True)
class GQAConfig:
    """The shape of grouped-query attention, with one pattern for each layer."""

    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool
    normed_heads: bool
    patterns: tuple[Pattern, ...]


@dataclass(frozen=True)
class MLAConfig:
    """The shape of multi-head latent attention."""

    query_rank: int | None
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float


@dataclass(frozen=True)
class MoEConfig:
    """The sizes of a mixture of experts, and how a token chooses among them."""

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
class Phi3SmallConfig:
    """What only Phi-3-small has. Its scales come from maximal update parametrisation (muP)."""

    embedding_scale: float
    logit_scale: float
    gegelu_limit: float
    unused_tokens: tuple[int, ...]
    """Tokens that pad the vocabulary. The tokenizer has no text for them."""


@dataclass(frozen=True)
class ModelConfig:
    """Everything that the forward pass needs to know of a model."""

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
    moe: MoEConfig | None
    phi3_small: Phi3SmallConfig | None

    @classmethod
    def parse(cls, config: Config, max_model_len: int | None = None) -> "ModelConfig":
        _require("architecture", config.get("model_type"), (*_GQA_MODELS, *_MLA_MODELS))
        is_phi = config["model_type"] == "phi3small"
        activation = "gegelu" if is_phi else "silu"
        _require("activation", config.get("hidden_act", activation), (activation,))
        try:
            if quantisation := config.get("quantization_config"):
                _require("quantisation", quantisation.get("quant_method"), ("unquantised weights",))
            config = _with_llama_names(config) if is_phi else config
            attention = _mla(config) if config["model_type"] in _MLA_MODELS else _gqa(config)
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
                moe=_moe(config) if config.get("n_routed_experts") else None,
                phi3_small=_phi3_small(config) if is_phi else None,
            )
        except KeyError as missing:
            raise UnsupportedModelError(f"the model's config.json lacks {missing}") from None
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedModelError(f"the model's config.json is malformed: {error}") from None


def _require(what: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise UnsupportedModelError(
            f"the model's {what} is {value}, and the embedded engine runs only "
            f"{', '.join(map(str, supported))}; choose another model, or serve this one with vLLM"
        )


def _gqa(config: Config) -> GQAConfig:
    # Heads and windows come from the parts of the layout, so the two cannot disagree.
    keys = [part for part in parts_of(config, "float32") if part.name == "k"]
    family, dim = config["model_type"], keys[0].channels
    is_phi, scale = family == "phi3small", dim**-0.5
    if is_phi and config["mup_use_scaling"]:
        scale = config["mup_attn_multiplier"] / dim
    return GQAConfig(
        kv_heads=keys[0].heads,
        head_dim=dim,
        scale=scale,
        qkv_bias=family == "qwen2" or config.get("attention_bias", False),
        normed_heads=family == "qwen3",
        patterns=tuple(
            Pattern(key.window, _sparsity(config, key.layer) if is_phi else None) for key in keys
        ),
    )


def _mla(config: Config) -> MLAConfig:
    ranks = config["q_lora_rank"], config["kv_lora_rank"]
    nope_dim, rope_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    _, rope = _rope_fields(config)
    gain = yarn_gain(rope["factor"], rope.get("mscale_all_dim", 0))
    scale = (nope_dim + rope_dim) ** -0.5 * gain**2
    return MLAConfig(*ranks, nope_dim, rope_dim, config["v_head_dim"], scale)


def _rope_fields(config: Config) -> tuple[str, Config]:
    """Return the kind of RoPE scaling, and its fields with their defaults filled in."""
    # transformers 5 gathers under rope_parameters what older configs spread over the top level.
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    fields = {key: value for key, value in {**config, **given}.items() if value is not None}
    positions = fields.setdefault("max_position_embeddings", 2048)
    trained = fields.setdefault("original_max_position_embeddings", positions)
    kind = given.get("rope_type") or given.get("type") or "default"
    return kind, {"rope_theta": 10_000.0, "factor": positions / trained} | fields


def _rope(config: Config, shape: GQAConfig | MLAConfig, max_model_len: int | None) -> RopeConfig:
    kind, fields = _rope_fields(config)
    long = ("su", "longrope") if config["model_type"] == "phi3small" else ()
    _require("RoPE type", kind, ("default", "linear", "llama3", "yarn", *long))
    _require("partial_rotary_factor", fields.get("partial_rotary_factor", 1), (1,))
    dim = shape.rope_dim if isinstance(shape, MLAConfig) else shape.head_dim
    interleaved = isinstance(shape, MLAConfig) and fields.get("rope_interleave", True)
    length = max_model_len or fields["max_position_embeddings"]
    frequencies, magnitude = scale_rope(kind, fields, dim, length)
    return RopeConfig(tuple(frequencies.tolist()), magnitude, interleaved)


def _moe(config: Config) -> MoEConfig:
    # DeepSeek's own configs name the routing. Those that transformers saves only imply it.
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


def _phi3_small(config: Config) -> Phi3SmallConfig:
    return Phi3SmallConfig(
        embedding_scale=config["mup_embedding_multiplier"] or 1.0,
        logit_scale=1 / (config["mup_width_multiplier"] or 1.0),
        gegelu_limit=config["gegelu_limit"] or math.inf,
        unused_tokens=tuple(config.get("dummy_token_indices") or ()),
    )


def _with_llama_names(config: Config) -> Config:
    """Return Phi-3-small's config, with the fields that all models share under Llama's names."""
    linear = {"type": "linear", "factor": 1 / config.get("rope_position_scale", 1)}
    return {
        "tie_word_embeddings": True,
        **config,
        "intermediate_size": config["ff_intermediate_size"],
        "rms_norm_eps": config["layer_norm_epsilon"],
        "rope_theta": config["rope_embedding_base"],
        "rope_scaling": config.get("rope_scaling") or linear,
        "attention_bias": True,  # The published configs say false, but the weights have biases.
    }


def _sparsity(config: Config, layer: int) -> Sparsity | None:
    """Return the block sparsity of one of Phi-3-small's layers, or None if it is dense."""
    every, stride = config["dense_attention_every_n_layers"], config["blocksparse_vert_stride"]
    if every and (layer + 1) % every == 0:
        return None
    alike = config["blocksparse_homo_head_pattern"]
    step = 0 if alike else max(stride // config["num_attention_heads"], 1)
    local = config["blocksparse_num_local_blocks"]
    return Sparsity(config["blocksparse_block_size"], local, stride, step)
