"""Both legs at once on real servers behind our router, with prefill held at a gate.

Every answer is compared with transformers'. The last test kills the shared prefill.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from tests.checkpoints import random_prompt, reference_tokens
from tests.router.requests import begin, read
from tests.vllm import gated
from tests.vllm.instances import Instance, routing, started, tokens_of
from tests.vllm.models import write_llama
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
BLOCKS, LENGTH = 17, 300
PLACES = {"before the first chunk": "before 0", "between chunks": "before 128"}
EVERY_PLACE = PLACES | {"after the last": f"after {LENGTH}"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Each pool holds three such prompts, and prefill computes 128 tokens in a step."""
    folder = tmp_path_factory.mktemp("legs")
    model, gate = write_llama(folder / "model"), folder / "gate"
    options = "--dtype", "float32", "--block-size", 64, "--num-gpu-blocks-override", BLOCKS
    held = {"env": {"GATE": str(gate)}, "connector": gated.CONNECTOR}
    prefill = Instance(model, "kv_producer", *options, "--max-num-batched-tokens", 128, **held)
    decode = Instance(model, "kv_consumer", *options)
    with started(prefill, decode), routing(model, prefill, decode) as router:
        yield SimpleNamespace(prefill=prefill, decode=decode, router=router, gate=gate, model=model)


@pytest.fixture(autouse=True)
def nothing_is_left(fleet):
    """This gives up before any lease would expire."""
    yield
    for instance in (fleet.prefill, fleet.decode):
        if instance.process.returncode is None:
            instance.wait_idle()


def moved(fleet, prompt, reply):
    """Its route and how many tokens were pulled, once the answer has proved right."""
    assert tokens_of(reply) == reference_tokens(fleet.model, prompt, 12)
    return reply["kv_transfer"]["route"], reply["kv_transfer"]["tokens"]


@contextmanager
def begin_held(fleet, place, prompt, **fields):
    """Gives a request that holds blocks on both sides, and the function that opens the gate."""
    with ExitStack() as gate:
        reached = gate.enter_context(gated.closed(fleet.gate, EVERY_PLACE[place]))
        with begin(fleet.router, prompt=prompt, **GREEDY | fields) as pending:
            reached()
            wait_until(lambda: fleet.decode.metric("kv_cache_usage_perc"))
            yield pending, gate.close


def test_decode_answers_while_prefill_has_yet_to_compute_the_last_token(fleet):
    prompt = random_prompt(257)
    with gated.closed(fleet.gate, "before 256") as reached:
        reply = fleet.router.complete(prompt, **GREEDY)
        reached()
    assert moved(fleet, prompt, reply) == ("disaggregated", 256)


@pytest.mark.parametrize("place", PLACES)
def test_decode_holds_its_blocks_and_serves_others_while_prefill_computes(fleet, place):
    prompt = random_prompt(LENGTH, place)
    with begin_held(fleet, place, prompt) as (pending, go_on):
        assert moved(fleet, [1, 2], fleet.router.complete([1, 2], **GREEDY)) == ("local", 0)
        go_on()
        assert moved(fleet, prompt, read(pending)) == ("disaggregated", LENGTH - 1)


@pytest.mark.parametrize("place", EVERY_PLACE)
def test_a_client_that_leaves_frees_both_sides(fleet, place):
    with begin_held(fleet, place, random_prompt(LENGTH, f"left {place}"), max_tokens=700) as held:
        held[0].close()
        fleet.decode.wait_idle()


@pytest.mark.parametrize("place", EVERY_PLACE)
def test_a_request_that_decode_refuses_frees_prefill(fleet, place):
    body = {"prompt": random_prompt(LENGTH, f"refused {place}"), "max_tokens": 5000}
    with gated.closed(fleet.gate, EVERY_PLACE[place]) as reached, ExitStack() as stack:
        with fleet.decode.frozen():
            pending = stack.enter_context(begin(fleet.router, **body))
            reached()
        refusal = pending.getresponse()
        assert (refusal.status, b"ticket" in refusal.read()) == (400, False)


@pytest.mark.parametrize("place", PLACES)
def test_a_prefill_that_freezes_costs_a_wait_and_no_token(fleet, place):
    prompt = random_prompt(LENGTH, f"frozen {place}")
    with begin_held(fleet, place, prompt) as (pending, _), fleet.prefill.frozen():
        assert moved(fleet, prompt, read(pending)) == ("recomputed", 0)
    wait_until(lambda: fleet.router.states() == ["ready", "ready"], 60)


def test_small_pools_serve_many_requests(fleet):
    prompts = [random_prompt(150 + 9 * seed, "many") for seed in range(24)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(lambda each: fleet.router.complete(each, **GREEDY), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert moved(fleet, prompt, reply) == ("disaggregated", len(prompt) - 1)


def test_a_next_turn_is_not_computed_again(fleet):
    first = random_prompt(LENGTH, "turn")
    answer = tokens_of(fleet.router.complete(first, **GREEDY | {"max_tokens": 160}))
    turn, pulled = first + answer + random_prompt(100), "kvtransfer_pull_tokens_total"
    before = fleet.prefill.metric(pulled)
    reply = fleet.router.complete(turn, **GREEDY)
    assert moved(fleet, turn, reply) == ("disaggregated", 559 - 448)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 448
    wait_until(lambda: fleet.prefill.metric(pulled) == before + 448 - 256)


def test_a_prompt_of_text_is_answered_as_decode_alone_would(fleet):
    body = {"prompt": json.dumps(random_prompt(40, "text")), "logprobs": 1} | GREEDY
    ours = fleet.router.complete(**body)
    alone = fleet.decode.complete(**body, cache_salt="alone")
    assert ours["kv_transfer"]["tokens"] == alone["usage"]["prompt_tokens"] - 1
    for key in ("text", "token_ids", "prompt_token_ids"):
        assert ours["choices"][0][key] == alone["choices"][0][key]


def test_a_prefill_that_is_killed_between_chunks_costs_no_token(fleet):
    prompt = random_prompt(LENGTH, "killed")
    with begin_held(fleet, "between chunks", prompt) as (pending, _):
        fleet.prefill.kill()
        assert moved(fleet, prompt, read(pending)) == ("recomputed", 0)
