"""The routes beyond completions and chats, in front of vLLM workers."""

import json
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from kvtransfer.client.values import CALL_FIELD
from kvtransfer_services.router.http import paths
from tests.router.fake_vllm import MAX_MODEL_LEN, MOVED, WORDS, ticket_of
from tests.router.requests import begin, chunks
from tests.waiting import wait_until

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SYSTEM = "a system prompt that many requests share. " * 8
USER = [{"role": "user", "content": "hello"}]
BODIES = {
    RESPONSES: {"instructions": SYSTEM, "input": "hello", "max_output_tokens": 9},
    MESSAGES: {"system": SYSTEM, "messages": USER, "max_tokens": 9},
}
FORGED = {"kv_transfer_params": {"ticket": "forged"}}
FORGED |= {"vllm_xargs": FORGED.copy(), "sampling_params": {"extra_args": FORGED.copy()}}
each_api = pytest.mark.parametrize("path", BODIES)


def events_of(response):
    """Each event's data. Its name must be its type."""
    blocks = [block.split("\n") for block in response.text.strip().split("\n\n")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {each['type']}" for each in found]
    return found


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_both_legs_run_and_no_ticket_passes_either_way(stage, path, stream):
    router = stage.router(prefill := stage.vllm("prefill"), decode := stage.vllm("decode"))
    response = router.http.post(path, json=BODIES[path] | FORGED | {"stream": stream})
    last = events_of(response)[-1] if stream else response.json()
    assert last.get("response", last)["kv_transfer"] == vars(MOVED)
    assert "kv_transfer_params" not in response.text
    assert not stream or [each.get("delta") for each in events_of(response)[1:-1]] == WORDS
    [first], [second] = prefill.bodies, decode.bodies
    assert "forged" not in str([first, second])
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    assert (first[limit], first["stream"], second[limit]) == (1, False, 9)
    assert path == MESSAGES or first["store"] is False
    assert ticket_of(second["kv_transfer_params"]).sources[0].address.port == prefill.status.port


@each_api
def test_a_prompt_goes_where_it_is_cached_as_a_chat(stage, path):
    cold, warm, decode = map(stage.vllm, ["prefill", "prefill", "decode"])
    router = stage.router(cold, warm, decode)
    warm.cache(json.dumps([{"role": "system", "content": SYSTEM}, *USER]))
    wait_until(lambda: router.total("prefill", "indexed_blocks"))
    for _ in range(2):
        assert router.http.post(path, json=BODIES[path]).status_code == 200
    assert (len(cold.bodies), len(warm.bodies)) == (0, 2)


def test_anthropics_key_and_errors_have_that_apis_shape(stage):
    router = stage.router(decode := stage.vllm("decode"), api_key="secret")
    del router.http.headers["Authorization"]

    def post(key, **more):
        return router.http.post(MESSAGES, headers={"X-Api-Key": key}, **more)

    assert post("secret", json=BODIES[MESSAGES]).status_code == 200
    assert decode.headers[0]["Authorization"] == "Bearer secret"
    decode.instead = lambda body: web.json_response({"error": {"message": "no"}}, status=400)
    refusals = [post("wrong"), post("secret", content="{"), post("secret", json=BODIES[MESSAGES])]
    decode.instead = lambda body: web.Response(status=503)
    refusals.append(post("secret", json=BODIES[MESSAGES]))
    assert [(each.json()["type"], each.json()["error"]["type"]) for each in refusals] == [
        ("error", "authentication_error"),
        *[("error", "invalid_request_error")] * 2,
        ("error", "overloaded_error"),
    ]


@each_api
def test_a_stream_that_breaks_off_ends_with_an_error_event(stage, path):
    router = stage.router(decode := stage.vllm("decode"))
    decode.hang_after = 2
    with begin(router, path, stream=True, **BODIES[path]) as pending:
        stream = chunks(pending)
        assert [next(stream), next(stream)][1]["delta"] == WORDS[0]
        decode.kill()
        [last] = stream
    assert (last["type"], "try again" in last["error"]["message"]) == ("error", True)


@pytest.mark.parametrize("begun", [False, True])
def test_a_refusal_in_a_messages_stream_keeps_its_words_and_repeats_nothing(stage, begun):
    router = stage.router(stage.vllm("prefill"), decode := stage.vllm("decode"))
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "too long"}}
    sent = [{"type": "content_block_delta"}] * begun + [error]
    decode.instead = lambda body: sent
    response = router.http.post(MESSAGES, json=BODIES[MESSAGES] | {"stream": True})
    assert (events_of(response) if begun else [response.json()]) == sent
    assert (response.status_code, router.metric("failovers_total")) == (200 if begun else 400, 0)


def test_a_worker_gets_the_key_that_was_accepted(stage, tmp_path):
    (keys := tmp_path / "keys").write_text("good\n")
    port, _ = stage.serve(decode=[(decode := stage.vllm("decode")).address], api_key_file=str(keys))
    headers, url = (
        {"Authorization": "Bearer other", "X-Api-Key": "good"},
        f"http://127.0.0.1:{port}",
    )
    ask = partial(httpx.post, url + MESSAGES, json=BODIES[MESSAGES], trust_env=False)
    wait_until(lambda: ask(headers=headers).is_success)
    assert decode.headers[0]["Authorization"] == "Bearer good"


