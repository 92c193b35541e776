"""A router in front of real workers in this process, whose counters show who computed what."""

from contextlib import closing

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import Gate
from tests.router.requests import begin, read
from tests.waiting import wait_until
from tests.worker.cluster import Node

B = 16


@pytest.fixture
def fleet(stage, llama):
    def fleet(prefill, decode, **settings):
        """Each of the first two lists its workers' own settings."""
        nodes = {
            role: [
                stage.enter_context(closing(Node(role, model=llama, **{"num_blocks": 64} | own)))
                for own in workers
            ]
            for role, workers in (("prefill", prefill), ("decode", decode))
        }
        listed = {role: [node.worker.address for node in nodes[role]] for role in nodes}
        router = stage.router(model=llama, **listed, **settings)
        stage.callback(router.wait_until_idle)
        return router, nodes

    return fleet


@pytest.fixture
def ask(llama):
    def ask(router, prompt, count=4):
        """Returns the tokens, which are transformers', the route and the cached tokens."""
        answer = router.complete(prompt, max_tokens=count, ignore_eos=True)
        tokens = answer["choices"][0]["token_ids"]
        assert tokens == reference_tokens(llama, prompt, count)
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return tokens, answer["kv_transfer"]["route"], cached

    return ask


def counters(router, role, name):
    return [worker[name] for worker in router.workers(role)]


def test_each_prefix_returns_to_its_workers_even_through_a_new_router(fleet, ask, stage, llama):
    router, nodes = fleet([{}, {"block_size": 8}], [{}, {"block_size": 32}])
    documents = [random_prompt(10 * B, seed) for seed in range(2)]
    assert [ask(router, [*each, 0])[2] for each in documents] == [0, 0]
    listed = {role: [node.worker.address for node in nodes[role]] for role in nodes}
    for asking in (router, stage.router(model=llama, **listed)):
        for question, at in enumerate([1, 1, 0, 1, 0, 0], 1):
            assert ask(asking, [*documents[at], question])[1:] == ("disaggregated", 10 * B)
    assert counters(router, "prefill", "requests_total") == [7, 7]
    # Decode needs no KV of a last token, so it may release prefill before that computes one.
    for computed in counters(router, "prefill", "prompt_tokens_computed"):
        assert 10 * B + 1 <= computed <= 10 * B + 7
    assert counters(router, "prefill", "tokens_pulled") == [0, 0]
    assert counters(router, "decode", "tokens_pulled") == [10 * B] * 2


def test_short_and_cached_prompts_are_prefilled_on_decode(fleet, ask):
    router, _ = fleet([{}], [{}, {}], min_remote_tokens=2 * B)
    long = random_prompt(6 * B + 3)
    assert ask(router, random_prompt(2 * B - 1))[1:] == ("local", 0)
    assert ask(router, long)[1:] == ("disaggregated", 0)
    assert ask(router, long + random_prompt(B))[1:] == ("local", 6 * B)
    assert counters(router, "prefill", "requests_total") == [1]


@pytest.mark.parametrize("transport", ["local", "zmq"])
def test_on_the_next_turn_prefill_fetches_what_decode_generated(fleet, ask, transport):
    router, _ = fleet([{"transport": transport, "block_size": 8}], [{}, {}], min_remote_tokens=B)
    first = random_prompt(2 * B)
    answer, *_ = ask(router, first, 5 * B + 1)
    second = first + answer + random_prompt(3 * B)
    assert ask(router, second)[1:] == ("disaggregated", 7 * B)
    assert counters(router, "prefill", "tokens_pulled") == [5 * B]
    wait_until(
        lambda: counters(router, "prefill", "prompt_tokens_computed") == [len(second) - 5 * B]
    )
    assert sorted(counters(router, "decode", "tokens_pulled")) == [0, (2 * B - 1) + 3 * B]


def test_kv_of_another_dtype_is_not_fetched(fleet):
    router, _ = fleet([{}], [{"dtype": "bfloat16", "allow_lossy": True}])
    first = random_prompt(B)
    answer = router.complete(first, max_tokens=3 * B, ignore_eos=True)["choices"][0]["token_ids"]
    assert router.complete(first + answer)["kv_transfer"]["route"] == "disaggregated"
    assert counters(router, "prefill", "tokens_pulled") == [0]


def test_evictions_reach_the_index(fleet, ask):
    router, _ = fleet([], [{"num_blocks": 8}])
    for seed in range(4):
        ask(router, random_prompt(7 * B + 1, seed))
    wait_until(lambda: counters(router, "decode", "indexed_blocks") == [7])


def test_samples_share_one_prefill_and_one_transfer(fleet):
    router, _ = fleet([{}], [{}, {}])
    prompt, fields = random_prompt(3 * B + 5), {"temperature": 1, "seed": 3, "ignore_eos": True}
    answer = router.complete(prompt, n=5, **fields)
    assert len({tuple(choice["token_ids"]) for choice in answer["choices"]}) == 5
    assert answer["kv_transfer"]["tokens"] == len(prompt) - 1
    wait_until(lambda: counters(router, "prefill", "prompt_tokens_computed") == [len(prompt)])
    assert sorted(counters(router, "decode", "tokens_pulled")) == [0, len(prompt) - 1]
    assert sorted(counters(router, "decode", "prompt_tokens_computed")) == [0, 1]
    assert router.complete(prompt, **fields)["choices"] == answer["choices"][:1]


def test_a_disconnect_during_prefill_frees_both_workers(fleet):
    router, nodes = fleet([{"max_num_batched_tokens": B}], [{}])
    gate = Gate(nodes["prefill"][0].engine.runner, "step")
    with begin(router, prompt=random_prompt(20 * B)):
        wait_until(lambda: all(worker["blocks_in_use"] for worker in router.workers()))
    wait_until(lambda: router.total("prefill", "leases") == 0)
    wait_until(lambda: router.total("decode", "blocks_in_use") == 0)
    gate.open()
    router.wait_until_idle()
    assert router.total("prefill", "prompt_tokens_computed") < 20 * B


def test_seeded_samples_with_penalties_survive_a_drain_unchanged(fleet):
    router, nodes = fleet([{}], [{}, {}])
    fields = {"prompt": random_prompt(40), "n": 2, "seed": 5, "temperature": 1, "max_tokens": 30}
    fields |= {"ignore_eos": True, "frequency_penalty": 1, "echo": True, "logprobs": 1}
    leaving = nodes["decode"][0]
    gate = Gate(leaving.engine.runner, "step")
    gate.let_pass(10)
    with begin(router, **fields) as pending:
        gate.await_arrival(11)
        assert leaving.worker.drain(0.3) == 1
        leaving.connector.close()
        moved = read(pending)
    gate.open()
    assert moved["kv_transfer"]["route"] == "recomputed"
    for ours, unmoved in zip(moved["choices"], router.complete(**fields)["choices"], strict=True):
        assert (ours["token_ids"], ours["text"]) == (unmoved["token_ids"], unmoved["text"])
        scores = [each["logprobs"]["token_logprobs"][1:] for each in (ours, unmoved)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
