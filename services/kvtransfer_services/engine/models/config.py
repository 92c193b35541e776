"""Reads a config.json for the forward pass, and refuses a model that the engine cannot run.

A field that comes straight from config.json has the name that it has there.
"""

from collections.abc import Collection
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ValidationError

from kvtransfer import Part, UnsupportedModelError
from kvtransfer.model.families import Config, parts_of
from kvtransfer_services.engine.attention import Sparsity
from kvtransfer_services.engine.models.rope import RopeConfig, read_rope, rope_fields

_GQA_MODELS = ("llama", "mistral", "qwen2", "qwen3", "phi3small")
_MLA_MODELS = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_Flag = Annotated[bool, BeforeValidator(bool)]  # A null means false.


class MLAConfig(BaseModel):
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


class MoEConfig(BaseModel):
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
    norm_topk_prob: _Flag = False
    routed_scaling_factor: float = 1.0


class Phi3SmallConfig(BaseModel):
    """What only Phi-3-small has. The multipliers come from maximal update parametrisation (muP)."""

    mup_use_scaling: _Flag
    mup_attn_multiplier: float
    mup_embedding_multiplier: float | None
    mup_width_multiplier: float | None
    gegelu_limit: float | None
    dummy_token_indices: list[int] | None = None
    """Tokens that pad the vocabulary. The tokenizer has no text for them."""
    dense_attention_every_n_layers: int | None
    sparsity: Sparsity
    """What the other layers attend to."""

    def sparsity_of(self, layer: int) -> Sparsity | None:
        every = self.dense_attention_every_n_layers
        return None if every and (layer + 1) % every == 0 else self.sparsity


class ModelConfig(BaseModel):
    """Everything that the forward pass needs to know of a model."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: _Flag = False
    attention_bias: _Flag = False
    mlp_bias: _Flag = False
    key_parts: list[Part]
    """Each GQA layer's K. Heads and windows come from the layout, so the two cannot disagree."""
    rope: RopeConfig
    mla: MLAConfig | None
    moe: MoEConfig | None
    phi3_small: Phi3SmallConfig | None

    @classmethod
    def parse(cls, config: Config, max_model_len: int | None = None) -> "ModelConfig":
        try:
            return cls.model_validate(_fields(config, max_model_len))
        except ValidationError as invalid:
            first = invalid.errors()[0]
            name, absent = first["loc"][-1], first["type"] == "missing"
            problem = f"lacks {name!r}" if absent else f"has a malformed {name}: {first['msg']}"
        except KeyError as missing:
            problem = f"lacks {missing}"
        except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            problem = f"is malformed: {error}"
        raise UnsupportedModelError(f"the model's config.json {problem}")


def _fields(config: Config, max_model_len: int | None) -> Config:
    """Return the config with the fields of `ModelConfig` that are derived."""
    _require("architecture", family := config.get("model_type"), (*_GQA_MODELS, *_MLA_MODELS))
    is_phi = family == "phi3small"
    activation, long_rope = ("gegelu", ("su", "longrope")) if is_phi else ("silu", ())
    _require("activation", config.get("hidden_act", activation), (activation,))
    if quantisation := config.get("quantization_config"):
        _require("quantisation", quantisation.get("quant_method"), ("unquantised weights",))
    config = _phi3_small(config) if is_phi else config
    mla = MLAConfig.model_validate(config) if family in _MLA_MODELS else None
    keys = [part for part in parts_of(config, "float32") if part.name == "k"]
    kind, fields = rope_fields(config)
    _require("RoPE type", kind, ("default", "linear", "llama3", "yarn", *long_rope))
    _require("partial_rotary_factor", fields.get("partial_rotary_factor", 1), (1,))
    dim = mla.qk_rope_head_dim if mla else keys[0].channels
    return {
        **config,
        "key_parts": keys,
        "rope": read_rope(kind, fields, dim, max_model_len, is_mla=mla is not None),
        "mla": mla,
        "moe": _moe(config) if config.get("n_routed_experts") else None,
        "phi3_small": config if is_phi else None,
    }


def _require(what: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise UnsupportedModelError(
            f"the model's {what} is {value}, and the embedded engine runs only "
            f"{', '.join(map(str, supported))}; choose another model, or serve this one with vLLM"
        )


def _moe(config: Config) -> Config:
    # DeepSeek's own configs name the routing. Those that transformers saves only imply it.
    v3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
    config = config if config["model_type"] == "deepseek_v2" else {**v3, **config}
    method = config.get("topk_method", "greedy")
    _require("scoring_func", config.get("scoring_func", "softmax"), ("softmax", "sigmoid"))
    _require("topk_method", method, ("greedy", "group_limited_greedy", "noaux_tc"))
    _require("moe_layer_freq", config.get("moe_layer_freq", 1), (1,))
    return {**config, "n_group": 1, "topk_group": 1} if method == "greedy" else config


def _phi3_small(config: Config) -> Config:
    """Return Phi-3-small's config with its sparsity, and with shared fields under Llama's names."""
    block, local = config["blocksparse_block_size"], config["blocksparse_num_local_blocks"]
    stride, alike = config["blocksparse_vert_stride"], config["blocksparse_homo_head_pattern"]
    step = 0 if alike else max(stride // config["num_attention_heads"], 1)
    linear = {"type": "linear", "factor": 1 / config.get("rope_position_scale", 1)}
    return {
        "tie_word_embeddings": True,
        **config,
        "intermediate_size": config["ff_intermediate_size"],
        "rms_norm_eps": config["layer_norm_epsilon"],
        "rope_theta": config["rope_embedding_base"],
        "rope_scaling": config.get("rope_scaling") or linear,
        "attention_bias": True,  # The published configs say false, but the weights have biases.
        "sparsity": Sparsity(block, local, stride, step),
    }
