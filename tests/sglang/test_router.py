"""Real SGLang workers behind our router. The last test kills the shared prefill worker."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.checkpoints import SMOLLM2, random_prompt, reference_tokens
from tests.router.requests import begin, chunks, read, tokens_of
from tests.sglang.instances import CHUNK, GREEDY, check_answer, routed
from tests.vllm import gated
from tests.vllm.instances import address_of
from tests.waiting import wait_until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]


@pytest.fixture
def router(fleet):
    """Afterwards, no worker has a page in use."""
    with routed(fleet.prefill, fleet.decode, "--peer-timeout", 60) as router:
        yield router
        wait_until(lambda: not any(worker["requests"] for worker in router.workers()))
    fleet.prefill.wait_idle()
    fleet.decode.wait_idle()


def test_a_stream_ends_with_its_transfer(fleet, router):
    prompt = random_prompt(70, "stream")
    with begin(router, prompt=prompt, stream=True, **GREEDY) as pending:
        answer = list(chunks(pending))
    assert tokens_of(answer) == reference_tokens(fleet.model, prompt, 12)
    assert answer[-1]["kv_transfer"]["tokens"] == 70


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_disaggregated_and_a_message_is_refused_by_name(fleet, router, stream):
    if fleet.model != SMOLLM2:
        pytest.skip("it has no chat template")
    body = {"input": f"What is a lighthouse, {stream}?", "temperature": 0, "max_output_tokens": 8}
    body["model"], pulled = SMOLLM2, router.total("decode", "tokens_pulled")
    text = router.http.post("/v1/responses", json=body | {"stream": stream}).text
    answer = json.loads(text.rpartition("\ndata: ")[2])
    answer = answer.get("response", answer)
    moved = router.total("decode", "tokens_pulled") - pulled
    alone = fleet.alone.http.post("/v1/responses", json=body).json()
    assert answer["output"][0]["content"][0]["text"] == alone["output"][0]["content"][0]["text"]
    assert "bootstrap" not in text
    assert moved == answer["usage"]["input_tokens"]
    message = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    refused = router.http.post("/v1/messages", json=message)
    assert (refused.status_code, "/v1/messages" in refused.text) == (400, True)


def test_each_prompt_of_a_batch_is_transferred(fleet, router):
    prompts = [random_prompt(length, "batch") for length in (20, 30)]
    answer = router.complete(prompts, **GREEDY)
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        assert choice["token_ids"] == reference_tokens(fleet.model, prompt, 12)
    assert answer["kv_transfer"]["tokens"] == 50


@pytest.mark.parametrize("fields", [{"prompt": [1] * 2000}, {"top_p": 7}], ids=["long", "top_p"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_sglangs_own(fleet, router, fields, stream):
    body = {"prompt": "Hello", "stream": stream} | fields
    ours, theirs = (
        router.http.post("/v1/completions", json=body),
        fleet.alone.post(**body | {"stream": False}),
    )
    assert ours.status_code == theirs.status_code == 400
    assert ours.json() == theirs.json()
    assert router.metric("failovers_total") == 0


def test_a_refusal_that_quotes_the_body_shows_no_room(router):
    response = router.http.post("/v1/completions", json={"max_tokens": 1})
    assert response.status_code == 400 and "Field required" in response.text
    assert "bootstrap" not in response.text


def test_an_instance_without_a_role_is_refused(fleet):
    with routed(fleet.prefill, fleet.decode, "--decode", address_of(fleet.alone)) as router:
        assert sorted(router.states()) == ["incompatible", "ready", "ready"]
        assert "--disaggregation-mode" in router.program.output


def test_a_client_cannot_name_another_prompts_room(fleet, router):
    room, prompt = fleet.prefill.room(), random_prompt(40, "guest")
    with ThreadPoolExecutor(1) as client:
        client.submit(fleet.prefill.generate, random_prompt(40, "host"), **room)
        wait_until(lambda: fleet.prefill.info().leases)
        assert check_answer(fleet.model, prompt, router.complete(prompt, **GREEDY, **room)) == 40


@pytest.mark.parametrize("stream", [False, True])
def test_an_expired_lease_costs_a_retry_and_no_token(fleet, router, stream):
    prompt, outcome = random_prompt(40, f"late {stream}"), {"outcome": "expired"}
    before = fleet.prefill.metric("kvtransfer_offers_total", **outcome)
    family = psutil.Process(fleet.decode.process.pid).children(recursive=True)
    [scheduler] = [each for each in family if "scheduler" in " ".join(each.cmdline())]
    scheduler.suspend()
    with begin(router, prompt=prompt, stream=stream, **GREEDY) as pending:
        try:
            wait_until(lambda: fleet.prefill.metric("kvtransfer_offers_total", **outcome) > before)
        finally:
            scheduler.resume()
        answer = list(chunks(pending)) if stream else [read(pending)]
    assert tokens_of(answer) == reference_tokens(fleet.model, prompt, 12)
    assert answer[-1]["kv_transfer"]["route"] == "disaggregated"
    assert router.metric("failovers_total", role="decode") == 1


@contextmanager
def held(fleet, router, prompt, before=CHUNK):
    """Gives a request that prefill holds between two chunks, and a function that lets it go on."""
    with ExitStack() as gate:
        reached = gate.enter_context(gated.closed(fleet.gate, f"before {before}"))
        with begin(router, prompt=prompt, **GREEDY) as pending:
            reached()
            wait_until(lambda: fleet.decode.info().blocks_in_use)
            yield pending, gate.close


def test_an_abort_on_prefill_costs_a_retry_and_no_token(fleet, router):
    prompt = random_prompt(4 * CHUNK, "aborted")
    with held(fleet, router, prompt) as (pending, go_on):
        fleet.prefill.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
        go_on()
        assert check_answer(fleet.model, prompt, read(pending)) == len(prompt)
    assert router.metric("failovers_total", role="decode") == 1


def test_a_client_that_leaves_between_chunks_frees_both_workers(fleet, router):
    before = fleet.decode.metric("generation_tokens_total")
    with held(fleet, router, random_prompt(4 * CHUNK, "gone")) as (pending, _):
        pending.close()
        fleet.decode.wait_idle()
        assert not fleet.prefill.info().leases
    assert fleet.decode.metric("generation_tokens_total") - before < GREEDY["max_tokens"]


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_another_prefill_takes_over_between_chunks(fleet, fault):
    """Its radix cache draws the prompt to the SGLang worker first."""
    prompt = random_prompt(8 * CHUNK, fault)
    with routed(fleet.prefill, fleet.decode) as router:
        router.complete(prompt[: 6 * CHUNK], max_tokens=1)
    with routed(fleet.prefill, fleet.decode, "--prefill", address_of(fleet.vllm)) as router:
        wait_until(lambda: router.workers()[0]["indexed_blocks"])
        with held(fleet, router, prompt, 7 * CHUNK) as (pending, _), ExitStack() as stack:
            stack.enter_context(
                fleet.prefill.frozen()
            ) if fault == "frozen" else fleet.prefill.kill()
            assert check_answer(fleet.model, prompt, read(pending)) == len(prompt)
            fleet.decode.wait_idle()
            wait_until(lambda: router.states() == ["unreachable", "ready", "ready"])
        if fault == "frozen":
            wait_until(lambda: router.states() == ["ready"] * 3, 60)
            fleet.prefill.wait_idle()
