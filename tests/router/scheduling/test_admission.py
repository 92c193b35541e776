from contextlib import ExitStack

from tests.cluster import reserved_port
from tests.router.requests import begin, read
from tests.waiting import wait_until


def full(stage, **settings):
    """A router whose only worker's only seat is taken."""
    worker = stage.worker("decode", max_requests=1)
    router, worker.hang_after = stage.router(worker, **settings), 0
    stage.enter_context(begin(router, prompt=[100]))
    wait_until(lambda: worker.calls)
    return worker, router


def test_requests_wait_in_order_and_those_beyond_the_bound_get_429(stage):
    worker, router = full(stage, max_queued=3)
    with ExitStack() as connections:
        waiting = []
        for token in (101, 102, 103):
            waiting.append(connections.enter_context(begin(router, prompt=[token])))
            wait_until(lambda: router.metric("queued_prompts") == len(waiting))
        refused = router.http.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"

        waiting.pop(1).close()
        wait_until(lambda: router.metric("queued_prompts") == 2)
        worker.go_on()
        assert [read(each)["choices"][0]["token_ids"][0] for each in waiting] == [101, 103]
    assert [request.prompt.tokens[0] for request in worker.requests] == [100, 101, 103]


def test_the_wait_has_a_deadline(stage):
    _, router = full(stage, queue_timeout=0.05)
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
    assert router.metric("queued_prompts") == 0


def test_a_request_that_was_let_in_is_not_refused_for_its_later_prompts(stage):
    router = stage.router(stage.worker("decode", max_requests=1), max_queued=0)
    prompts = [[token] for token in range(100, 110)]
    assert [c["token_ids"] for c in router.complete(prompts, max_tokens=1)["choices"]] == prompts


def test_a_seat_that_another_router_frees_is_taken(stage):
    worker = stage.worker("decode", max_requests=1)
    router = stage.router(worker)
    worker.report(requests=1, stored=[1])
    wait_until(lambda: router.total("decode", "indexed_blocks"))
    with begin(router) as pending:
        wait_until(lambda: router.metric("queued_prompts") == 1)
        worker.report(requests=0)
        assert read(pending)["choices"][0]["text"] == "one two three"


def test_a_request_that_no_worker_can_take_any_more_does_not_hold_up_the_line(stage):
    port = stage.enter_context(reserved_port())
    old = stage.worker("decode", port=port, max_requests=1)
    router, old.hang_after = stage.router(old, peer_timeout=60, queue_timeout=600), 0
    with begin(router, max_tokens=8) as short:
        wait_until(lambda: old.calls)
        with begin(router, max_tokens=200) as long:
            wait_until(lambda: router.metric("queued_prompts") == 1)
            old.server.stop()
            stage.worker("decode", port=port, max_model_len=100)
            assert read(short)["choices"][0]["text"] == "one two three"
            wait_until(lambda: router.metric("queued_prompts") == 0)
            assert long.getresponse().status == 503
