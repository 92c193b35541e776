"""One client cannot keep the others out."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtransfer_services.router.http.connection import ClientConnection
from kvtransfer_services.router.openai import generation
from kvtransfer_services.router.scheduling import shares
from tests.router.fake_vllm import FakeVllm
from tests.router.requests import begin, chunks, read
from tests.waiting import wait_until


@pytest.fixture
def keys(tmp_path):
    (file := tmp_path / "keys").write_text("greedy\nmodest\n")
    return {"api_key": "own", "api_key_file": str(file)}


@pytest.mark.parametrize("engine", ["worker", "vllm"])
def test_a_request_of_2000_prompts_holds_one_place(stage, engine):
    worker = getattr(stage, engine)("decode", max_requests=8)
    router, worker.hang_after = stage.router(worker, max_queued=32), 0
    prompts = [f"{number}" for number in range(2000)]
    with begin(router, prompt=prompts, max_tokens=1) as batch, ThreadPoolExecutor(20) as pool:
        wait_until(lambda: router.metric("queued_prompts") == 1)
        others = [pool.submit(router.complete, "other") for _ in range(20)]
        wait_until(lambda: router.metric("queued_prompts") == 21)
        worker.go_on() if engine == "worker" else setattr(worker, "hang_after", None)
        assert all(each.result()["choices"] for each in others)
        assert len(read(batch)["choices"]) == 2000
    if engine == "worker":
        order = [request.sampling.max_tokens > 1 for request in worker.requests]
    else:
        order = [body["prompt"] == "other" for body in worker.bodies]
    assert sum(order[:40]) == 20


def test_a_batch_that_has_begun_outlasts_the_queues_timeout(stage):
    worker = stage.worker("decode", max_requests=1)
    router, worker.hang_after = stage.router(worker, queue_timeout=0.05), 0
    with begin(router, prompt=["a", "b"]) as batch:
        wait_until(lambda: router.metric("queued_prompts") == 1)
        assert router.http.post("/v1/completions", json={"prompt": "c"}).status_code == 429
        worker.go_on()
        assert len(read(batch)["choices"]) == 2


def test_clients_take_turns_and_a_full_queue_sheds_the_greediest(stage, keys):
    worker = stage.worker("decode", max_requests=1)
    router = stage.router(worker, max_queued=4, **keys)
    worker.hang_after, pending = 0, []
    for number in range(5):
        pending.append(stage.enter_context(begin(router, key="greedy", prompt=[100 + number])))
        wait_until(lambda: worker.calls and router.metric("queued_prompts") == len(pending) - 1)
    with begin(router, key="modest", prompt=[200]) as modest:
        assert pending.pop().getresponse().status == 429
        with begin(router, key="greedy") as more:
            assert more.getresponse().status == 429
        worker.go_on()
        assert all(read(each)["choices"] for each in (modest, *pending))
    assert [request.prompt.tokens[0] for request in worker.requests] == [100, 101, 102, 200, 103]


def shared(stage, keys, worker, earlier="modest", **settings):
    """A router that has served one request. From now on its worker ends none."""
    router = stage.router(worker, **keys, **settings)
    with begin(router, key=earlier) as pending:
        assert read(pending)["choices"]
    router.wait_until_idle()
    worker.hang_after = 0
    return router


def flood(stage, router, count):
    return [stage.enter_context(begin(router, key="greedy")) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "seated"),
    [({}, 18), ({"headroom": 1}, 11), ({"headroom": 0}, 20), ({"earlier": "greedy"}, 20)],
)
def test_a_flood_leaves_seats_free_if_another_client_is_about(stage, keys, options, seated):
    router = shared(stage, keys, worker := stage.worker("decode", max_requests=20), **options)
    pending = flood(stage, router, 25)
    wait_until(lambda: router.metric("queued_prompts") == 25 - seated)
    wait_until(lambda: len(worker.requests) == 1 + seated)
    with begin(router, key="modest", prompt=[200]) as modest:
        if seated == 20:
            wait_until(lambda: router.metric("queued_prompts") == 6)
        else:
            wait_until(lambda: worker.requests[-1].prompt.tokens[0] == 200)
            assert router.metric("queued_prompts") == 25 - seated
        worker.go_on()
        assert all(read(each)["choices"] for each in (modest, *pending))


def test_no_seat_is_kept_free_without_a_queue(stage, keys):
    router = shared(stage, keys, worker := stage.worker("decode", max_requests=20), max_queued=0)
    flood(stage, router, 20)
    wait_until(lambda: len(worker.requests) == 21)


def test_a_flood_gets_every_seat_once_the_others_have_stayed_away(stage, keys, monkeypatch):
    monkeypatch.setattr(shares, "SHARED_SECONDS", 1.0)
    router = shared(stage, keys, worker := stage.worker("decode", max_requests=20))
    flood(stage, router, 20)
    wait_until(lambda: len(worker.requests) == 21)


def test_a_flood_leaves_seats_free_beside_another_router(stage, keys):
    worker = stage.vllm("decode", max_requests=21)
    router, other = stage.router(worker, **keys), stage.router(worker)
    worker.hang_after = 0
    stage.enter_context(begin(other))
    wait_until(lambda: router.total("decode", "requests") == 1)
    flood(stage, router, 25)
    wait_until(lambda: len(worker.running) == 19 and router.metric("queued_prompts") == 7)
    with begin(other, prompt="modest"):
        wait_until(lambda: worker.bodies[-1]["prompt"] == "modest")


def test_the_slices_of_a_batch_leave_seats_free(stage, keys):
    router = shared(stage, keys, worker := stage.vllm("decode", max_requests=64))
    with begin(router, key="greedy", prompt=[*map(str, range(2000))]):
        wait_until(lambda: len(worker.bodies) == 4 and router.metric("queued_prompts") == 1)
        with begin(router, key="modest", prompt="modest"):
            wait_until(lambda: worker.bodies[-1]["prompt"] == "modest")


def test_a_newcomer_passes_a_long_line_of_batches_that_are_beyond_their_share(stage, keys):
    router = shared(stage, keys, worker := stage.vllm("decode", max_requests=64))
    for _ in range(23):
        stage.enter_context(begin(router, key="greedy", prompt=["a"] * 16))
    wait_until(lambda: len(worker.bodies) == 4 and router.metric("queued_prompts") == 20)
    with begin(router, key="modest", prompt="modest"):
        wait_until(lambda: len(worker.bodies) > 4)
        assert (worker.bodies[4]["prompt"], router.metric("queued_prompts")) == ("modest", 20)


def test_a_client_does_not_overtake_its_own_batch(stage, keys):
    router = shared(stage, keys, worker := stage.vllm("decode", max_requests=16))
    pending = flood(stage, router, 1)
    wait_until(lambda: worker.running)
    for queued, prompt in enumerate([["a"] * 15, "later"], 1):
        pending.append(stage.enter_context(begin(router, key="greedy", prompt=prompt)))
        wait_until(lambda: router.metric("queued_prompts") == queued)  # noqa: B023
    worker.hang_after = None
    assert [len(read(each)["choices"]) for each in pending] == [1, 15, 1]


def test_a_head_beyond_its_share_steps_back_and_keeps_its_order(stage, keys):
    router = shared(stage, keys, worker := stage.worker("decode", max_requests=4), headroom=1)
    pending = flood(stage, router, 3)
    wait_until(lambda: len(worker.requests) == 4)
    leaving = stage.enter_context(begin(router, key="own"))
    wait_until(lambda: len(worker.requests) == 5)
    for queued, key in enumerate(["greedy", "greedy", "modest"], 1):
        pending.append(stage.enter_context(begin(router, key=key, prompt=[100 + queued])))
        wait_until(lambda: router.metric("queued_prompts") == queued)  # noqa: B023
    leaving.close()
    wait_until(lambda: len(worker.requests) == 6)
    worker.go_on()
    assert all(read(each)["choices"] for each in pending)
    assert [request.prompt.tokens[0] for request in worker.requests[5:]] == [103, 101, 102]


def test_a_batch_times_out_in_the_queue_whichever_slice_comes_first(stage, monkeypatch):
    tokenize = FakeVllm._tokenize

    async def never_the_first(worker, request):
        if (await request.json()).get("prompt") == "0":
            await asyncio.Event().wait()
        return await tokenize(worker, request)

    monkeypatch.setattr(FakeVllm, "_tokenize", never_the_first)
    workers = [stage.vllm("decode", max_requests=1) for _ in range(2)]
    router = stage.router(*workers, queue_timeout=0.05)
    for worker in workers:
        worker.hang_after = 0
    for _ in workers:
        stage.enter_context(begin(router))
    wait_until(lambda: all(worker.running for worker in workers))
    with begin(router, prompt=[*map(str, range(40))]) as batch:
        assert batch.getresponse().status == 429


def test_a_stream_that_is_not_read_holds_a_bounded_buffer(stage, monkeypatch):
    worker = stage.worker("decode", max_model_len=1 << 16)
    router, written, sent = stage.router(worker), [], []
    worker.script = [100] * 20_000
    for kind, name, seen in [("ChoiceWriter", "write", written), ("ReplyBuilder", "add", sent)]:
        real = getattr(owner := getattr(generation, kind), name)
        monkeypatch.setattr(owner, name, lambda *a, f=real, s=seen: s.append(0) or f(*a))
    connections, made = [], ClientConnection.connection_made

    def narrow(connection, transport):
        made(connection, transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        connections.append(connection)

    monkeypatch.setattr(ClientConnection, "connection_made", narrow)
    with begin(router, n=32, max_tokens=20_000, stream=True) as unread:
        wait_until(lambda: connections and connections[0].flow.write_paused)
        wait_until(lambda: len(written) - len(sent) >= 64)
        for _ in range(20):
            assert router.complete("a", max_tokens=2)["choices"]
            assert len(written) - len(sent) < 70
        stream, stalled_at = chunks(unread), len(sent)
        assert all(next(stream) for _ in range(stalled_at + 1000))
    wait_until(lambda: not worker.calls)
