"""Every feature with every other: family x chunk size x prefix x route x prompt logprobs."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from kvtransfer import Prompt
from tests.checkpoints import (
    FAMILIES,
    random_prompt,
    reference_logits,
    reference_tokens,
    write_checkpoint,
)
from tests.engine.driving import eventually, greedy
from tests.worker.cluster import Node

# Longer than every window, and than the sparse pattern's local blocks and stride together.
PROMPT = random_prompt(33)
TOP = 3
SAMPLING = replace(greedy(4), logprobs=TOP)
# How many of the prompt's tokens each role holds beforehand. Their blocks are of 8 and of 4.
PREFIXES = {"cold": (0, 0), "partial": (24, 12), "full": (32, 32)}


@dataclass(frozen=True)
class Pair:
    prefill: Node
    decode: Node


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return write_checkpoint(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module", params=[1, 7, 64], ids="chunk{}".format)
def pair(request, model, device):
    settings = {"model": model, "device": device, "max_num_batched_tokens": request.param}
    with (
        closing(Node("prefill", block_size=8, max_num_seqs=1, **settings)) as prefill,
        closing(Node("decode", block_size=4, max_num_seqs=1, **settings)) as decode,
    ):
        yield Pair(prefill, decode)


@cache
def expectation(model):
    """The prompt with its answer, and the logprobs of each token but the first."""
    tokens = PROMPT + reference_tokens(model, PROMPT, SAMPLING.max_tokens)
    return tokens, reference_logits(model, tokens[:-1]).log_softmax(dim=-1)


def assert_logprobs(actual, tokens, expected):
    assert len(actual) == len(tokens) == len(expected)
    for scored, token, row in zip(actual, tokens, expected, strict=True):
        best = row.topk(TOP)
        assert list(scored.top) == best.indices.tolist()
        values = torch.tensor([scored.logprob, *scored.top.values()])
        torch.testing.assert_close(values, row[[token, *scored.top]], atol=1e-4, rtol=0)
        assert (row > row[token] + 1e-4).sum() < scored.rank <= (row > row[token] - 1e-4).sum()


def warm(node, salt, count):
    if count:
        job = node.engine.submit(Prompt(PROMPT[:count], salt=salt), None)
        eventually(lambda: getattr(job.wait(1), "tokens", 0) == count)
        job.close()
    return node.engine.prompt_tokens_computed


@pytest.mark.parametrize("scored", [None, TOP], ids=["plain", "scored"])
@pytest.mark.parametrize("route", ["local", "disaggregated"])
@pytest.mark.parametrize("prefix", PREFIXES)
def test_tokens_and_logprobs_equal_the_reference(prefix, route, scored, pair, model):
    prefill, decode = pair.prefill, pair.decode
    prompt = Prompt(PROMPT, salt=f"{prefix}{route}{scored}")
    at_prefill, at_decode = PREFIXES[prefix]
    before = warm(decode, prompt.salt, at_decode)
    if route == "local":
        steps = list(decode.client.decode(prompt, SAMPLING, prompt_logprobs=scored))
        scores, cached, pulled = steps[0].prompt_logprobs, 0 if scored else at_decode, 0
    else:
        warm(prefill, prompt.salt, at_prefill)
        with prefill.client.prefill(prompt, prompt_logprobs=scored) as offered:
            steps = list(decode.client.decode(prompt, SAMPLING, offered.ticket))
            scores, cached, pulled = offered.wait(), at_decode, len(PROMPT) - 1 - at_decode
        assert offered.cached_tokens == (0 if scored else at_prefill)

    (tokens, expected), first, count = expectation(model), steps[0], len(PROMPT)
    assert [token for step in steps for token in step.tokens] == tokens[count:]
    assert_logprobs([step.logprobs[0] for step in steps], tokens[count:], expected[count - 1 :])
    if scored:
        assert_logprobs(scores, PROMPT[1:], expected[: count - 1])
    else:
        assert scores == ()
    assert (first.handoff.route, first.handoff.tokens) == (route, pulled)
    assert first.cached_tokens == cached
    assert decode.engine.prompt_tokens_computed - before == count - cached - pulled
    prefill.await_idle()
    decode.await_idle()
