import hashlib

import pytest

from kvtransfer.keys import Prompt, block_keys, root_key
from kvtransfer_services.engine.scheduler import BlockPool
from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import PATIENCE, Gate, collect, eventually, generate, greedy

ROOT = root_key(
    "llama/abc@main", "bfloat16", Prompt([], salt="salt", adapter="adapter", media=["image"])
)


def test_keys_are_the_same_in_every_process_and_release():
    spelled = b'["llama/abc@main", "bfloat16", "salt", "adapter", ["image"]]'
    assert hashlib.sha256(spelled).digest() == ROOT
    first, second = block_keys(ROOT, [1, 2, 3, 4, 5], 2)
    assert first == hashlib.sha256(ROOT + b"\1\0\0\0\2\0\0\0").digest()
    assert second.hex() == "c7cd67f6526e9d1bdbf9b038b2d03e403e955c9405d1938058a12f23b808d661"
    assert block_keys(first, [3, 4], 2) == [second]


def test_keys_differ_by_all_that_kv_depends_on():
    prompts = [Prompt([]), Prompt([], salt="x"), Prompt([], adapter="x"), Prompt([], media=["x"])]
    roots = [root_key("model@1", "float32", prompt) for prompt in prompts]
    roots += [
        root_key("model@2", "float32", prompts[0]),
        root_key("model@1", "float16", prompts[0]),
    ]
    chains = [block_keys(root, [start, 7], 1) for root in roots for start in (0, 1)]
    assert len({last for _, last in chains}) == 12


def fill(pool, keys):
    table = []
    assert pool.extend(table, len(keys), shared=pool.lookup(keys))
    for key, block in zip(keys, table, strict=True):
        pool.publish(key, block)
    return table


def test_eviction_takes_empty_blocks_and_then_the_ends_of_the_least_recently_used():
    pool, a, b = BlockPool(5, 1), [b"a1", b"a2"], [b"b1", b"b2"]
    for keys in (a, b, a):
        pool.release(fill(pool, keys))
    table, left = [], []
    for tokens in range(1, 6):
        assert pool.extend(table, tokens)
        left.append((len(pool.lookup(a)), len(pool.lookup(b))))
    assert left == [(2, 2), (2, 1), (2, 0), (1, 0), (0, 0)]


def test_a_shared_block_is_in_use_until_its_last_user_leaves():
    pool = BlockPool(3, 1)
    first, second = fill(pool, [b"a", b"b"]), fill(pool, [b"a", b"c"])
    assert (first[0], pool.in_use) == (second[0], 3)
    pool.release(first)
    assert pool.in_use == 2
    assert not pool.extend([], 3, shared=pool.lookup([b"a", b"b"]))
    assert len(pool.lookup([b"a", b"b"])) == 2


@pytest.mark.parametrize(("salt", "computed"), [("", 41 - 32), ("another", 41)])
def test_a_next_turn_reuses_what_was_generated_under_the_same_salt(salt, computed, llama, start):
    engine, prompt = start(llama), random_prompt(20)
    [answer] = generate(engine, [prompt], greedy(20))
    turn = [*prompt, *answer, 7]
    assert generate(engine, [Prompt(turn, salt=salt)], greedy(5)) == [
        reference_tokens(llama, turn, 5)
    ]
    assert engine.prompt_tokens_computed == 20 + computed


def test_requests_that_share_a_prefix_fit_together_where_they_would_not_apart(llama, start):
    engine, prefix = start(llama, num_blocks=12), random_prompt(96)
    generate(engine, [prefix], greedy(1))
    step, widths = engine.runner.step, []
    engine.runner.step = lambda spans: widths.append(len(spans)) or step(spans)
    gate = Gate(engine.scheduler, "admit")
    prompts = [[*prefix, token] for token in range(3)]
    jobs = [engine.submit(prompt, greedy(8)) for prompt in prompts]
    gate.open()
    assert [collect(job)[0] for job in jobs] == [reference_tokens(llama, p, 8) for p in prompts]
    assert (max(widths), engine.prompt_tokens_computed) == (3, 96 + 3)


def test_a_hold_keeps_a_cached_prefix_and_computes_nothing(llama, start):
    engine, prompt = start(llama, num_blocks=5, max_num_seqs=1), random_prompt(20)
    [answer] = generate(engine, [prompt], greedy(20))
    seated = engine.submit([1], greedy(1), paused=True)
    turn = [*prompt, *answer, *random_prompt(100)]
    job, missed = engine.hold(turn), engine.hold(Prompt(turn, salt="another"))
    held, nothing = job.wait(PATIENCE), missed.wait(PATIENCE)
    assert (len(held.blocks), held.cached, nothing.blocks, nothing.cached) == (2, 32, (), 0)
    seated.close()
    before = engine.cache.view(0, "k")[list(held.blocks)]
    generate(engine, [random_prompt(40, seed) for seed in range(3)], greedy(2))
    assert engine.cache.view(0, "k")[list(held.blocks)].equal(before)
    assert (engine.prompt_tokens_computed, engine.pool.in_use) == (20 + 3 * 40, 2)
    job.close()
    eventually(lambda: engine.pool.in_use == 0)
