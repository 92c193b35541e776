"""Workers with several fingerprints in one fleet."""

import shutil
from pathlib import Path

import pytest

from kvtransfer.model.checkpoint import Checkpoint
from tests.cluster import Program, reserved_port
from tests.router.fakes import EOS
from tests.router.requests import begin, chunks, read, tokens_of
from tests.vllm.models import amend
from tests.waiting import wait_until

PROMPT = [*range(100, 110)]


@pytest.fixture
def worker(stage, model):
    """Starts a worker of the router's config, with the weights of that name."""
    config = Checkpoint.open(model).fingerprint.partition("@")[0]
    return lambda role, weights, **more: stage.worker(
        role, fingerprint=f"{config}@{weights}", **more
    )


def groups(router):
    listed = router.http.get("/cluster").json()["groups"]
    return {group["fingerprint"].partition("@")[2]: group["state"] for group in listed}


def test_each_group_serves_and_no_ticket_leaves_its_own(stage, worker):
    """A fake decode worker fails a request whose ticket is for another model."""
    fleet = [worker(role, weights) for weights in "ab" for role in ("prefill", "decode")]
    router = stage.router(*fleet, policy="round-robin")
    assert groups(router) == {"a": "disaggregated", "b": "disaggregated"}
    for _ in range(4):
        assert router.complete("a")["kv_transfer"]["route"] == "disaggregated"
    assert [len(each.requests) for each in fleet] == [2] * 4
    assert router.metric("failovers_total") == 0


def test_decode_serves_alone_and_prefill_waits_and_says_why(stage, worker):
    port = stage.enter_context(reserved_port())
    prefill, decode = worker("prefill", "new"), worker("decode", "old")
    router = stage.router(prefill, decode=[decode.address, f"127.0.0.1:{port}"])
    assert groups(router) == {"new": "waiting", "old": "decode-only"}
    assert router.states() == ["waiting", "ready", "unreachable"]
    assert "the weights differ" in router.workers()[0]["reason"]
    assert router.http.get("/ready").status_code == 200
    assert (router.complete("a")["kv_transfer"]["route"], prefill.requests) == ("local", [])
    new = {"fingerprint": prefill.layout.model}
    assert [router.metric("group_workers", role=r, **new) for r in ("prefill", "decode")] == [1, 0]
    with Program("status", router.url, env={"COLUMNS": "200"}) as status:
        assert status.finish() == 0
        assert f"Group 1: waiting, 1 prefill and 0 decode, {prefill.layout.model}" in status.output

    worker("decode", "new", port=port)
    wait_until(lambda: groups(router) == {"new": "disaggregated", "old": "decode-only"})


def test_dead_prefill_has_no_vote_when_only_decode_returns(stage, worker):
    port = stage.enter_context(reserved_port())
    fleet = worker("prefill", "old"), worker("prefill", "old"), worker("decode", "old", port=port)
    router = stage.router(*fleet)
    for each in fleet:
        each.server.stop()
    wait_until(lambda: router.states() == ["unreachable"] * 3)
    worker("decode", "new", port=port)
    wait_until(lambda: groups(router) == {"new": "decode-only"})
    assert router.complete("a")["kv_transfer"]["route"] == "local"


def test_another_config_is_refused_by_its_field(stage, model, tmp_path):
    other = amend(shutil.copytree(model, tmp_path / "other"), rope_theta=5)
    router = stage.router(stage.worker("decode"), model=other)
    assert router.states() == ["incompatible"]
    assert "rope_theta is 100000 in the worker and 5 in the router" in router.workers()[0]["reason"]


@pytest.mark.parametrize("survivor", ["old", "new"])
def test_a_stream_carries_on_only_within_its_group(stage, worker, survivor):
    doomed, other, spare = (worker("decode", weights) for weights in ("old", "new", survivor))
    router, doomed.hang_after = stage.router(doomed, other, spare, peer_timeout=2), 2
    with begin(router, prompt=PROMPT, stream=True) as pending:
        first = next(stream := chunks(pending))
        doomed.server.stop()
        *answer, last = first, *stream
    if survivor == "old":
        assert tokens_of([*answer, last]) == [*PROMPT, EOS]
    else:
        assert (last["error"]["code"], spare.requests) == ("unavailable", [])
    assert not other.requests


def test_a_stream_does_not_carry_on_at_its_own_address_with_new_weights(stage, worker):
    port = stage.enter_context(reserved_port())
    only = worker("decode", "old", port=port)
    router, only.hang_after = stage.router(only, peer_timeout=2), 1
    with begin(router, prompt=PROMPT, stream=True) as pending:
        next(stream := chunks(pending))
        only.server.stop()
        worker("decode", "new", port=port)
        assert ["error" in chunk for chunk in stream] == [True]


@pytest.mark.parametrize(("stream", "steps"), [(True, 0), (False, 3)])
def test_an_answer_of_which_nothing_was_sent_starts_over_in_another_group(
    stage, worker, stream, steps
):
    doomed, other = worker("decode", "old"), worker("decode", "new")
    doomed.script, doomed.hang_after = [7] * 9, steps
    router = stage.router(doomed, other, peer_timeout=2)
    with begin(router, prompt=PROMPT, stream=stream) as pending:
        wait_until(lambda: doomed.calls and router.metric("inter_token_seconds_count") >= steps - 1)
        doomed.server.stop()
        assert tokens_of(chunks(pending) if stream else [read(pending)]) == [*PROMPT, EOS]


def test_all_prompts_of_a_request_get_one_model(stage, worker):
    fleet = worker("decode", "old"), worker("decode", "new")
    stage.router(*fleet, policy="round-robin").complete(["a", "b", "c", "d"])
    assert sorted(len(each.requests) for each in fleet) == [0, 4]


def test_a_request_that_waits_for_its_own_group_keeps_no_other_from_another(stage, worker):
    fleet = [worker("decode", weights, max_requests=1) for weights in ("old", "new")]
    fleet[0].hang_after = 0
    router = stage.router(*fleet, max_queued=1)
    with begin(router, prompt=[PROMPT, PROMPT]) as pending:
        wait_until(lambda: fleet[0].calls and router.metric("queued_prompts") == 1)
        assert router.complete(PROMPT)["choices"][0]["token_ids"] == [*PROMPT, EOS]
        fleet[0].go_on()
        assert len(read(pending)["choices"]) == 2
    assert [len(each.requests) for each in fleet] == [2, 1]


def test_the_router_reads_no_weights_and_answers_to_its_served_names(stage, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    Path(folder, "model.safetensors").symlink_to("on another host")
    names = ["chat", "org/alias"]
    router = stage.router(stage.worker("decode"), model=str(folder), served_model_name=names)
    assert [card["id"] for card in router.http.get("/v1/models").json()["data"]] == names
    assert {router.complete("a", model=name)["model"] for name in names} == {"chat"}
    refused = router.http.post("/v1/completions", json={"prompt": "a", "model": str(folder)})
    assert refused.status_code == 404
