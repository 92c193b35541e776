"""Windows, states and compressed pages through the store, on vLLM's real scheduler and allocator.

Every step compares all that it attends to, and the state that it goes on from, with the truth.
"""

import pytest

from kvtransfer.errors import ConfigError
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings
from tests.checkpoints import random_prompt
from tests.vllm import recurrent
from tests.vllm.engines import Engine, counts
from tests.vllm.legs import finish, second_leg
from tests.vllm.recurrent import hybrid
from tests.vllm.releases import NEW
from tests.vllm.test_compressed import V4, V41, dflash, llama4
from tests.vllm.test_state import DELTA, DRAFTS

pytestmark = pytest.mark.vllm

LONG = {"longest": 1000, "blocks": 700}
PROMPT = random_prompt(600)
RING_TP = {"tp": 2} if NEW else {}
PAIRS = {
    "window": ({"window": 100, "tp": 2}, {"window": 100, "block": 32, "tp": 4}),
    "long window": ({"window": 300, "chunk": 1000}, {"window": 300, "pp": 2}),
    "chunk": ({"layers": llama4}, {"layers": llama4, "tp": 2, "block": 32}),
    "drafter's window": ({"layers": dflash}, {"layers": dflash, "tp": 2}),
    "delta net": (DELTA | {"tp": 4, "conv": "DS"}, DELTA | {"tp": 2, "block": 32}),
    "blocks that end off the boundary": (DELTA | {"block": 48}, DELTA | {"block": 80, "pp": 2}),
    "no prefix cache": (DELTA | {"caching": False}, DELTA | {"caching": False, "tp": 2}),
    "drafts": (DELTA | DRAFTS, DELTA | DRAFTS | {"tp": 2}),
    "no attention": ({"layers": hybrid(recurrent.Mamba2, every=5), "tp": tp} for tp in (2, 1)),
    "V4": (V4 | {"tp": 2}, V4 | {"order": "BLNHC"}),
    "V4.1": (V41 | RING_TP, V41),
}
PAIRS = {name: tuple(pair) for name, pair in PAIRS.items()}


def resumed(engine, prompt):
    """Returns the tokens that came from the store, once the engine has written all that it will."""
    name = engine.add(prompt, max_tokens=1)
    moved = engine.finish(name)["kv_transfer"]
    engine.drain()
    assert moved["transport"] == ("store" if moved["tokens"] else None)
    assert not counts(engine, "store_events").keys() - {"miss"}
    return moved["tokens"], engine.computed[name]


@pytest.mark.parametrize("name", PAIRS)
def test_an_unlike_engine_resumes_from_the_last_boundary_of_the_turn_before(engine, store, name):
    first, second = (engine(store=store, **LONG | each) for each in PAIRS[name])
    assert resumed(first, PROMPT) == (0, 600)
    turn = PROMPT + random_prompt(230, "turn")
    assert resumed(second, turn) == (512, 318)
    assert resumed(first, [*turn, 5])[1] <= 831 - 768
    for each in (first, second):  # What the load and the stops left in the prefix cache is right.
        for length in (500, 520, 580, 790):
            each.decode([*turn[:length], 9, 9], max_tokens=1)


@pytest.mark.parametrize("name", ["window", "delta net"])
def test_the_third_prompt_resumes_where_the_first_two_parted(engine, store, name):
    system, options = PROMPT[:300], LONG | PAIRS[name][0]
    found = [
        resumed(engine(store=store, **options), system + random_prompt(300, n)) for n in range(3)
    ]
    assert found == [(0, 600), (0, 600), (256, 344)]


@pytest.mark.parametrize("length", [512, 513, 514])
@pytest.mark.parametrize("name", ["window", "delta net"])
def test_a_repeated_prompt_resumes_before_its_last_token(engine, store, name, length):
    first, second = (engine(store=store, **LONG | each) for each in PAIRS[name])
    resumed(first, PROMPT[:length])
    assert resumed(second, PROMPT[:length])[0] == (512 if length > 512 else 256)


@pytest.mark.parametrize("name", ["window", "delta net"])
def test_prefill_stores_and_resumes_while_decode_follows_it(engine, store, name):
    decode = engine(**LONG | PAIRS[name][1])
    for loaded in (0, 512):
        prefill = engine(role="kv_producer", store=store, **LONG | PAIRS[name][0])
        first = prefill.early(prompt := PROMPT + [7 + bool(loaded)] * 9)
        prefill.until(lambda prefill=prefill, first=first: prefill.computed[first])
        moved = finish(prefill, decode, second_leg(prefill, decode, prompt))
        prefill.drain()
        assert moved["route"] == "disaggregated"
        assert counts(prefill, "store_tokens").get("loaded", 0) == loaded


def test_a_state_that_was_taken_outlasts_its_requests_preemption_and_abort(engine, store):
    first, second = (engine(store=store, **LONG | DELTA) for _ in range(2))
    name = first.add(PROMPT)
    first.until(lambda: first.computed[name] == 512)
    first.preempt(name)
    first.step()
    first.abort(name)
    first.drain()
    assert resumed(second, PROMPT) == (512, 88)


def test_a_checkpoint_streams_through_a_small_store(engine, opened, tmp_path):
    settings = StoreSettings(port=0, memory=400_000, disk=str(tmp_path))
    small = opened(StoreDaemon(settings)).address
    first, second = (engine(store=small, **LONG | each) for each in PAIRS["delta net"])
    resumed(first, prompt := random_prompt(900))
    assert resumed(second, prompt) == (768, 132)


def test_a_windowed_engine_still_reads_the_entries_of_one_that_keeps_every_token(engine, store):
    resumed(engine(store=store, **LONG), PROMPT)
    assert resumed(engine(store=store, window=100, **LONG), PROMPT[:400]) == (256, 144)


def test_a_state_whose_sharding_is_not_declared_is_refused_at_tp_2(gqa):
    with pytest.raises(ConfigError, match=r"store cannot keep .* TP divides it; drop"):
        Engine(gqa, store="127.0.0.1:1", layers=hybrid(recurrent.ScaledMamba2), tp=2)
