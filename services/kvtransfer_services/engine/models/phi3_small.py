"""What Phi-3-small's config.json says in words of its own."""

import math
from dataclasses import dataclass, replace

from kvtransfer.layout.families import Config
from kvtransfer_services.engine.attention import Sparsity
from kvtransfer_services.engine.models.rope import Rope


@dataclass(frozen=True)
class Phi3Small:
    """The scales are those of the maximal update parametrisation (muP) that it was trained in."""

    embedding_scale: float
    logit_scale: float
    gegelu_limit: float
    unused_tokens: tuple[int, ...]
    """They pad the vocabulary, and the tokenizer has no text for them."""

    @classmethod
    def parse(cls, config: Config) -> "Phi3Small":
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


def stretch(rope: Rope, fields: Config, max_model_len: int) -> Rope:
    """LongRoPE has one set of factors for the trained length, and another for beyond it.

    A token's KV must not depend on how long its request will grow, so the worker's limit decides.
    """
    length, magnitude = "short", 1.0
    if max_model_len > rope.trained_positions:
        length, magnitude = "long", math.sqrt(1 + math.log(rope.factor, rope.trained_positions))
    if fields.get(f"{length}_mscale", 0) > 0:
        magnitude = fields[f"{length}_mscale"]
    return replace(rope, stretches=tuple(fields[f"{length}_factor"]), attention_factor=magnitude)
