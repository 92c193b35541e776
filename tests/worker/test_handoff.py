"""One prefill and one decode worker, when nothing goes wrong."""

from dataclasses import replace

import pytest

from kvtransfer import Prompt, Ticket, Trust
from tests.checkpoints import random_prompt, reference_tokens, write_checkpoint
from tests.engine.driving import Gate, eventually, greedy
from tests.worker.cluster import read_answer

PROMPT = random_prompt(50)


@pytest.mark.parametrize("transport", ["local", "zmq"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v2", "deepseek_v3"])
def test_tokens_equal_transformers_and_nothing_is_computed_twice(
    family, transport, device, start, tmp_path
):
    model = write_checkpoint(family, tmp_path)
    prefill = start("prefill", model=model, device=device, max_num_batched_tokens=16)
    decode = start("decode", model=model, device=device, transport=transport, block_size=12)
    token_bytes = 3 * 4 * (2 * 2 * 16 if family == "llama" else 32 + 8)
    lengths = (1, 2, 12, 13, 15, 16, 17, 18, 49, 130)
    for length in lengths:
        prompt = random_prompt(length)
        events = prefill.start_prefill(prompt)
        answer = decode.decode(prompt, next(events).ticket, count=5)
        assert list(events)[-1].HasField("done")
        assert answer.tokens == reference_tokens(model, prompt, 5)
        handoff = answer.handoff
        assert (handoff.route, handoff.transport) == ("disaggregated", transport)
        assert (handoff.tokens, handoff.bytes) == (length - 1, (length - 1) * token_bytes)
    info = decode.info
    assert info.prompt_tokens_computed == info.requests_total == len(lengths)
    assert (info.tokens_pulled, info.pull_failures) == (sum(lengths) - len(lengths), {})


@pytest.mark.parametrize("family", ["llama", "deepseek_v2", "deepseek_v3"])
def test_corrupting_one_received_block_changes_the_tokens(family, start, tmp_path):
    model = write_checkpoint(family, tmp_path)
    prefill, decode = start("prefill", model=model), start("decode", model=model)
    pull, cache = decode.connector.pull, decode.engine.cache

    def pull_and_corrupt(ticket, prompt, blocks, **options):
        pulling = pull(ticket, prompt, blocks, **options)
        pulling.result()
        for plane in cache.layout.planes:
            cache.view(*plane.key)[blocks[1]].neg_()
        return pulling

    expected = reference_tokens(model, PROMPT, 8)
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)).tokens == expected
    decode.connector.pull, uncached = pull_and_corrupt, Prompt(PROMPT, salt="salt")
    answer = decode.decode(uncached, prefill.prefill(uncached))
    assert answer.handoff.route == "disaggregated"
    assert answer.tokens != expected


def test_the_ticket_comes_before_any_kv_and_the_pull_follows_the_watermarks(start, llama):
    prefill, decode = start("prefill", max_num_batched_tokens=20), start("decode")
    gate = Gate(prefill.engine.runner, "step")
    events = prefill.start_prefill(PROMPT)
    steps = decode.start_decode(PROMPT, next(events).ticket)
    eventually(lambda: decode.info.blocks_in_use == 4)
    assert (prefill.info.blocks_in_use, prefill.info.prompt_tokens_computed) == (4, 0)
    for watermark in (20, 40):
        gate.let_pass(1)
        assert next(events).watermark.tokens == watermark
        assert decode.info.tokens_pulled == 0
    gate.let_pass(1)
    # The reader may have its last layer, and end the lease, before the last step is reported.
    assert [event.WhichOneof("event") for event in events] in (["watermark", "done"], ["done"])
    assert read_answer(steps).tokens == reference_tokens(llama, PROMPT, 8)
    assert decode.info.tokens_pulled == 49


def test_a_reader_may_finish_before_prefill_computes_the_last_token(start, llama):
    prefill, decode = start("prefill", max_num_batched_tokens=49), start("decode")
    gate = Gate(prefill.engine.runner, "step")
    gate.let_pass(1)
    events = prefill.start_prefill(PROMPT)
    gate.await_arrival(2)
    answer = decode.decode(PROMPT, Ticket.from_proto(next(events).ticket))
    assert (answer.tokens, answer.handoff.tokens) == (reference_tokens(llama, PROMPT, 8), 49)
    assert [event.WhichOneof("event") for event in events] == ["watermark", "done"]
    gate.open()


def test_a_seeded_request_gives_the_same_tokens_by_either_route(start):
    prefill, decode = (
        start("prefill", trust=Trust("secret")),
        start("decode", trust=Trust("secret")),
    )
    sampling = replace(greedy(12), temperature=1.0, top_p=0.9, seed=7)
    with prefill.client.prefill(PROMPT) as offered:
        remote = list(decode.client.decode(PROMPT, sampling, offered.ticket))
    local = list(decode.client.decode(Prompt(PROMPT, salt="uncached"), sampling))
    assert [step.tokens for step in remote] == [step.tokens for step in local]
    assert (remote[0].handoff.route, local[0].handoff.route) == ("disaggregated", "local")
    assert decode.info.prompt_tokens_computed == 1 + len(PROMPT)


def test_decode_scores_a_prompt_itself_and_gives_the_ticket_back(start):
    prefill, decode = start("prefill"), start("decode")
    with prefill.client.prefill(PROMPT, prompt_logprobs=0) as offered:
        expected = [each.logprob for each in offered.wait()]
        [step] = decode.client.decode(PROMPT, greedy(1), offered.ticket, prompt_logprobs=0)
        prefill.await_idle()
    assert step.handoff.route == "local"
    assert [each.logprob for each in step.prompt_logprobs] == pytest.approx(expected, abs=1e-5)


def test_a_prompt_is_scored_to_its_end_after_its_lease_has_ended(start):
    prefill = start("prefill", max_num_batched_tokens=16)
    gate = Gate(prefill.engine.runner, "step")
    with prefill.client.prefill(PROMPT, prompt_logprobs=0) as offered:
        prefill.connector.release(offered.ticket)
        eventually(lambda: prefill.info.leases == 0)
        gate.open()
        assert len(offered.wait()) == len(PROMPT) - 1
