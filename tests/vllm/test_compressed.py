"""Caches that keep less than a row for each token, on vLLM's real scheduler and allocator."""

import pytest

from tests.checkpoints import random_prompt
from tests.vllm import compressed
from tests.vllm.backends import Chunked, Drafter
from tests.vllm.engines import counts
from tests.vllm.legs import counting, finish, hand_over, second_leg
from tests.vllm.releases import NEW

pytestmark = pytest.mark.vllm

PAGES = {"dtype": "fp8_ds_mla", "block": 256, "order": "BLHNC", "blocks": 700, "longest": 1000}
V4, V41 = (PAGES | {"layers": each} for each in (compressed.v4, compressed.v41))
TOKEN_BYTES = 2 * 4 * 32 * 2


def llama4(config, layer, rank, attention):
    return {name: Chunked(it, 96) if layer < 3 else it for name, it in attention.items()}


def dflash(config, layer, rank, attention):
    [(name, it)] = attention.items()
    return {name: Drafter(it.backend, layer, it.heads, "auto", 33) if layer == 3 else it}


@pytest.mark.parametrize("model", [V4, V41], ids=["V4", "V4.1"])
@pytest.mark.parametrize(
    ("source", "target"),
    [({"tp": 2}, {"transport": "zmq"}), ({}, {"tp": 4, "order": "BLNHC"})],
    ids=str,
)
def test_deepseek_v4s_pages(gqa, model, source, target):
    if model is V41 and not NEW:  # It does not say yet that every rank has the whole ring.
        source, target = source | {"tp": 2}, target | {"tp": 2}
    hand_over(gqa, model | source, model | target, [3, 4, 5, 128, 129, 257, 258, 703])


def test_only_the_pages_that_v4_needs_move(gqa):
    [moved] = hand_over(gqa, V4, V4, [513])
    compressed_rows = 2 * 128 * (584 + 132) + 4 * 584
    recent, open_rows = 4 * 128 * 584, 2 * 8 * (2048 + 512) * 4 + 128 * 1024 * 4
    assert moved["bytes"] == compressed_rows + recent + open_rows


@pytest.mark.parametrize("model", [V4, V41], ids=["V4", "V4.1"])
def test_compressed_rows_land_while_prefill_computes(engine, model):
    prefill, decode, prompt = engine(chunk=256, **model), engine(**model), random_prompt(700)
    with counting() as landed:
        first = prefill.early(prompt)
        prefill.step()
        second = second_leg(prefill, decode, prompt)
        decode.until(lambda: landed() >= 2 * 64 * 584)
        assert prefill.computed[first] == 256
        assert finish(prefill, decode, second)["tokens"] == 699


@pytest.mark.parametrize("model", [V4, V41], ids=["V4", "V4.1"])
@pytest.mark.parametrize("length", [520, 639, 640, 700])
def test_v4_is_right_after_a_cache_hit_on_both_sides(engine, model, length):
    """A hit has no replayed window. So one that begins there is replayed, and nothing is pulled."""
    prefill, decode, prompt = engine(**model), engine(**model), random_prompt(length)
    for each in (prefill, decode):
        each.decode(prompt[:513], max_tokens=1)
    name = decode.add(prompt, prefill.prefill(prompt), max_tokens=1)
    pulled, replays = decode.finish(name)["kv_transfer"]["tokens"], model is V41 and length < 640
    expected = (0, length - 512 + compressed.WINDOW) if replays else (length - 513, 1)
    assert (pulled, decode.computed[name]) == expected
    decode.decode([*prompt, 7, 8])


def test_a_replayed_window_is_not_pulled_in_part(engine):
    small, prompt = V41 | {"block": 64}, random_prompt(620)
    prefill, decode = engine(**small), engine(**small)
    decode.decode(prompt[:513], max_tokens=1)
    assert decode.decode(prompt, prefill.prefill(prompt))["route"] == "local"


@pytest.mark.skipif(not NEW, reason="it came after 0.32")
def test_a_later_stages_copy_of_a_cache_moves_like_the_original(gqa):
    def relayed(config, layer, rank, attention):
        caches = compressed.v41(config, layer, rank, attention)
        if layer == 2 and config.parallel_config.pipeline_parallel_size == 2:
            caches["model.layers.1.attn"] = compressed.Relayed(1)
        return caches

    for source, target in [(2, 1), (1, 2)]:
        hand_over(gqa, *(V41 | {"layers": relayed, "pp": pp} for pp in (source, target)), [300])


def test_compressed_pages_move_only_to_blocks_of_their_size(engine):
    prefill, decode, prompt = engine(**V41), engine(**V41 | {"block": 128}), random_prompt(300)
    assert decode.decode(prompt, prefill.prefill(prompt))["route"] == "recomputed"
    assert counts(decode, "pull_failures") == {"incompatible_layouts": 1}


def test_a_router_hears_of_whole_compressed_blocks(engine):
    assert engine(**V4).scheduler.connector._adapter.info().block_size == 256


@pytest.mark.parametrize(
    ("source", "target"),
    [({"tp": 2}, {"block": 32, "backend": "TRITON_ATTN"}), ({"chunk": 48}, {"tp": 4})],
    ids=str,
)
def test_only_the_last_chunk_of_local_attention_moves(gqa, source, target):
    lengths, layers = [2, 96, 97, 98, 330], {"layers": llama4}
    moved = hand_over(gqa, source | layers, target | layers, lengths)
    rows = [length - 1 + 3 * ((length - 1) % 96) for length in lengths]
    assert [each["bytes"] // TOKEN_BYTES for each in moved] == rows


def test_a_shorter_prompt_never_reads_before_the_chunk_that_was_pulled(engine):
    prefill, decode = (engine(layers=llama4, chunk=100) for _ in range(2))
    prompt = random_prompt(130)
    assert decode.decode(prompt, prefill.prefill(prompt))["route"] == "disaggregated"
    for length in (90, 97, 114, 130):
        decode.decode(prompt[:length])


@pytest.mark.skipif(not NEW, reason="before 0.36 it is a window like any other")
@pytest.mark.parametrize("length", [20, 111, 112, 113, 330])
def test_a_drafters_window(engine, length):
    """The second round begins with a cache hit at prefill, which has only the drafter's tail."""
    prefill, prompt = engine(layers=dflash, chunk=48), random_prompt(length)
    for decode in (engine(layers=dflash, tp=2), engine(layers=dflash, block=32)):
        prefill.early(prompt)
        prefill.step()
        moved = finish(prefill, decode, second_leg(prefill, decode, prompt))
        assert moved["bytes"] // TOKEN_BYTES == 3 * (length - 1) + min(length - 1, 31)
