"""Orders of events that real instances reach only by chance, on vLLM's real scheduler."""

import shutil
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import RequestStatus

from kvtransfer.connector.reader.task import PullTask
from kvtransfer.errors import PeerUnavailableError
from kvtransfer.rpc.trust import Address
from tests.checkpoints import random_prompt
from tests.vllm import releases
from tests.vllm.engines import Engine, adapter, counts, saved
from tests.vllm.instances import with_sources

pytestmark = pytest.mark.vllm

PROMPT = random_prompt(100)
LONG = random_prompt(300)


@contextmanager
def one_rank(rank, does):
    """That rank of decode does something in the middle of a write to its blocks."""
    reached, read = threading.Event(), PullTask._read

    async def interfere(self, *step):
        if self._spec.rank == rank:
            with self._state.writing():
                reached.set()
                await self._context.loop.offload(self._context.torch_thread, does)
        await read(self, *step)

    with mock.patch.object(PullTask, "_read", interfere):
        yield reached


def churn(engine):
    """Overwrite every block that can be had."""
    for seed in range(4):
        engine.decode(random_prompt(90, seed))


def test_four_ranks_one_of_them_slow_complete_once_after_the_last(engine):
    prefill, decode, go = engine(), engine(tp=4), threading.Event()
    with one_rank(2, go.wait) as reached:
        name = decode.add(PROMPT, prefill.prefill(PROMPT))
        load = decode.scheduler.connector._adapter.load_of(name)
        decode.until(lambda: reached.is_set() and len(load.pull.results) == 3)
        decode.decode([1, 2, 3])  # The engine goes on meanwhile.
        assert decode.computed[name] == 0
        go.set()
        assert decode.finish(name)["kv_transfer"]["route"] == "disaggregated"
    assert counts(decode, "pulls") == {"local": 1}


@pytest.mark.parametrize("window", [None, 40])
def test_one_rank_of_four_fails_and_nothing_that_it_left_is_cached(engine, window):
    prefill, decode = engine(window=window), engine(tp=2, pp=2, window=window)
    with one_rank(3, mock.Mock(side_effect=PeerUnavailableError("gone"))):
        name = decode.add(PROMPT, prefill.prefill(PROMPT), max_tokens=1)
        assert decode.finish(name)["kv_transfer"]["route"] == "recomputed"
    assert decode.computed[name] == len(PROMPT)
    assert counts(decode, "pull_failures") == {"peer_unavailable": 1}
    decode.decode(PROMPT)


def test_a_failed_pull_is_counted_where_vllm_was_told_to_fail_the_request(engine):
    prefill, decode = engine(), engine()
    decode.scheduler.recompute_kv_load_failures = False
    with one_rank(0, mock.Mock(side_effect=PeerUnavailableError("gone"))):
        decode.finish(name := decode.add(PROMPT, prefill.prefill(PROMPT)))
    assert decode.requests[name].status == RequestStatus.FINISHED_ERROR
    assert counts(decode, "pull_failures") == {"peer_unavailable": 1}


def test_a_cancelled_requests_blocks_go_to_no_other_until_its_bytes_have_landed(engine):
    prefill, decode, go = engine(), engine(tp=2), threading.Event()
    with one_rank(1, go.wait) as reached:
        name = decode.add(PROMPT, prefill.prefill(PROMPT))
        decode.until(reached.is_set)
        decode.abort(name)
        decode.decode([1, 2, 3])
        assert decode.blocks_in_use == 7
        go.set()


@pytest.mark.parametrize("steps", range(5))
def test_decode_is_aborted_at_every_stage(engine, steps):
    prefill, decode = engine(tp=2), engine(tp=2)
    name = decode.add(PROMPT, prefill.prefill(PROMPT), max_tokens=50)
    stages = [
        decode.step,
        lambda: decode.until(lambda: name in decode.scheduler.finished_recving_kv_req_ids),
        decode.step,
        decode.step,
    ]
    for stage in stages[:steps]:
        stage()
    decode.abort(name)
    decode.abort(name)
    decode.drain()
    prefill.drain()
    assert counts(prefill, "offers") == {"released": 1}


def test_prefill_is_aborted_after_it_offered(engine):
    prefill = engine(tp=2)
    name = prefill.add(PROMPT, {"do_remote_decode": True}, max_tokens=50)
    prefill.step()
    prefill.abort(name)
    prefill.drain()
    assert counts(prefill, "offers") == {"revoked": 1}


