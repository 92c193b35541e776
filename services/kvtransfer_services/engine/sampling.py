"""From logits to a token, and from a token to the end of a request.

There is no generator state. The noise is a function of (seed, sample, position, token id), so a
request draws the same tokens in any batch, on any worker, and after any preemption.
"""

import hashlib
import struct

import torch
from torch import Tensor

from kvtransfer.client import Sampling
from kvtransfer_services.engine.request import Request

# Below this, dividing by the temperature overflows, and the draw would be greedy anyway.
_GREEDY = 1e-5


def sample(logits: Tensor, request: Request, sampling: Sampling) -> Tensor:
    """The request's next token, from its [vocab_size] logits."""
    if request.generated < sampling.min_tokens and sampling.stop_token_ids:
        banned = torch.tensor(sampling.stop_token_ids, device=logits.device)
        logits = logits.index_fill(0, banned, -torch.inf)
    if sampling.temperature < _GREEDY:
        return logits.argmax()
    logits = _truncate(logits / sampling.temperature, sampling.top_k, sampling.top_p)
    # The largest logit after Gumbel noise is an exact draw from the softmax. Unlike a walk along
    # the cumulative sum, rounding can change it only at a near-tie.
    key = struct.pack("<qII", sampling.seed, sampling.sample, len(request.tokens))
    return (logits - _uniform(key, logits).log().neg().log()).argmax()


def finish_reason(request: Request, sampling: Sampling) -> str | None:
    if request.tokens[-1] in sampling.stop_token_ids:
        return "stop"
    return "length" if request.generated == sampling.max_tokens else None


def _truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    if not top_k and top_p == 1:
        return logits
    best, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    if top_p < 1:
        reached = best.softmax(dim=0).cumsum(dim=0) >= top_p
        best[1:].masked_fill_(reached[:-1], -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter_(0, tokens, best)


def _uniform(key: bytes, like: Tensor) -> Tensor:
    """A number in (0, 1) per token id, from SplitMix64. torch's generators differ by device."""
    start = int.from_bytes(hashlib.sha256(key).digest()[:8], "little", signed=True)
    bits = torch.arange(len(like), device=like.device) * (0x9E3779B97F4A7C15 - 2**64) + start
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ _top(bits, 64 - shift)) * (odd - 2**64)
    return (_top(bits, 23) + 0.5) / 2**23


def _top(bits: Tensor, count: int) -> Tensor:
    """The highest `count` bits. The mask undoes the sign that int64 shifts in."""
    return (bits >> (64 - count)) & ((1 << count) - 1)
