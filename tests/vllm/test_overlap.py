"""Both legs at once, on vLLM's real scheduler and allocator."""

import random
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest

from kvtransfer import Offer, Prompt
from kvtransfer.client.values import ticket_params
from kvtransfer.integrations.vllm import core, identity
from kvtransfer.integrations.vllm.layouts import LayerProgress
from tests.checkpoints import random_prompt
from tests.vllm.engines import Engine, adapter, counts
from tests.vllm.legs import counting, finish, offered, second_leg
from tests.waiting import wait_until

pytestmark = pytest.mark.vllm

PROMPT, CHUNK = random_prompt(120), 48
TOKEN_BYTES = 4 * 2 * 4 * 32 * 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"tp": 2, "pp": 2}, {"block": 32}),
        ({"block": 32, "kernel_block": 16, "chunk": 64}, {"tp": 2}),
        ({"transport": "zmq"}, {"transport": "zmq"}),
    ],
)
def test_a_chunk_lands_before_the_next_is_computed(engine, ours, theirs):
    prefill, decode = engine(**{"chunk": CHUNK} | ours), engine(**theirs)
    with counting() as landed:
        first = prefill.early(PROMPT)
        prefill.step()
        second, chunk = second_leg(prefill, decode, PROMPT), ours.get("chunk", CHUNK)
        decode.until(lambda: landed() == chunk * TOKEN_BYTES)
        assert (prefill.computed[first], decode.computed[second]) == (chunk, 0)
        moved = finish(prefill, decode, second)
    assert (moved["route"], moved["bytes"]) == ("disaggregated", 119 * TOKEN_BYTES)