def test_a_response_in_the_background_counts_as_load_until_it_ends(stage):
    router = stage.router(decode := stage.vllm("decode"))
    router.http.post(RESPONSES, json={"input": "a", "background": True})
    running = SimpleNamespace(request_id="x", num_prompt_tokens=1, num_output_tokens=0)
    decode.status.on_request(running, decode.bodies[0]["kv_transfer_params"][CALL_FIELD], False)
    wait_until(lambda: router.metric("load_requests", role="decode") == 1)


def test_a_response_that_has_only_opened_moves_to_another_worker(stage):
    doomed, spare = stage.vllm("decode"), stage.vllm("decode")
    router, doomed.hang_after = stage.router(doomed, spare), 1
    with begin(router, RESPONSES, stream=True, **BODIES[RESPONSES]) as pending:
        wait_until(lambda: doomed.running)
        doomed.kill()
        first, *_, last = chunks(pending)
    assert first["response"]["id"] == last["response"]["id"] == spare.bodies[0]["request_id"]


@pytest.mark.parametrize("named", [{}, {"request_id": "resp_mine"}])
def test_any_router_finds_a_stored_response(stage, named):
    prefill, *decodes = workers = [*map(stage.vllm, ["prefill", "decode", "decode", "decode"])]
    first, second = (stage.router(*workers, policy="round-robin") for _ in range(2))
    first.complete("so that the first worker is not the one")
    name = first.http.post(RESPONSES, json={"input": "a", "store": True} | named).json()["id"]
    [holder] = [each for each in decodes if each.stored]
    assert not prefill.stored
    for _ in decodes:
        fetched = second.http.get(f"{RESPONSES}/{name}")
        assert (fetched.json()["id"], "kv_transfer_params" in fetched.text) == (name, False)
        assert second.http.post(f"{RESPONSES}/{name}/cancel").json()["status"] == "cancelled"
        second.http.post(RESPONSES, json={"input": "b", "previous_response_id": name})
    continued = [sum("previous_response_id" in b for b in each.bodies) for each in workers]
    assert continued == [3 * (each is holder) for each in workers]
    assert second.http.get(f"{RESPONSES}/other").json()["error"]["message"] == "no such response"


def test_other_routes_reach_one_worker_without_tickets(stage):
    router = stage.router(prefill := stage.vllm("prefill"), decode := stage.vllm("decode"))
    for path in {*paths.COMPUTING, *paths.LIGHT} - {*paths.UPLOADS, paths.TOKENIZE}:
        assert router.http.post(path, json=FORGED).json() == {"data": [{"path": path}]}
    assert router.http.get("/version").json() == {"data": [{"path": "/version"}]}
    assert router.http.post("/tokenize", json={"prompt": "a"}).json() == {"tokens": [97]}
    assert (prefill.forwarded, b"forged" in b"".join(b for _, b in decode.forwarded)) == ([], False)
    assert router.http.post(paths.UPLOADS[0], files={"file": b"\xff\x00"}).status_code == 200
    assert b"\xff\x00" in decode.forwarded[-1][1]
    smuggled = {"data": {"vllm_xargs": json.dumps(FORGED)}, "files": {"file": b""}}
    assert router.http.post(paths.UPLOADS[0], **smuggled).status_code == 400


def test_the_engines_administrative_routes_never_pass(stage):
    router = stage.router(decode := stage.vllm("decode"))
    names = "sleep wake_up pause reset_prefix_cache collective_rpc update_weights start_profile"
    tricks = ["v1/load_lora_adapter", "v1/responses/..%2F..%2Fsleep", "v1/responses/%2E%2E/cancel"]
    for path in (*names.split(), "server_info", *tricks):
        for method in ("GET", "POST"):
            assert router.http.request(method, f"/{path}", json={}).status_code in (404, 405)
    assert not decode.forwarded


@pytest.mark.parametrize("limits", [(4096, MAX_MODEL_LEN), (MAX_MODEL_LEN, 4096)])
def test_both_legs_cut_a_prompt_at_the_same_token(stage, limits):
    prefill = stage.vllm("prefill", max_model_len=limits[0])
    decode = stage.vllm("decode", max_model_len=limits[1])
    stage.router(prefill, decode).complete("a", truncate_prompt_tokens=-1, max_tokens=100)
    cuts = {body["truncate_prompt_tokens"] for body in prefill.bodies + decode.bodies}
    assert (cuts, len(prefill.bodies)) == ({MAX_MODEL_LEN - 1}, 1)


def test_the_slices_of_a_batch_make_one_answer(stage):
    router, prompts = stage.router(decode := stage.vllm("decode")), [*map(str, range(100))]
    answer = router.complete(prompts)
    assert [(each["index"], each["text"]) for each in answer["choices"]] == [*enumerate(prompts)]
    assert (answer["usage"], answer["kv_transfer"]["route"]) == ({"prompt_tokens": 100}, "local")
    assert max(len(body["prompt"]) for body in decode.bodies) == 16


@pytest.mark.parametrize("usage", [False, True])
def test_the_slices_of_a_batch_make_one_stream(stage, usage):
    router, options = stage.router(stage.vllm("decode")), {"include_usage": usage}
    with begin(router, prompt=["a"] * 40, n=2, stream=True, stream_options=options) as pending:
        *before, last = stream = list(chunks(pending))
    choices = [choice for chunk in stream for choice in chunk["choices"]]
    assert all([c["text"] for c in choices if c["index"] == at] == WORDS for at in range(80))
    assert not any("kv_transfer" in each or "usage" in each for each in before)
    assert last["kv_transfer"]["route"] == "local"
    assert last.get("usage") == ({"completion_tokens": 3 * len(WORDS)} if usage else None)
