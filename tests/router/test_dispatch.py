import pytest

from kvtransfer import errors
from tests.router.fakes import MAX_MODEL_LEN
from tests.router.requests import begin
from tests.waiting import wait_until


def test_decode_is_called_while_prefill_still_computes(router, prefill):
    prefill.hang_after = 1
    assert router.complete("one two")["kv_transfer"]["route"] == "disaggregated"


def test_prefill_is_let_go_at_the_first_token(router, prefill, decode):
    prefill.hang_after = decode.hang_after = 1
    with begin(router):
        wait_until(lambda: decode.calls and not prefill.calls and not prefill.leases)
        assert decode.calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("moment", ["before the ticket", "before the first token", "later"])
def test_a_disconnect_frees_both_workers(router, prefill, decode, stream, moment):
    prefill.hang_after = 0 if moment == "before the ticket" else 1
    decode.hang_after = 2 if moment == "later" else 0
    busy = prefill if moment == "before the ticket" else decode
    with begin(router, stream=stream, prompt=["one two three"] * 2):
        wait_until(lambda: len(busy.calls) == 2)
    wait_until(lambda: not (prefill.calls or prefill.leases or decode.calls))
    assert len(decode.requests) == (0 if busy is prefill else 2)


def test_short_prompts_stay_on_the_decode_worker(stage):
    prefill = stage.worker("prefill")
    router = stage.router(prefill, stage.worker("decode"), min_remote_tokens=3)
    local = {"route": "local", "transport": None, "tokens": 0, "bytes": 0, "seconds": 0}
    assert router.complete([50] * 2)["kv_transfer"] == local
    assert not prefill.requests
    assert router.complete([50] * 3)["kv_transfer"]["route"] == "disaggregated"


@pytest.mark.parametrize("kind", [errors.OverloadedError, errors.InvalidRequestError])
def test_decode_prefills_what_prefill_refuses(router, prefill, kind):
    prefill.error = kind("no")
    answer = router.complete("one two")
    assert (answer["choices"][0]["text"], answer["kv_transfer"]["route"]) == ("one two", "local")


def test_idle_workers_take_turns_and_a_busy_one_is_passed_over(stage):
    workers = [stage.worker(role) for role in ("prefill", "prefill", "decode", "decode")]
    router = stage.router(*workers)
    for _ in range(4):
        router.complete("a")
    assert [len(worker.requests) for worker in workers] == [2, 2, 2, 2]
    workers[2].hang_after = 1
    with begin(router):
        wait_until(lambda: len(workers[2].requests) == 3)
        for _ in range(3):
            router.complete("a")
        assert [len(worker.requests) for worker in workers[2:]] == [3, 5]


def test_a_stop_string_drops_one_sample_and_ends_the_call_with_the_last(router, decode):
    decode.hang_after = 6
    answer = router.complete("one two three four", n=2, stop=" two")
    assert [choice["text"] for choice in answer["choices"]] == ["one", "one"]
    assert decode.dropped == [0]


def test_scoring_needs_only_prefill(router, prefill, decode):
    answer = router.complete([50] * MAX_MODEL_LEN, max_tokens=0)
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("", 0)
    assert (len(prefill.requests), len(decode.requests)) == (1, 0)


def test_the_load_that_other_routers_cause_counts(stage):
    busy, idle = stage.worker("decode"), stage.worker("decode")
    router = stage.router(busy, idle)
    busy.report(requests=3, backlog=5000, stored=[1])
    wait_until(lambda: router.total("decode", "indexed_blocks"))
    for _ in range(4):
        router.complete("a")
    assert (len(busy.requests), len(idle.requests)) == (0, 4)


@pytest.mark.parametrize(("policy", "spread"), [("cache-aware", [0, 4]), ("round-robin", [2, 2])])
def test_the_policy_decides_whether_a_cached_prefix_attracts(stage, policy, spread):
    workers, prefix = [stage.worker("prefill"), stage.worker("prefill")], [*range(100, 200)]
    workers[1].cache = set(workers[1].keys(prefix))
    router = stage.router(*workers, stage.worker("decode"), policy=policy)
    for last in range(4):
        router.complete([*prefix, last], max_tokens=1)
    assert [len(worker.requests) for worker in workers] == spread
