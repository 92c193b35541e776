"""More is asked of a worker than it has. Each pool here holds 320 tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtransfer import Prompt, Sampling
from kvtransfer.errors import InvalidRequestError, OverloadedError
from kvtransfer.rpc.status import typed_errors
from tests.checkpoints import random_prompt, reference_tokens
from tests.engine.driving import Gate, eventually
from tests.worker.cluster import read_answer

PROMPT = random_prompt(40)


@pytest.mark.parametrize("lengths", [(192, 192), (192, 5, 300, 17, 100, 64, 250, 33, 1, 150)])
def test_requests_that_fit_only_in_turn_all_get_their_kv(lengths, start, llama):
    prefill, decode = start("prefill", max_num_batched_tokens=64), start("decode", max_num_seqs=3)
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]

    def serve(prompt):
        events = prefill.start_prefill(prompt)
        return decode.decode(prompt, next(events).ticket)

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(serve, prompts))
    assert [a.tokens for a in answers] == [reference_tokens(llama, p, 8) for p in prompts]
    assert {answer.handoff.route for answer in answers} == {"disaggregated"}


def test_requests_that_outgrow_the_pool_together(start, llama):
    prefill, decode = start("prefill"), start("decode", num_blocks=8)
    prompts = [random_prompt(30, seed) for seed in range(2)]
    # Neither starts to generate before both hold their blocks.
    gate = Gate(decode.connector, "pull")
    calls = [decode.start_decode(prompt, prefill.prefill(prompt), 80) for prompt in prompts]
    gate.await_arrival(2)
    steps_gate = Gate(decode.engine.runner, "step")
    gate.open()
    eventually(lambda: decode.info.tokens_pulled == 2 * 29)
    steps_gate.open()
    for prompt, steps in zip(prompts, calls, strict=True):
        assert read_answer(steps).tokens == reference_tokens(llama, prompt, 80)
    assert decode.engine.scheduler.preemptions > 0


def test_a_prompt_larger_than_the_pool_is_refused_and_the_worker_goes_on(start):
    prefill, decode = start("prefill"), start("decode")
    refusal = pytest.raises(InvalidRequestError, match=r"323 tokens.*320.*--num-blocks")
    with refusal, prefill.client.prefill(random_prompt(323)):
        pass
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)).handoff.route == "disaggregated"


@pytest.mark.parametrize(
    ("role", "prompt", "sampling", "message"),
    [
        ("decode", PROMPT, Sampling(max_tokens=281), "40 tokens.*281.*320"),
        ("decode", [*PROMPT, 258], Sampling(), "token id 258"),
        ("decode", Prompt(PROMPT, adapter="lora"), Sampling(), "adapter"),
        ("prefill", PROMPT, Sampling(), "role is prefill"),
    ],
)
def test_a_refusal_gives_the_ticket_back(role, prompt, sampling, message, start):
    prefill, other = start("prefill"), start(role)
    ticket = prefill.prefill(PROMPT)
    with pytest.raises(InvalidRequestError, match=message):
        next(other.client.decode(prompt, sampling, ticket))
    prefill.await_idle()


def test_calls_beyond_the_bound_are_refused_and_their_tickets_given_back(start):
    prefill, decode = start("prefill"), start("decode", max_requests=2)
    occupant = decode.fill_pool()
    waiting = [decode.start_decode(PROMPT) for _ in range(2)]
    decode.await_requests(2)
    with pytest.raises(OverloadedError, match="already has 2"), typed_errors("decode"):
        decode.decode(PROMPT, prefill.prefill(PROMPT))
    prefill.await_idle()
    occupant.close()
    assert [read_answer(steps).handoff.route for steps in waiting] == ["local", "local"]


@pytest.mark.parametrize("remote", [False, True])
def test_the_wait_for_space_has_a_deadline(remote, start):
    prefill, decode = start("prefill"), start("decode", stall_timeout=0.1)
    occupant = decode.fill_pool()
    with pytest.raises(OverloadedError, match=r"0\.1 s"), typed_errors("decode"):
        decode.decode(PROMPT, prefill.prefill(PROMPT) if remote else None)
    occupant.close()


def test_a_ticket_is_renewed_while_its_request_waits_for_space(start):
    prefill, decode = start("prefill", lease_ttl=1.5), start("decode")
    occupant = decode.fill_pool()
    steps = decode.start_decode(PROMPT, prefill.prefill(PROMPT))
    # A later ticket that nobody renews expires, so the first would have too.
    prefill.prefill([1])
    eventually(lambda: prefill.info.blocks_in_use == 3)
    occupant.close()
    assert read_answer(steps).handoff.route == "disaggregated"
