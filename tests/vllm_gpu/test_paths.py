"""Each way that one model's KV takes on a GPU. The last test kills a shared instance."""

from functools import partial

import pytest

from tests.checkpoints import random_prompt, write_checkpoint
from tests.store.stores import start
from tests.vllm import gated
from tests.vllm.answers import SCORED, check_answers, check_pair, routed
from tests.vllm.instances import handoff_of, tokens_of
from tests.vllm.models import GQA, GRAPHS
from tests.vllm_gpu.pairs import DECODE, EAGER, GQA_ROW, LAYERS, PREFILL, Fleet, every_token
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm_gpu, pytest.mark.timeout(1200)]

TRITON = "--attention-backend", "TRITON_ATTN", "--block-size", 16, *GRAPHS
PAIRS = {
    "unlike backends and blocks": ("gqa prefill", "triton decode", "local"),
    "ucx": ("compiled prefill", "compiled decode", "ucx"),
    "ucx, from layer-outer": ("gqa prefill", "compiled decode", "ucx"),
    "ucx, into heads before tokens": ("gqa prefill", "ucx decode", "ucx"),
    "zmq": ("gqa prefill", "zmq decode", "zmq"),
    "into an extensible cache": ("gqa prefill", "extensible decode", "local"),
    "ucx, into an extensible cache": ("gqa prefill", "extensible", "ucx"),
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    qwen = write_checkpoint("qwen3", tmp_path_factory.mktemp("qwen"), **GQA)
    heads_first = {"VLLM_KV_CACHE_LAYOUT": "LBHNC"}
    with Fleet() as fleet:
        _, store = start(fleet.enter_context, "--memory", "1GiB")
        fleet.add("compiled prefill", qwen, PREFILL, transport="ucx")
        fleet.add("compiled decode", qwen, DECODE, transport="ucx")
        fleet.gate = tmp_path_factory.mktemp("gate") / "gate"
        chunked = "--max-num-batched-tokens", 1024
        fleet.add("gqa prefill", qwen, PREFILL, *GRAPHS, *chunked, env={"GATE": str(fleet.gate)})
        fleet.add("triton decode", qwen, DECODE, *TRITON)
        fleet.add("ucx decode", qwen, DECODE, *GRAPHS, env=heads_first, transport="ucx")
        fleet.add("zmq decode", qwen, DECODE, EAGER, transport="zmq")
        fleet.add("store writer", qwen, PREFILL, EAGER, store=store)
        fleet.add("store reader", qwen, PREFILL, EAGER, "--block-size", 16, store=store)
        fleet.settle()
        # These measure what memory is free, so each starts while all else rests.
        measuring = EAGER, "--gpu-memory-utilization", 0.1
        fleet.add("extensible decode", qwen, DECODE, *measuring, pool=None)
        fleet.settle()
        forced = "--enable-extensible-kv-cache"
        fleet.add("extensible", qwen, "kv_both", *measuring, forced, pool=None, transport="ucx")
        fleet.settle()
        yield fleet


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_moves_the_kv_and_answers_as_transformers_does(fleet, name):
    prefill, decode, transport = PAIRS[name]
    check_pair(fleet[prefill], fleet[decode], transport, every_token(GQA_ROW), name)


@pytest.mark.parametrize("name", ["triton decode", "ucx decode", "zmq decode"])
def test_decode_answers_while_prefill_has_yet_to_compute_the_last_token(fleet, name):
    prompt = random_prompt(2049, name)
    with routed(fleet["gqa prefill"], fleet[name]) as router:
        with gated.closed(fleet.gate, "before 2048") as reached:
            reply = router.complete(prompt, **SCORED)
            reached()
        fleet["gqa prefill"].wait_idle()
    assert (reply["kv_transfer"]["route"], reply["kv_transfer"]["tokens"]) == (
        "disaggregated",
        2048,
    )
    check_answers(fleet[name], [prompt], [reply])


@pytest.mark.parametrize(
    ("prefill", "decode", "transport"),
    [
        ("gqa prefill", "triton decode", "local"),
        ("gqa prefill", "extensible decode", "zmq"),
        ("compiled prefill", "compiled decode", "ucx"),
    ],
)
def test_a_next_turn_is_pulled_from_decode(fleet, prefill, decode, transport):
    prefill, decode, first = fleet[prefill], fleet[decode], random_prompt(1000, decode)
    pulled = partial(prefill.metric, "kvtransfer_pull_tokens_total", transport=transport)
    before = pulled()
    with routed(prefill, decode) as router:
        answer = tokens_of(router.complete(first, max_tokens=281, ignore_eos=True))
        reply = router.complete(turn := first + answer + random_prompt(200), **SCORED)
    assert reply["kv_transfer"]["tokens"] == len(turn) - 1 - 1280
    wait_until(lambda: pulled() == before + 1280 - 960)
    check_answers(decode, [turn], [reply])


def test_the_pairs_differ_where_their_names_say_so(fleet):
    assert fleet.block_size("gqa prefill") != fleet.block_size("triton decode")
    assert "Extended KV cache to" in fleet["extensible decode"].output
    for name, layers in [("compiled decode", LAYERS), ("ucx decode", 1), ("gqa prefill", 1)]:
        block = fleet.layout(name).planes[0].strides.block
        assert block == layers * fleet.block_size(name) * GQA_ROW


def test_an_instance_with_other_blocks_loads_what_another_stored(fleet):
    writer, reader = fleet["store writer"], fleet["store reader"]
    assert fleet.block_size("store writer") != fleet.block_size("store reader")
    prompts = [random_prompt(length, "stored") for length in (1025, 4097)]
    for prompt in prompts:
        writer.complete(prompt, max_tokens=1)
    wait_until(lambda: writer.saved_tokens() == 1024 + 4096)
    replies = [reader.complete(prompt, **SCORED) for prompt in prompts]
    loaded = [(handoff_of(reply)["transport"], handoff_of(reply)["tokens"]) for reply in replies]
    assert loaded == [("store", 1024), ("store", 4096)]
    check_answers(reader, prompts, replies)


def test_an_extensible_prefill_says_that_it_cannot_be_mapped_and_is_read_over_ucx(fleet):
    prefill, decode = fleet["extensible"], fleet["ucx decode"]
    assert "Extended KV cache to" in prefill.output
    assert "no peer can read this pool over local" in prefill.output
    prompt = random_prompt(500, "extensible")
    with routed(prefill, decode) as router:
        reply = router.complete(prompt, **SCORED)
    assert (reply["kv_transfer"]["transport"], reply["kv_transfer"]["tokens"]) == ("ucx", 499)
    check_answers(decode, [prompt], [reply])
    assert decode.metric("kvtransfer_fallbacks_total") == 0  # UCX takes shared memory, not TCP.


def test_when_prefill_is_killed_decode_computes_the_prompt(fleet):
    prefill = fleet["gqa prefill"]
    decodes = [fleet[f"{name} decode"] for name in ("triton", "ucx", "zmq")]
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
