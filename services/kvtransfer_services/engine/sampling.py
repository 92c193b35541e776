"""Turns logits into tokens and their logprobs.

There is no generator state. The noise is a function of (seed, sample, position, token id), so a
request draws the same tokens in any batch, on any worker, and after any preemption.
"""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from kvtransfer import Logprobs, Sampling
from kvtransfer_services.engine.request import Request

# Below this, dividing by the temperature overflows, and the draw would be greedy anyway.
_GREEDY = 1e-5


def sample(logits: Tensor, requests: Sequence[Request]) -> list[int]:
    """Return each request's next token, from [requests, vocab_size] logits."""
    samplings = [request.sampling or Sampling() for request in requests]
    logits = logits.clone()
    for row, (request, sampling) in enumerate(zip(requests, samplings, strict=True)):
        _apply_penalties(logits, row, request, sampling)
    if rows := [row for row, sampling in enumerate(samplings) if sampling.temperature >= _GREEDY]:
        drawn = [samplings[row] for row in rows]
        scaled = logits[rows] / logits.new_tensor([[sampling.temperature] for sampling in drawn])
        keys = [_noise_key(samplings[row], len(requests[row].tokens)) for row in rows]
        # The largest logit after Gumbel noise is an exact draw from the softmax. Unlike a walk
        # along the cumulative sum, rounding can change it only at a near-tie.
        logits[rows] = _apply_top_k_top_p(scaled, drawn) - _uniform(keys, scaled).log().neg().log()
    return logits.argmax(dim=-1).tolist()


def score(logits: Tensor, tokens: Sequence[int], counts: Sequence[int]) -> list[Logprobs]:
    """Return the logprob of each row's token, and those of the row's `counts` likeliest tokens."""
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = (logprobs > chosen).sum(dim=-1) + 1
    best, ids = logprobs.topk(min(max(counts), logprobs.shape[1]))
    rows = zip(chosen[:, 0].tolist(), ranks.tolist(), ids.tolist(), best.tolist(), strict=True)
    return [
        Logprobs(logprob, rank, dict(zip(top[:count], values, strict=False)))
        for (logprob, rank, top, values), count in zip(rows, counts, strict=True)
    ]


def _apply_penalties(logits: Tensor, row: int, request: Request, sampling: Sampling) -> None:
    def ids(tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, device=logits.device)

    if bias := sampling.logit_bias:
        logits[row, ids(list(bias))] += logits.new_tensor(list(bias.values()))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = ids(list(set(request.tokens)))
        before = logits[row, seen]
        logits[row, seen] = torch.where(before > 0, before / penalty, before * penalty)
    if request.generated and (sampling.frequency_penalty or sampling.presence_penalty):
        output, times = ids(request.tokens[request.prompt_len :]).unique(return_counts=True)
        logits[row, output] -= times * sampling.frequency_penalty + sampling.presence_penalty
    if request.generated < sampling.min_tokens and sampling.stop_token_ids:
        logits[row, ids(sampling.stop_token_ids)] = -torch.inf


def _apply_top_k_top_p(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Keep the top_k likeliest tokens, and of those the fewest that hold top_p of the mass."""
    rows = [row for row, sampling in enumerate(samplings) if sampling.top_k or sampling.top_p < 1]
    if not rows:
        return logits
    vocab_size = logits.shape[1]
    top_k = [min(samplings[row].top_k or vocab_size, vocab_size) for row in rows]
    # A sum may round up to 1 early, and a top_p of 1 must still drop nothing.
    top_p = [samplings[row].top_p if samplings[row].top_p < 1 else torch.inf for row in rows]
    best, tokens = logits[rows].topk(max(top_k))
    ranks = torch.arange(max(top_k), device=logits.device)
    best.masked_fill_(ranks >= ranks.new_tensor(top_k)[:, None], -torch.inf)
    reached = best.softmax(dim=-1).cumsum(dim=-1) >= best.new_tensor(top_p)[:, None]
    best[:, 1:].masked_fill_(reached[:, :-1], -torch.inf)
    logits[rows] = logits.new_full((len(rows), vocab_size), -torch.inf).scatter_(1, tokens, best)
    return logits


def _noise_key(sampling: Sampling, position: int) -> int:
    digest = hashlib.sha256(struct.pack("<qII", sampling.seed, sampling.sample, position)).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _uniform(keys: Sequence[int], like: Tensor) -> Tensor:
    """Return a number in (0, 1) per key and token, by SplitMix64. torch's vary by device."""
    steps = torch.arange(like.shape[1], device=like.device) * (0x9E3779B97F4A7C15 - 2**64)
    bits = steps + steps.new_tensor(keys)[:, None]
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ _top_bits(bits, 64 - shift)) * (odd - 2**64)
    return (_top_bits(bits, 23) + 0.5) / 2**23


def _top_bits(bits: Tensor, count: int) -> Tensor:
    """Return the highest `count` bits. The mask undoes the sign that int64 shifts in."""
    return (bits >> (64 - count)) & ((1 << count) - 1)
