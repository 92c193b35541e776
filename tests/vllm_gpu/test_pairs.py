"""Real vLLM pairs on one Hopper GPU, behind our router. The last test kills a shared instance.

Kernels in bfloat16 or fp8 never equal transformers in float32. So an answer is right if its
logprobs are about as close to transformers' as are those of the decode instance working alone.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtransfer import WorkerClient
from tests.checkpoints import random_prompt
from tests.vllm.instances import handoff_of, routing, tokens_of
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm_gpu, pytest.mark.timeout(1200)]

SCORED = {"max_tokens": 32, "ignore_eos": True, "logprobs": 0}
LAYERS, GQA_ROW, MLA_ROW, INDEXER_ROW = 4, 2 * 8 * 128 * 2, 576 * 2, 128 + 4


def every_token(row):
    return lambda tokens: LAYERS * tokens * row


def half_in_a_window(tokens):
    return LAYERS // 2 * (tokens + min(tokens, 199)) * GQA_ROW


# Each pair's instances, its transport, and the bytes that it must move for some tokens.
PAIRS = {
    "gqa": ("default", "default decode", "local", every_token(GQA_ROW)),
    "unlike backends and blocks": ("gqa", "triton decode", "local", every_token(GQA_ROW)),
    "ucx": ("compiled", "compiled decode", "ucx", every_token(GQA_ROW)),
    "ucx, from layer-outer": ("gqa", "compiled decode", "ucx", every_token(GQA_ROW)),
    "ucx, into heads before tokens": ("gqa", "ucx decode", "ucx", every_token(GQA_ROW)),
    "zmq": ("gqa", "zmq decode", "zmq", every_token(GQA_ROW)),
    "mla": ("mla", "mla decode", "ucx", every_token(MLA_ROW)),
    "mla, unlike backends": ("mla", "flashmla decode", "local", every_token(MLA_ROW)),
    "fp8, unlike blocks": ("fp8", "fp8 decode", "local", every_token(GQA_ROW // 2)),
    "windows": ("window", "window decode", "ucx", half_in_a_window),
    "the indexer": ("sparse", "sparse decode", "ucx", every_token(MLA_ROW + INDEXER_ROW)),
    "speculation": ("ngram", "ngram decode", "ucx", every_token(GQA_ROW)),
    "into an extensible cache": ("gqa", "extensible decode", "local", every_token(GQA_ROW)),
    "ucx, into an extensible cache": ("gqa", "extensible", "ucx", every_token(GQA_ROW)),
}


@cache
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).cuda()


@torch.inference_mode()
def error(model, prompt, reply):
    """The mean difference between the reply's logprobs and transformers', after that prompt."""
    tokens, given = tokens_of(reply), reply["choices"][0]["logprobs"]["token_logprobs"]
    logits = reference(model)(torch.tensor([prompt + tokens[:-1]]).cuda()).logits[0]
    expected = logits[-len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
    return (expected.cpu() - torch.tensor(given)).abs().mean().item()


def check_answers(decode, prompts, replies):
    """Also shows that the bound would have caught another prompt's KV."""
    alone = [decode.complete(prompt, **SCORED, cache_salt="alone") for prompt in prompts]
    others = [random_prompt(len(prompt) - 1, "other") + prompt[-1:] for prompt in prompts]
    models = [decode.model] * len(prompts)
    bound = 2 * max(map(error, models, prompts, alone)) + 0.05
    worst = max(map(error, models, prompts, replies))
    wrong = min(map(error, models, others, replies))
    print(f"worst error {worst:.3f}, bound {bound:.3f}, with another prompt's KV {wrong:.3f}")
    assert worst < bound < wrong