def test_leased_blocks_survive_preemption_and_every_other_use_of_the_pool(engine):
    prefill, decode = engine(blocks=22), engine()
    name = prefill.add(PROMPT, {"do_remote_decode": True})
    prefill.step()
    prefill.preempt(name)
    params = prefill.finish(name)
    churn(prefill)
    assert decode.decode(PROMPT, params)["route"] == "disaggregated"


def test_a_lease_keeps_the_block_that_a_window_leaves_as_the_request_ends(engine):
    prompt = random_prompt(64 + 40 - 1)
    prefill, decode = engine(window=40, blocks=44), engine(window=40)
    params = prefill.prefill(prompt)
    churn(prefill)
    assert decode.decode(prompt, params)["route"] == "disaggregated"


@pytest.mark.parametrize(("length", "retained"), [(103, 0), (104, 2)])
def test_blocks_before_a_pulled_window_are_not_cached(engine, length, retained):
    """Some drafters have vLLM retain tokens below every window."""
    prefill, decode = engine(window=40), engine(window=40)
    for manager in decode.scheduler.kv_cache_manager.coordinator.single_type_managers:
        manager.extra_retained_tokens = retained
    prompt = random_prompt(length)
    decode.decode(prompt, prefill.prefill(prompt))
    for shorter in range(90, 103):
        decode.decode(prompt[:shorter])


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_pull_starts_before_the_forward_pass_and_is_fenced_only_if_it_must_be(engine, zeroes):
    order = []
    zeroing = property(lambda _: zeroes, lambda *_: None)  # As where layers differ in precision.
    with mock.patch.object(KVCacheConfig, "needs_kv_cache_zeroing", zeroing):
        prefill, decode = engine(), engine(role="kv_consumer")
    params, connector = prefill.prefill(PROMPT), decode.ranks[0].connector._rank._connector
    decode.add([1, 2, 3], max_tokens=1)
    name, pull = decode.add(PROMPT, params), connector.pull
    with (
        mock.patch.object(
            connector._pull_manager._context.kernel, "fence", lambda: order.append("fence")
        ),
        mock.patch.object(connector, "pull", lambda *a, **k: order.append("pull") or pull(*a, **k)),
        mock.patch.object(decode, "_forward", wraps=decode._forward) as forward,
    ):
        forward.side_effect = lambda *_: order.append("forward") or mock.DEFAULT
        decode.step()
    assert order == ["pull", *["fence"] * (zeroes or not releases.NEW), *["forward"] * 4]
    assert decode.finish(name)["kv_transfer"]["route"] == "disaggregated"


@pytest.mark.skipif(not releases.NEW, reason="before, such an instance's pulls are fenced")
def test_vllm_holds_back_freed_blocks_for_a_producer_which_may_load_a_prefix(gqa):
    with Engine(gqa, role="kv_producer", overlapped=True) as producer:
        assert producer.scheduler.defer_block_free


