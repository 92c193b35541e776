"""Reads a config.json for the forward pass, and refuses a model that the engine cannot run.

A field that comes straight from config.json has the name that it has there.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import TypeVar

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.model.families import Config, parts_of
from kvtransfer_services.engine.attention import Pattern, Sparsity
from kvtransfer_services.engine.models.rope import RopeConfig, scale_rope, yarn_gain

_GQA_MODELS = ("llama", "mistral", "qwen2", "qwen3", "phi3small")
_MLA_MODELS = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_Config = TypeVar("_Config")


@dataclass(frozen=True)
class GQAConfig:
    """The shape of grouped-query attention, with one pattern for each layer."""

    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool
    normed_heads: bool
    patterns: tuple[Pattern, ...]


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    """The shape of multi-head latent attention."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    softmax_gain: float


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The sizes of a mixture of experts, and how a token chooses among them."""

    first_k_dense_replace: int = 0
    n_routed_experts: int
    n_shared_experts: int | None = None
    moe_intermediate_size: int
    num_experts_per_tok: int
    scoring_func: str = "softmax"
    topk_method: str = "greedy"
    n_group: int
    topk_group: int
    norm_topk_prob: bool = False
    routed_scaling_factor: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Phi3SmallConfig:
    """What only Phi-3-small has. The multipliers come from maximal update parametrisation (muP)."""

    mup_embedding_multiplier: float | None
    mup_width_multiplier: float | None
    gegelu_limit: float | None
    dummy_token_indices: Sequence[int] | None = None
    """Tokens that pad the vocabulary. The tokenizer has no text for them."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that the forward pass needs to know of a model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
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
            rope = _rope(config, attention, max_model_len)
            moe = _moe(config) if config.get("n_routed_experts") else None
            phi = _read(Phi3SmallConfig, config) if is_phi else None
            return _read(cls, config, attention=attention, rope=rope, moe=moe, phi3_small=phi)
        except KeyError as missing:
            raise UnsupportedModelError(f"the model's config.json lacks {missing}") from None
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UnsupportedModelError(f"the model's config.json is malformed: {error}") from None


def _read(kind: type[_Config], config: Config, **derived: object) -> _Config:
    """Fill each field of a dataclass from the key of the same name, unless it is `derived`."""
    given, fields = {**config, **derived}, signature(kind).parameters
    wanted = (name for name in fields if name in given or fields[name].default is Parameter.empty)
    return kind(**{name: given[name] for name in wanted})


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
    _, rope = _rope_fields(config)
    gain = yarn_gain(rope["factor"], rope.get("mscale_all_dim", 0))
    return _read(MLAConfig, config, softmax_gain=gain**2)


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
    dim = shape.qk_rope_head_dim if isinstance(shape, MLAConfig) else shape.head_dim
    interleaved = isinstance(shape, MLAConfig) and fields.get("rope_interleave", True)
    length = max_model_len or fields["max_position_embeddings"]
    frequencies, magnitude = scale_rope(kind, fields, dim, length)
    return RopeConfig(tuple(frequencies.tolist()), magnitude, interleaved)


def _moe(config: Config) -> MoEConfig:
    # DeepSeek's own configs name the routing. Those that transformers saves only imply it.
    v3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
    config = config if config["model_type"] == "deepseek_v2" else {**v3, **config}
    method = config.get("topk_method", "greedy")
    _require("scoring_func", config.get("scoring_func", "softmax"), ("softmax", "sigmoid"))
    _require("topk_method", method, ("greedy", "group_limited_greedy", "noaux_tc"))
    _require("moe_layer_freq", config.get("moe_layer_freq", 1), (1,))
    return _read(MoEConfig, config, **{"n_group": 1, "topk_group": 1} if method == "greedy" else {})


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
