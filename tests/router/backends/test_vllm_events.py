import threading
from types import SimpleNamespace

import pytest

from kvtransfer.integrations.vllm.events import EventTap, EventThread, EventTranslator
from kvtransfer.keys import Prompt, block_keys, root_key
from kvtransfer.layout import KVLayout
from tests.router.vllm_events import AllBlocksCleared, BlockRemoved, BlockStored, Pool
from tests.waiting import wait_until

TOKENS = list(range(100, 164))


class Cache(set):
    def __init__(self, model):
        self.layout = KVLayout.from_model(model, block_size=16)
        info = SimpleNamespace(layout=self.layout, block_size=16, blocks_total=8)
        self._translator = EventTranslator(
            info, lambda k, new: (self.add if new else self.remove)(k)
        )

    def after(self, *events):
        self._translator.translate(events)
        return set(self)

    def keys(self, tokens, **context):
        root = root_key(self.layout.model, self.layout.planes[0].dtype, Prompt((), **context))
        return set(block_keys(root, tokens, 16))


@pytest.fixture
def cache(model):
    return Cache(model)


def test_blocks_get_the_keys_that_a_router_derives_from_the_prompt(cache):
    first, rest = BlockStored([1], None, TOKENS[:16]), BlockStored([2, 3, 4], 1, TOKENS[16:])
    assert cache.after(first, rest) == cache.keys(TOKENS)
    assert cache.after(BlockRemoved([4, 3, 99])) == cache.keys(TOKENS[:32])
    assert cache.after(AllBlocksCleared()) == set()


def test_a_block_that_spans_ranks_has_several_keys(cache):
    assert cache.after(BlockStored([1, 2], None, TOKENS, 32)) == cache.keys(TOKENS)
    assert cache.after(BlockRemoved([2])) == cache.keys(TOKENS[:32])


@pytest.mark.parametrize("group", [0, 1])
def test_a_key_stays_until_its_last_copy_has_gone(cache, group):
    copies = [BlockStored([1], None, TOKENS[:16], group_idx=each) for each in (0, group)]
    assert cache.after(*copies, BlockRemoved([1], group)) == cache.keys(TOKENS[:16])
    assert cache.after(BlockRemoved([1])) == set()


def test_the_salt_and_the_adapter_are_in_the_keys_and_an_image_ends_them(cache):
    extras = [("sql", "pepper"), ("sql",), ("sql", ("image", 0)), ("sql",)]
    stored = BlockStored([1, 2, 3, 4], None, TOKENS, lora_name="sql", extra_keys=extras)
    expected = cache.keys(TOKENS[:32], salt="pepper", adapter="sql")
    assert cache.after(stored, BlockStored([5], 4, TOKENS[:16])) == expected


def test_blocks_whose_tokens_are_unclear_are_left_out(cache):
    windowed, partial = BlockStored([3, 4], None, TOKENS), BlockStored([9], None, TOKENS[:8], 8)
    assert cache.after(windowed, partial) == set()


def test_blocks_that_are_never_removed_do_not_pile_up(cache):
    assert len(cache.after(*(BlockStored([n], None, [n] * 16) for n in range(100)))) == 32


def test_events_are_translated_in_order_off_the_callers_thread_and_past_a_bad_one(caplog):
    seen = []

    def translate(events):
        seen.append((1 / events[0], threading.current_thread().name))

    thread = EventThread(SimpleNamespace(translate=translate))
    for batch in ([1], [], [0], [2]):
        thread.put(batch)
    thread.close()
    wait_until(lambda: len(seen) == 2)
    assert seen == [(1, "kvtransfer-events"), (0.5, "kvtransfer-events")]
    assert "could not read vLLM's cache events" in caplog.text


def test_the_tap_sees_each_event_once_and_leaves_it_to_vllm():
    tap = EventTap(pool := Pool())
    for batch in (["a", "b"], [], ["c"]):
        pool.kv_event_queue += batch
        assert tap.take() == []
        assert pool.take_events() == tap.take() == batch
