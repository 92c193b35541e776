"""Rotary position embedding, and the ways of stretching it past the trained length.

Each pair of channels turns at its own frequency. Every scaling divides frequencies by `factor`;
they differ only in which pairs they spare, so as to keep nearby tokens distinct.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class RopeConfig:
    kind: str
    dim: int
    interleaved: bool
    """Channel 2i pairs with 2i + 1, and not channel i with i + dim / 2."""
    theta: float
    factor: float
    trained_positions: int
    slow_turns: float
    """A pair that turns less often than this over the trained positions is slowed in full."""
    fast_turns: float
    """A pair that turns more often than this is spared."""
    truncate: bool
    attention_factor: float | None
    mscale: float
    mscale_all_dim: float
    stretches: tuple[float, ...] = ()
    """LongRoPE's own factor for each pair."""

    def frequencies(self) -> Tensor:
        """Radians per position, for each pair."""
        plain = 1 / self.theta ** (torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim)
        if self.stretches:
            return plain / torch.tensor(self.stretches)
        return torch.lerp(plain, plain / self.factor, SCALINGS[self.kind](self, plain))

    @property
    def magnitude(self) -> float:
        """What the rotated channels are multiplied by."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.kind != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1.0)

    def sharpening(self, strength: float) -> float:
        """YaRN's gain on queries and keys, which offsets a softmax spread over more tokens."""
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))


def _llama3(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    turns = frequencies * rope.trained_positions / math.tau
    return ((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)


def _yarn(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    first, last = (
        rope.dim / 2 * math.log(rope.trained_positions / (turns * math.tau), rope.theta)
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)


# How much of the slowing each pair takes, from 0 to 1.
SCALINGS: dict[str, Callable[[RopeConfig, Tensor], Tensor]] = {
    "default": lambda rope, frequencies: torch.zeros_like(frequencies),
    "linear": lambda rope, frequencies: torch.ones_like(frequencies),
    "llama3": _llama3,
    "yarn": _yarn,
}


@cache
def _frequencies(rope: RopeConfig, device: torch.device) -> Tensor:
    """For each channel. A pair's first is negated, which gives its sine the rotation's sign."""
    pairs = rope.frequencies()
    return torch.stack([-pairs, pairs], dim=1 if rope.interleaved else 0).flatten().to(device)


class RotaryEmbedding:
    """The angles of one batch's tokens, computed once for all layers."""

    def __init__(self, rope: RopeConfig, positions: Tensor, dtype: torch.dtype) -> None:
        angles = positions[:, None, None] * _frequencies(rope, positions.device)
        self._cos = (angles.cos() * rope.magnitude).to(dtype)
        self._sin = (angles.sin() * rope.magnitude).to(dtype)
        self._pairs, self._axis = ((-1, 2), -1) if rope.interleaved else ((2, -1), -2)

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate [tokens, heads, dim]. The channels keep their order."""
        partners = x.unflatten(-1, self._pairs).flip(self._axis).flatten(-2)
        return (x * self._cos).addcmul_(partners, self._sin)
