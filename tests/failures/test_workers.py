"""Failures from the field that take whole workers to restage. `start` checks that nothing leaks."""

import pickle  # noqa: TID251 (it is only ever written here)
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from kvtransfer import Ticket, errors
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1 import transport_pb2, worker_pb2
from tests.checkpoints import random_prompt, reference_logits, reference_tokens, write_checkpoint
from tests.engine.driving import Gate, eventually, greedy
from tests.ranks import RankProcess
from tests.stranger import Stranger, described

PROMPT = random_prompt(40)


def test_mla_with_chunked_prefill_and_prefix_caching_together(start, tmp_path):
    model = write_checkpoint("deepseek_v2", tmp_path)
    prefill, decode = (
        start(role, model=model, max_num_batched_tokens=7) for role in ("prefill", "decode")
    )
    steps = Gate(prefill.engine.runner, "step")
    steps.open()
    for prompt, pulled in ((PROMPT, 39), (PROMPT[:32] + random_prompt(10, seed=1), 9)):
        answer = decode.decode(prompt, prefill.prefill(prompt))
        assert answer.tokens == reference_tokens(model, prompt, 8)
        assert (answer.handoff.route, answer.handoff.tokens) == ("disaggregated", pulled)
    assert (prefill.info.prompt_tokens_computed, steps.arrivals) == (40 + 10, 6 + 2)


def test_the_same_prompt_logprobs_from_cold_warm_and_remote_kv(start, llama):
    prefill, decode = start("prefill"), start("decode")
    expected = reference_logits(llama, PROMPT[:-1]).log_softmax(-1)[range(39), PROMPT[1:]]
    [cold] = decode.client.decode(PROMPT, greedy(1), prompt_logprobs=0)
    [unscored] = decode.client.decode(PROMPT, greedy(1))
    [warm] = decode.client.decode(PROMPT, greedy(1), prompt_logprobs=0)
    assert (cold.cached_tokens, unscored.cached_tokens) == (0, 32)
    scores = [cold.prompt_logprobs, warm.prompt_logprobs]
    with prefill.client.prefill(PROMPT, prompt_logprobs=0) as offered:
        assert decode.decode(PROMPT, offered.ticket).handoff.route == "disaggregated"
        scores += [offered.wait()]
    for each in scores:
        torch.testing.assert_close(
            torch.tensor([s.logprob for s in each]), expected, atol=1e-4, rtol=0
        )


def test_aborts_during_transfers_from_a_dead_prefill_more_times_than_the_pool_has_blocks(
    start, llama
):
    """It dies as a host does, in silence. So only the abort itself can free the blocks."""
    decode = start("decode", num_blocks=4, peer_timeout=600)
    with RankProcess(decode.engine.cache.layout, 40, lease_ttl=600) as prefill:
        for number, ticket in enumerate([prefill.offer(40, filled=16) for _ in range(6)]):
            call = decode.start_decode(range(40), ticket)
            eventually(lambda: decode.info.blocks_in_use == 3)
            if number == 0:
                eventually(lambda: not decode.engine.cache.view(0, "k").isnan().all())
                prefill.freeze()
            call.cancel()
            decode.await_idle()
    assert decode.info.tokens_pulled == 0
    assert decode.decode(range(40)).tokens == reference_tokens(llama, list(range(40)), 8)


def test_a_prefill_that_is_frozen_and_not_dead_is_given_up(start, llama):
    decode = start("decode", peer_timeout=1)
    with RankProcess(decode.engine.cache.layout, 40) as prefill:
        ticket = prefill.offer(40)
        prefill.freeze()
        answer = decode.decode(range(40), ticket)
        prefill.thaw()
        assert prefill.call("ending") in ("released", "expired")
    assert answer.tokens == reference_tokens(llama, list(range(40)), 8)
    assert (answer.handoff.route, decode.info.pull_failures) == (
        "recomputed",
        {"peer_unavailable": 1},
    )


def test_a_worker_restarts_on_the_same_address_under_load(start, llama):
    first, decode = start("prefill"), start("decode")
    prompts = [random_prompt(40, seed) for seed in range(8)]
    old = [first.prefill(prompt) for prompt in prompts[:4]]
    assert decode.decode(prompts[0], old[0]).handoff.route == "disaggregated"
    port = Address.parse(first.worker.address).port
    first.close()
    second = start("prefill", port=port)
    tickets = old + [second.prefill(prompt) for prompt in prompts[4:]]  # In the same blocks.
    with ThreadPoolExecutor(7) as clients:
        answers = list(clients.map(decode.decode, prompts[1:], tickets[1:]))
    assert [each.tokens for each in answers] == [reference_tokens(llama, p, 8) for p in prompts[1:]]
    assert [each.handoff.route for each in answers] == ["recomputed"] * 3 + ["disaggregated"] * 4


def test_a_pickle_sent_to_any_port_is_never_run(start, llama, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    prefill, decode, data = start("prefill"), start("decode"), pickle.dumps(Marker())
    pool = worker_pb2.DESCRIPTOR.pool
    port = described(prefill.connector).data
    with Stranger(port.port, port.key) as peer:
        peer.socket.send(data)
        assert transport_pb2.ChunkReply.FromString(peer.socket.recv()).reason
    with grpc.insecure_channel(prefill.worker.address) as channel:
        for name in ("Connector", "Worker"):
            for method in pool.FindServiceByName(f"kvtransfer.v1.{name}").methods:
                with pytest.raises(grpc.RpcError):
                    list(channel.unary_stream(f"/kvtransfer.v1.{name}/{method.name}")(data))
    with pytest.raises(errors.InvalidTicketError):
        Ticket.from_bytes(data)
    assert not (tmp_path / "ran").exists()
    assert decode.decode(PROMPT, prefill.prefill(PROMPT)).handoff.route == "disaggregated"
