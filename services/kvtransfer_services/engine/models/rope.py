"""Rotary position embedding (RoPE), and the scalings that stretch it past the trained length.

Each pair of channels turns at its own frequency. A scaling divides frequencies by `factor`, and
spares some pairs, so that nearby tokens stay distinct. transformers has the same formulas, but
importing them would add seconds to a worker's start.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from kvtransfer.model.families import Config

_TRAINED = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeConfig:
    """A model's rotation, with its scaling applied."""

    frequencies: tuple[float, ...]
    """Radians per position, for each pair of channels."""
    magnitude: float
    """The rotated channels are multiplied by this."""
    interleaved: bool
    """Channel 2i pairs with 2i + 1. Otherwise channel i pairs with i + dim / 2."""
    softmax_gain: float
    """MLA multiplies its scores by this."""
    positions: int
    """The most tokens that it is meant for. A scaling may have been added to a shorter config."""


def rope_fields(config: Config) -> tuple[str, Config]:
    """Return the kind of scaling, and its fields with their defaults filled in."""
    # transformers 5 gathers under rope_parameters what older configs spread over the top level.
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    fields = {key: value for key, value in {**config, **given}.items() if value is not None}
    fields |= {_TRAINED: config[_TRAINED]} if config.get(_TRAINED) else {}  # As in transformers.
    positions = fields.setdefault("max_position_embeddings", 2048)
    trained = fields.setdefault(_TRAINED, positions)
    kind = given.get("rope_type") or given.get("type") or "default"
    return kind, {"rope_theta": 10_000.0, "factor": positions / trained} | fields


def has_two_trained_lengths(config: Config) -> bool:
    """Whether the config and its scaling disagree on the length that the model was trained at."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return len({config.get(_TRAINED), given.get(_TRAINED)} - {None}) > 1


def read_rope(kind: str, fields: Config, dim: int, length: int | None, is_mla: bool) -> RopeConfig:
    frequencies, magnitude = _scale(kind, fields, dim, length or fields["max_position_embeddings"])
    interleaved = is_mla and fields.get("rope_interleave", True)
    gain = _yarn_gain(fields["factor"], fields.get("mscale_all_dim", 0))
    positions = fields["max_position_embeddings"]
    stretched = {"yarn": fields[_TRAINED], "linear": positions}.get(kind, 0) * fields["factor"]
    positions = max(positions, int(stretched))
    return RopeConfig(tuple(frequencies.tolist()), magnitude, interleaved, gain**2, positions)


def _scale(kind: str, fields: Config, dim: int, max_model_len: int) -> tuple[Tensor, float]:
    """Return the frequencies and the magnitude that one kind of scaling gives."""
    plain = 1 / fields["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    factor, trained = fields["factor"], fields[_TRAINED]
    if kind in ("default", "linear"):
        return plain / factor if kind == "linear" else plain, 1.0
    if kind == "llama3":  # It slows the pairs that turn only a few times over the trained length.
        slow, fast = fields["low_freq_factor"], fields["high_freq_factor"]
        slowed = ((fast - plain * trained / math.tau) / (fast - slow)).clamp(0, 1)
        return torch.lerp(plain, plain / factor, slowed), 1.0
    if kind == "yarn":
        mscale, all_dim = fields.get("mscale"), fields.get("mscale_all_dim")
        mscale, all_dim = (mscale, all_dim) if mscale and all_dim else (1, 0)
        magnitude = _yarn_gain(factor, mscale) / _yarn_gain(factor, all_dim)
        frequencies = torch.lerp(plain, plain / factor, _yarn_ramp(fields, dim, trained))
        return frequencies, fields.get("attention_factor", magnitude)
    # LongRoPE has one set of factors for the trained length, and another for beyond it. The
    # worker's limit chooses, since a token's KV must not depend on how long its request grows.
    length, magnitude = "short", 1.0
    if max_model_len > trained:
        length, magnitude = "long", math.sqrt(1 + math.log(factor, trained))
    if fields.get(f"{length}_mscale", 0) > 0:
        magnitude = fields[f"{length}_mscale"]
    return plain / torch.tensor(fields[f"{length}_factor"]), magnitude


def _yarn_gain(factor: float, mscale: float) -> float:
    """Return YaRN's gain on queries and keys, which offsets a softmax spread over more tokens."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn_ramp(fields: Config, dim: int, trained: int) -> Tensor:
    """Return how far each pair is slowed: 0 above `beta_fast` turns, and 1 below `beta_slow`."""
    first, last = (
        dim / 2 * math.log(trained / (turns * math.tau), fields["rope_theta"])
        for turns in (fields.get("beta_fast", 32), fields.get("beta_slow", 1))
    )
    if fields.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((torch.arange(dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


@cache
def _frequencies(rope: RopeConfig, device: torch.device) -> Tensor:
    """Return each channel's frequency. A pair's first is negated, to give its sine a sign."""
    pairs = torch.tensor(rope.frequencies, dtype=torch.float32)
    return torch.stack([-pairs, pairs], dim=1 if rope.interleaved else 0).flatten().to(device)


class RotaryEmbedding:
    """Rotates queries and keys by one batch's positions. All layers share its angles."""

    def __init__(self, rope: RopeConfig, positions: Tensor, dtype: torch.dtype) -> None:
        angles = positions[:, None, None] * _frequencies(rope, positions.device)
        self._cos = (angles.cos() * rope.magnitude).to(dtype)
        self._sin = (angles.sin() * rope.magnitude).to(dtype)
        self._pairs, self._axis = ((-1, 2), -1) if rope.interleaved else ((2, -1), -2)

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate [tokens, heads, dim]. The channels keep their order."""
        partners = x.unflatten(-1, self._pairs).flip(self._axis).flatten(-2)
        return (x * self._cos).addcmul_(partners, self._sin)
