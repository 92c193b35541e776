"""A pull that fails costs time, and never a token."""

import pytest

from kvtransfer import Prompt
from kvtransfer.errors import LeaseRevokedError
from kvtransfer.rpc.v1 import connector_pb2
from tests.checkpoints import random_prompt, reference_tokens, write_checkpoint
from tests.engine.driving import Gate, eventually
from tests.worker.cluster import read_answer

PROMPT = random_prompt(40)


@pytest.fixture
def assert_recomputed(llama, caplog):
    def check(decode, answer, reason):
        assert answer.tokens == reference_tokens(llama, PROMPT, 8)
        assert (answer.handoff.route, answer.handoff.tokens) == ("recomputed", 0)
        assert decode.info.pull_failures == {reason: 1}
        assert reason in caplog.text

    return check


def test_an_expired_ticket_whose_blocks_were_reused(start, assert_recomputed):
    prefill, decode = start("prefill", lease_ttl=0.1), start("decode")
    ticket = prefill.prefill(PROMPT)
    prefill.await_idle()
    prefill.prefill(random_prompt(40, seed=1))
    assert_recomputed(decode, decode.decode(PROMPT, ticket), "lease_expired")


def test_a_replayed_ticket(start, assert_recomputed):
    prefill, decode = start("prefill"), start("decode")
    ticket = prefill.prefill(PROMPT)
    assert decode.decode(PROMPT, ticket).handoff.route == "disaggregated"
    assert_recomputed(decode, decode.decode(PROMPT, ticket), "ticket_replayed")


@pytest.mark.parametrize(
    "other", [random_prompt(40, seed=1), PROMPT[:9], Prompt(PROMPT, salt="salt")]
)
def test_a_ticket_for_another_prompt(other, start, assert_recomputed):
    prefill, decode = start("prefill"), start("decode")
    assert_recomputed(decode, decode.decode(PROMPT, prefill.prefill(other)), "prompt_mismatch")


def test_a_ticket_from_other_weights(start, assert_recomputed, tmp_path):
    prefill = start("prefill", model=write_checkpoint("llama", tmp_path, seed=1))
    decode = start("decode")
    assert_recomputed(decode, decode.decode(PROMPT, prefill.prefill(PROMPT)), "model_mismatch")


def test_a_malformed_ticket(start, assert_recomputed):
    decode, ticket = start("decode"), connector_pb2.Ticket(tokens=40)
    assert_recomputed(decode, decode.decode(PROMPT, ticket), "invalid_ticket")


def test_a_dead_prefill(start, assert_recomputed):
    prefill, decode = start("prefill"), start("decode")
    ticket = prefill.prefill(PROMPT)
    prefill.close()
    assert_recomputed(decode, decode.decode(PROMPT, ticket), "peer_unavailable")


def test_a_prefill_that_is_cancelled_halfway(start, assert_recomputed):
    prefill, decode = start("prefill", max_num_batched_tokens=16), start("decode")
    gate = Gate(prefill.engine.runner, "step")
    gate.let_pass(1)
    events = prefill.start_prefill(PROMPT)
    steps = decode.start_decode(PROMPT, next(events).ticket)
    eventually(lambda: decode.engine.cache.view(0, "k").isfinite().any())
    events.cancel()
    assert_recomputed(decode, read_answer(steps), "lease_revoked")
    gate.open()


def test_a_prefill_that_fails(start, assert_recomputed):
    prefill, decode = start("prefill"), start("decode")
    prefill.engine.runner.step = lambda spans: 1 / 0
    events = prefill.start_prefill(PROMPT)
    ticket = next(events).ticket
    assert "division by zero" in events.details()
    assert_recomputed(decode, decode.decode(PROMPT, ticket), "lease_revoked")


def test_a_lease_that_is_lost_while_decode_waits_for_space(start, assert_recomputed):
    prefill, decode = start("prefill", lease_ttl=0.3), start("decode")

    def renew(ticket):
        raise LeaseRevokedError("the source revoked the lease")

    decode.connector.renew, occupant = renew, decode.fill_pool()
    steps = decode.start_decode(PROMPT, prefill.prefill(PROMPT))
    eventually(lambda: decode.info.pull_failures)
    occupant.close()
    assert_recomputed(decode, read_answer(steps), "lease_revoked")