def test_ucx_that_runs_on_tcp_is_counted_where_the_alert_looks(engine, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    prefill, decode = engine(transport="ucx"), engine(transport="ucx")
    assert decode.decode(PROMPT, prefill.prefill(PROMPT))["transport"] == "ucx"
    assert counts(decode, "fallbacks") == {"ucx": 1}


def test_a_ticket_is_renewed_while_decode_has_no_room(engine):
    prefill, decode = engine(lease_ttl=3), engine(blocks=12)
    hog = decode.add(PROMPT, {"do_remote_decode": True}, max_tokens=1, cache_salt="another")
    held, prompt = decode.finish(hog), random_prompt(100, 1)
    name, later = decode.add(prompt, prefill.prefill(prompt)), time.monotonic() + 5
    decode.until(lambda: time.monotonic() > later)
    assert decode.requests[name].status == RequestStatus.WAITING
    prefill.decode(PROMPT, held, cache_salt="another")
    assert decode.finish(name)["kv_transfer"]["route"] == "disaggregated"


def test_a_client_cannot_choose_which_address_decode_dials(engine, monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TOKEN", "the cluster's own")
    prefill, decode = engine(), engine()
    params = prefill.prefill(PROMPT)
    forged = with_sources(
        params, address=Address("127.0.0.1", decode.config.kv_transfer_config.kv_port)
    )
    with mock.patch("kvtransfer.connector.reader.connections.dial") as dial:
        assert decode.decode(PROMPT, forged)["route"] == "recomputed"
        decode.drain()
    assert not dial.called and counts(decode, "pull_failures") == {"invalid_ticket": 1}
    assert engine().decode(PROMPT, params)["route"] == "disaggregated"


def test_a_client_cannot_make_decode_offer_or_prefill_pull(engine):
    prefill, decode = engine(role="kv_producer"), engine(role="kv_consumer")
    assert "ticket" not in decode.prefill(PROMPT)
    params = prefill.prefill(LONG)
    assert engine(role="kv_producer").decode(LONG, params)["route"] == "local"
    assert decode.decode(LONG, params)["route"] == "disaggregated"


def test_prompts_of_embeddings_are_never_offered(engine):
    embeds = torch.zeros(len(PROMPT), 64)
    assert "ticket" not in engine().prefill(PROMPT, prompt_embeds=embeds)


def test_a_call_that_its_router_abandons_ends_its_offers_now_and_later(engine):
    prefill, decode, go = engine(tp=2), engine(), threading.Event()
    first_leg = {"do_remote_decode": True, "kvtransfer_call": prefill.router.new_call()}
    with one_rank(0, lambda: go.wait(60)) as reached:
        name = decode.add(PROMPT, prefill.finish(prefill.add(PROMPT, first_leg, max_tokens=1)))
        decode.until(reached.is_set)
        prefill.router.abandon()
        prefill.finish(prefill.add(LONG, first_leg, max_tokens=1))
        prefill.until(lambda: counts(prefill, "offers") == {"revoked": 2})
        go.set()
        assert decode.finish(name)["kv_transfer"]["route"] == "recomputed"


def image(identifier, offset=3):
    place = PlaceholderRange(offset, 4)
    return {"mm_features": [MultiModalFeatureSpec(None, "image", identifier, place)]}


def test_same_tokens_under_another_adapter_salt_or_image_miss_the_store(engine, store, tmp_path):
    writer, reader = (
        engine(store=store, store_timeout=60),
        engine(store=store, tp=2, store_timeout=60),
    )
    for each in (writer, reader):  # The stand-in model has no encoder to schedule.
        each.scheduler._try_schedule_encoder_inputs = mock.Mock(
            side_effect=lambda *a, **k: ([], a[2], a[3], [], [])
        )
    context = image("cat") | adapter(tmp_path / "a", b"first", 1) | {"cache_salt": "a"}
    saved(writer, LONG, **context)
    others = [
        {"cache_salt": "b"},
        {"lora_request": None},
        adapter(tmp_path / "b", b"again", 2),
        {"mm_features": None},
        image("dog"),
        image("cat", offset=5),
    ]
    assert [reader.decode(LONG, **context | other)["tokens"] for other in others] == [0] * 6
    elsewhere = adapter(tmp_path / "c", b"first", 3)
    assert reader.decode(LONG, **context | elsewhere)["tokens"] == 256


def test_an_adapter_that_is_reloaded_in_place_leaves_the_store_alone(engine, store, tmp_path):
    writer, reader = (engine(store=store, store_timeout=60) for _ in range(2))
    saved(writer, LONG, **(first := adapter(tmp_path, b"first", 1)))
    reader.decode([1, 2], **first)
    assert reader.decode(LONG, **adapter(tmp_path, b"retrained", 1))["tokens"] == 0
    assert not counts(reader, "offers") and reader.blocks_in_use == 0


def test_same_tokens_under_another_revision_or_dtype_miss_the_store(engine, store, gqa, tmp_path):
    saved(engine(store=store, store_timeout=60), LONG)
    retrained = shutil.copytree(gqa, tmp_path / "retrained")
    weights = retrained / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    readers = [{"model": str(retrained)}, {"dtype": "fp8"}, {"pp": 2, "tp": 8, "dcp": 2}]
    loaded = [
        engine(store=store, store_timeout=60, **each).decode(LONG)["tokens"] for each in readers
    ]
    assert loaded == [0, 0, 256]


def test_a_sharded_instance_writes_the_store(engine, store, latent):
    mla = {"model": latent, "backend": "TRITON_MLA", "store": store, "store_timeout": 60}
    saved(engine(tp=2, dcp=2, pp=2, **mla), LONG)
    assert engine(block=32, **mla).decode(LONG)["tokens"] == 256


def test_nothing_is_stored_of_an_aborted_load_a_converted_one_or_new_weights(engine, store):
    options = {"store": store, "store_timeout": 60}
    prefill, aborted, reset = engine(dtype="fp8"), engine(**options), engine(**options)
    converted = engine(**options)
    name = aborted.add(LONG, prefill.prefill(LONG))
    aborted.step()
    aborted.abort(name)
    converted.decode(LONG, prefill.prefill(LONG))
    assert reset.scheduler.reset_prefix_cache(reset_connector=True)
    reset.decode(LONG)
    for each in (aborted, converted, reset):
        each.drain()
        assert not counts(each, "offers")