def test_a_layer_lands_before_the_next_is_computed(engine):
    prefill, decode, names = engine(), engine(), []

    def on_layer(name):
        if not names:
            names.append(second_leg(prefill, decode, PROMPT))
        decode.until(lambda: landed() == int(name.split(".")[2]) * 119 * TOKEN_BYTES // 4)

    with counting() as landed:
        prefill.on_layer = on_layer
        prefill.finish(prefill.early(PROMPT))
        assert finish(prefill, decode, names[0])["route"] == "disaggregated"


@pytest.mark.parametrize(
    ("order", "never", "split", "written"),
    [
        ("0.a 1.a 2.a", "1.indexer.k_cache", False, [0, 1, 2]),
        ("0.a 0.b 1.a 1.b", "", False, [0, 0, 1, 1]),
        ("0.a 1.a 2.a 0.draft 0.draft", "", False, [0, 0, 0, 0, 0]),
        ("0.a 1.a 2.a 3.a", "1.unknown", False, [0, 1, 1, 1]),
        ("0.a 0.a 1.a 1.a", "", True, [0, 0, 0, 0]),
    ],
)
def test_a_layer_counts_as_written_only_once_all_its_caches_are(order, never, split, written):
    entered = [f"layers.{name}" for name in order.split()]
    caches = {*entered, *(f"layers.{name}" for name in never.split())}
    config = SimpleNamespace(parallel_config=SimpleNamespace(use_ubatching=split))
    plan = SimpleNamespace(kv_cache_tensors=[SimpleNamespace(layers=list(caches))])
    assert list(map(LayerProgress(config, plan, caches).enter, entered)) == written


@pytest.mark.parametrize(("free", "offered_after"), [(48, CHUNK), (47, 380)])
def test_a_window_is_offered_at_once_if_its_whole_prompt_fits(engine, free, offered_after):
    prefill, decode = engine(window=20, chunk=CHUNK), engine(window=20)
    ours = prefill.scheduler.connector._adapter
    free_the_pool = ours._blocks.pin([range(1, 100 - free)])
    first = prefill.early(prompt := random_prompt(380))
    prefill.until(lambda: ours.connector.leases)
    assert prefill.computed[first] == offered_after
    prefill.finish(first)
    free_the_pool()
    moved = finish(prefill, decode, second_leg(prefill, decode, prompt))
    assert moved["bytes"] == (379 + 19) * TOKEN_BYTES // 2


FAULTS = {
    "aborted": lambda prefill, name: prefill.abort(name),
    "preempted": lambda prefill, name: prefill.preempt(name),
}


@pytest.mark.parametrize("fault", ["aborted", "preempted"])
@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_a_prefill_that_loses_its_blocks_keeps_only_a_full_lease(engine, fault, chunks):
    prefill, decode = engine(chunk=CHUNK, blocks=20, tp=2), engine()
    first = prefill.early(PROMPT, max_tokens=5)
    prefill.until(lambda: prefill.computed[first] >= min(chunks * CHUNK, 120))
    ticket = prefill.router.ticket()
    FAULTS[fault](prefill, first)
    prefill.decode(random_prompt(120, 1))  # It overwrites what is not pinned.
    moved = finish(prefill, decode, decode.add(PROMPT, ticket_params(ticket)))
    assert moved["route"] == ("disaggregated" if chunks == 3 else "recomputed")
    assert counts(decode, "pull_failures") == ({} if chunks == 3 else {"lease_revoked": 1})
    prefill.router.abandon()


def test_a_prompt_is_not_finished_under_other_weights(engine):
    prefill, decode = engine(chunk=CHUNK), engine()
    first = prefill.early(PROMPT)
    prefill.step()
    second = second_leg(prefill, decode, PROMPT)
    prefill.update(1, "second")
    assert finish(prefill, decode, second)["route"] == "recomputed"
    assert "ticket" not in prefill.finish(first)


@pytest.mark.parametrize("chunk", [CHUNK, 200])
def test_a_forward_pass_that_fails_publishes_nothing(engine, gqa, chunk):
    with Engine(gqa, chunk=chunk) as prefill:
        decode = engine()
        prefill.early(PROMPT)
        failing = mock.patch.object(prefill, "_forward", side_effect=MemoryError)
        with failing, pytest.raises(MemoryError):
            prefill.step()
        second = second_leg(prefill, decode, PROMPT)
        with mock.patch.object(prefill, "_forward"):  # As a rank in its own process goes on.
            assert finish(prefill, decode, second)["route"] == "recomputed"


@pytest.mark.parametrize("drafts", [False, True])
def test_a_step_is_published_after_the_forward_pass_unless_a_drafter_has_yet_to_write(gqa, drafts):
    with mock.patch.object(identity, "_drafter", return_value=drafts and ("eagle", False)):
        prefill = Engine(gqa)
    with prefill, mock.patch.object(Offer, "advance") as advance:
        prefill.early(PROMPT)
        connector = prefill.ranks[0].connector
        connector.bind_connector_metadata(prefill.scheduler.schedule().kv_connector_metadata)
        connector.finish_forward()
        assert advance.called != drafts
        connector.wait_for_save()
        advance.assert_called_once_with(120)


@pytest.mark.parametrize(("pp", "rests"), [(1, False), (2, True)])
def test_a_core_that_waits_for_a_pull_does_not_sleep_as_well(engine, pp, rests):
    """vLLM sleeps after a step that says that it executed nothing."""
    prefill, decode = engine(chunk=CHUNK), engine(pp=pp)
    step = core.after_step(decode.scheduler.connector._adapter, lambda: ({}, False), decode.core)
    assert step == ({}, False)
    prefill.early(PROMPT)
    prefill.step()
    second = second_leg(prefill, decode, PROMPT)
    step = core.after_step(decode.scheduler.connector._adapter, lambda: ({}, False), decode.core)
    assert step == ({}, not rests)
    finish(prefill, decode, second)


def test_a_hit_that_lacks_the_first_block_of_its_last_window_is_not_offered(engine):
    decode = engine(window=33)
    decode.decode(PROMPT)
    with ExitStack() as stack:
        assert offered(stack, decode, PROMPT) is None


def test_small_pools_serve_many_requests_and_leak_nothing(engine):
    prefill, decode = engine(chunk=CHUNK, blocks=18), engine(blocks=14)
    lengths, names = random.Random(0).choices(range(20, 120), k=30), []
    for seed, length in enumerate(lengths):
        prefill.early(random_prompt(length, seed))

    def route():
        prefill.step()
        while not prefill.router.offers.empty():
            offer = prefill.router.offers.get()
            names.append(decode.add(offer.tokens, ticket_params(prefill.router.ticket_of(offer))))
        return len(decode.replies) == len(lengths)

    wait_until(lambda: decode.step() or route(), 120)
    pulled = sorted(decode.replies[name]["kv_transfer"]["tokens"] + 1 for name in names)
    assert pulled == sorted(lengths)


@pytest.mark.parametrize("case", ["plain", "window", "adapter"])
def test_a_next_turn_pulls_the_prompt_and_the_answer_that_decode_holds(engine, tmp_path, case):
    """vLLM keeps a window's blocks only where a prompt ended."""
    window, held = (40, 112) if case == "window" else (None, 144)
    prefill = engine(role="kv_producer", window=window)
    decode = engine(role="kv_consumer", window=window, tp=2)
    fields = {"cache_salt": "a"} | (adapter(tmp_path, b"1", 1) if case == "adapter" else {})
    decode.decode(PROMPT, max_tokens=30, **fields)
    turn = PROMPT + [7] * 30 + random_prompt(50)
    named = Prompt(turn, salt="a", adapter="sql" * (case == "adapter"))
    with ExitStack() as stack:
        first = prefill.early(turn, offered(stack, decode, named), **fields)
        assert finish(decode, prefill, first)["tokens"] == held
    assert prefill.computed[first] == len(turn) - held
    second = second_leg(prefill, decode, turn, **fields)
    assert finish(prefill, decode, second)["tokens"] == len(turn) - held - 1
