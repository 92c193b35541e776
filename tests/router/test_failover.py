import pytest

from kvtransfer import errors
from kvtransfer_services.router.dispatch import BACKOFF
from tests.cluster import reserved_port
from tests.router.fakes import EOS
from tests.router.requests import begin, chunks, read, tokens_of
from tests.waiting import wait_until

PROMPT = [*range(100, 110)]


def test_another_prefill_worker_takes_over(stage):
    doomed, spare, decode = map(stage.worker, ["prefill", "prefill", "decode"])
    router, doomed.hang_after = stage.router(doomed, spare, decode), 0
    with begin(router) as pending:
        wait_until(lambda: doomed.calls)
        doomed.server.stop()
        assert read(pending)["kv_transfer"]["route"] == "disaggregated"
    assert (len(spare.requests), router.metric("failovers_total", role="prefill")) == (1, 1)


@pytest.mark.parametrize("delivered", [0, 1, 2, 5, 32])
def test_every_sample_carries_on_from_its_last_token(stage, delivered):
    prefill, doomed, spare = map(stage.worker, ["prefill", "decode", "decode"])
    router, doomed.hang_after = stage.router(prefill, doomed, spare), delivered
    options = {"stream": True, "stream_options": {"include_usage": True}}
    with begin(router, prompt=PROMPT, n=3, **options) as pending:
        wait_until(lambda: doomed.calls)
        stream = chunks(pending) if delivered else iter(())
        before = [next(stream) for _ in range(delivered)]
        doomed.server.stop()
        *answer, last = [*before, *(stream if delivered else chunks(pending))]
    assert [tokens_of(answer, sample) for sample in range(3)] == [[*PROMPT, EOS]] * 3
    assert last["usage"]["completion_tokens"] == 33
    assert last["kv_transfer"]["route"] == ("recomputed" if delivered else "disaggregated")
    for request in spare.requests:
        assert list(request.generated) == tokens_of(before, request.sampling.sample)
        assert request.sampling.HasField("seed")
        assert request.sampling.seed == doomed.requests[0].sampling.seed
    router.wait_until_idle()


def test_a_stop_string_and_a_character_span_the_move(router, decode, reference):
    decode.error, decode.fail_after = errors.PeerUnavailableError("gone"), 1
    decode.script = reference.encode("你好 🦙 one two three")
    [choice] = router.complete("a", max_tokens=99, stop="ne tw")["choices"]
    assert choice["text"] == "你好 🦙 o"
    assert len(decode.requests) == len(choice["token_ids"]) > len(BACKOFF) + 1


def test_retries_are_bounded(router, decode):
    decode.error = errors.PeerUnavailableError("gone")
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    assert len(decode.requests) == len(BACKOFF) + 1


def test_a_request_that_is_wrong_is_not_retried(router, decode):
    decode.error = errors.InvalidRequestError("wrong")
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 400
    assert len(decode.requests) == 1


@pytest.mark.parametrize("returns", [False, True])
def test_a_stream_waits_a_while_for_the_last_decode_worker(stage, returns):
    port = stage.enter_context(reserved_port())
    only = stage.worker("decode", port=port)
    router, only.hang_after = stage.router(only, peer_timeout=60 if returns else 2), 1
    with begin(router, prompt=PROMPT, stream=True) as pending:
        first = next(stream := chunks(pending))
        only.server.stop()
        if returns:
            wait_until(lambda: router.metric("queued_prompts") == 1)
            stage.worker("decode", port=port)
            assert tokens_of([first, *stream]) == [*PROMPT, EOS]
        else:
            [last] = stream
            assert last["error"]["code"] == "unavailable"
            assert "127.0.0.1" not in last["error"]["message"]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prefill_that_fails_to_score_is_the_one_that_is_left(stage, max_tokens):
    prefill, decode = stage.worker("prefill"), stage.worker("decode")
    router = stage.router(prefill, decode)
    prefill.error, prefill.fail_after = errors.KVTransferError("out of memory"), 1
    answer = router.complete("a", prompt_logprobs=0, max_tokens=max_tokens)
    assert answer["kv_transfer"]["route"] == "local"
    assert decode.requests[-1].HasField("prompt_logprobs")
    failovers = [router.metric("failovers_total", role=role) for role in ("prefill", "decode")]
    assert failovers == [1, 0]


def test_a_cache_holder_that_left_meanwhile_is_not_called(stage, records):
    port, prompt = stage.enter_context(reserved_port()), [*range(100, 200)]
    records[:] = ["127.0.0.1", "127.0.0.2"]
    holder, _ = (stage.worker("decode", host=host, port=port) for host in reversed(records))
    doomed, spare = stage.worker("prefill"), stage.worker("prefill")
    holder.cache = doomed.cache = set(holder.keys(prompt))
    router = stage.router(doomed, spare, decode=[f"workers.test:{port}"], policy="round-robin")
    wait_until(lambda: router.states() == ["ready"] * 4)
    doomed.hang_after = 0
    with begin(router, prompt=prompt) as pending:
        wait_until(lambda: doomed.calls)
        records.pop()
        wait_until(lambda: len(router.states()) == 3)
        doomed.server.stop()
        assert read(pending)["kv_transfer"]["route"] == "disaggregated"