@contextmanager
def routed(prefill, decode):
    with routing(decode.model, prefill.ready(), decode.ready(), "--min-remote-tokens", 0) as router:
        yield router


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_moves_the_kv_and_answers_as_transformers_does(instances, name):
    prefill, decode, transport, size = PAIRS[name]
    prefill, decode = instances[f"{prefill} prefill"].ready(), instances[decode].ready()
    # The indexer chooses among the tokens only beyond 2,048. All at once, pulls overlap with steps.
    lengths = [4097, 3000, *range(40, 1500, 77)]
    prompts = [random_prompt(length, name) for length in lengths]
    before = decode.metric("kvtransfer_pulls_total", transport=transport)
    with routed(prefill, decode) as router, ThreadPoolExecutor(12) as clients:
        replies = list(clients.map(lambda prompt: router.complete(prompt, **SCORED), prompts))
    for length, reply in zip(lengths, replies, strict=True):
        moved = reply["kv_transfer"]
        assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
        assert (moved["tokens"], moved["bytes"]) == (length - 1, size(length - 1))
    check_answers(decode, prompts, replies)
    assert decode.metric("kvtransfer_pulls_total", transport=transport) == before + len(prompts)
    assert decode.metric("kvtransfer_fallbacks_total") == 0
    assert (decode.metric("spec_decode_num_drafts_total") > 0) == (name == "speculation")
    prefill.wait_idle()
    decode.wait_idle()


def test_the_pairs_differ_where_their_names_say_so(instances):
    def layout(name):
        with WorkerClient(f"127.0.0.1:{instances[name].ready().kv_port}") as worker:
            return worker.describe().layout

    def block_size(name):
        return layout(name).groups[0].block_size

    assert block_size("gqa prefill") != block_size("triton decode")
    assert block_size("fp8 prefill") != block_size("fp8 decode")
    assert block_size("store writer") != block_size("store reader")
    assert "Extended KV cache to" in instances["extensible decode"].ready().output
    for name, layers in [("compiled decode", LAYERS), ("ucx decode", 1), ("gqa prefill", 1)]:
        assert layout(name).planes[0].strides.block == layers * block_size(name) * GQA_ROW


def test_an_instance_with_other_blocks_loads_what_another_stored(instances):
    writer, reader = instances["store writer"].ready(), instances["store reader"].ready()
    prompts = [random_prompt(length, "stored") for length in (1025, 4097)]
    for prompt in prompts:
        writer.complete(prompt, max_tokens=1)
    wait_until(lambda: writer.saved_tokens() == 1024 + 4096)
    replies = [reader.complete(prompt, **SCORED) for prompt in prompts]
    loaded = [(handoff_of(reply)["transport"], handoff_of(reply)["tokens"]) for reply in replies]
    assert loaded == [("store", 1024), ("store", 4096)]
    check_answers(reader, prompts, replies)


def test_an_extensible_cache_says_that_it_cannot_be_mapped_and_tcp_is_counted(instances):
    """Within a host that has no IMEX channel, UCX cannot map it either."""
    prefill, decode = instances["extensible"].ready(), instances["ucx decode"].ready()
    assert "Extended KV cache to" in prefill.output
    assert "no peer can read this pool over local" in prefill.output
    prompt = random_prompt(500, "extensible")
    with routed(prefill, decode) as router:
        reply = router.complete(prompt, **SCORED)
    assert (reply["kv_transfer"]["transport"], reply["kv_transfer"]["tokens"]) == ("ucx", 499)
    check_answers(decode, [prompt], [reply])
    assert decode.metric("kvtransfer_fallbacks_total", transport="ucx") == 1


def test_when_prefill_is_killed_decode_computes_the_prompt(instances):
    prefill = instances["gqa prefill"].ready()
    decodes = [instances[f"{name} decode"].ready() for name in ("triton", "ucx", "zmq")]
    warm, lost, later = (random_prompt(513, seed) for seed in ("warm", "lost", "later"))
    for decode in decodes:  # So that each has the pool mapped, or a connection open.
        reply = decode.complete(warm, kv_transfer_params=prefill.prefill(warm))
        assert handoff_of(reply)["route"] == "disaggregated"
    tickets = [prefill.prefill(lost) for _ in decodes]
    with routed(prefill, decodes[0]) as router:
        prefill.kill()
        for decode, ticket in zip(decodes, tickets, strict=True):
            reply = decode.complete(lost, **SCORED, kv_transfer_params=ticket)
            assert handoff_of(reply)["route"] == "recomputed"
            check_answers(decode, [lost], [reply])
            assert decode.metric("kvtransfer_pull_failures_total", reason="peer_unavailable") == 1
        reply = router.complete(later, **SCORED)
    assert reply["kv_transfer"]["tokens"] == 0
    check_answers(decodes[0], [later], [reply])
