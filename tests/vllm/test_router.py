"""Real vLLM workers behind our router. The last tests freeze and kill a shared prefill worker."""

import importlib
import json
from contextlib import ExitStack

import psutil
import pytest
import torch

from tests.checkpoints import SMOLLM2, random_prompt, reference_tokens
from tests.router.requests import begin, chunks, tokens_of
from tests.vllm.instances import routing
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

B = 128
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
PULLED = "kvtransfer_pull_tokens_total"
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}}
]


@pytest.fixture(scope="module")
def router(smol):
    with routing(SMOLLM2, *smol) as router:
        yield router


def words(seed, count=300):
    return f"{seed}: " + "The keeper climbed the stairs and lit the lamp. " * (count // 10)


def served_right(router, decode, prompt):
    """Returns `kv_transfer`, once the tokens have proved to be those of a warm single instance."""
    answer = router.complete(prompt, **GREEDY)
    salt = {"cache_salt": "alone"}  # Or its cache would hold the very KV that is on trial.
    assert answer["choices"][0]["token_ids"] == decode.warm(prompt, **salt)
    assert "kv_transfer_params" not in answer
    return answer["kv_transfer"]


def test_smollm2_equals_a_warm_single_instance(router, smol):
    before = smol[1].metric(PULLED)
    moved = served_right(router, smol[1], random_prompt(2 * B + 1, seed=901))
    assert (moved["route"], moved["tokens"]) == ("disaggregated", 2 * B)
    assert moved["bytes"] == 2 * B * 30 * 2 * 3 * 64 * 2
    wait_until(lambda: smol[1].metric(PULLED) == before + 2 * B)
    smol[0].wait_idle()


def test_an_mla_model_without_a_tokenizer_in_the_router_equals_transformers(mla):
    (prefill, decode), prompt = mla, random_prompt(B + 1, seed=902)
    before = decode.metric(PULLED)
    with routing(prefill.model, prefill, decode) as router:
        answer = router.complete(prompt, **GREEDY)
    tokens = answer["choices"][0]["token_ids"]
    assert tokens == decode.warm(prompt, cache_salt="alone")
    assert tokens == reference_tokens(prefill.model, prompt, len(tokens))
    assert (answer["kv_transfer"]["route"], answer["kv_transfer"]["tokens"]) == ("disaggregated", B)
    wait_until(lambda: decode.metric(PULLED) == before + B)


def test_another_dtype_is_refused_by_name_before_any_traffic(smol, half):
    opaque = ""
    if torch.cpu._is_amx_tile_supported():  # Its bfloat16 pages are named by their whole order.
        opaque = f" auto by heads in vLLM {importlib.import_module('vllm').__version__}"
    with routing(SMOLLM2, smol[0], half) as router:
        assert router.states() == ["incompatible", "ready"]
        assert router.http.get("/ready").status_code == 503
        for told in (router.workers()[0]["reason"], router.program.output):
            assert f"bfloat16{opaque} at the source and float16 at the destination" in told


def test_a_stream_with_min_tokens_and_no_max_tokens_is_transferred(router, smol):
    prompt = random_prompt(B + 1, seed=903)
    fields = {"prompt": prompt, "temperature": 0, "min_tokens": 16, "model": "smol"}
    with begin(router, stream=True, stream_options={"include_usage": True}, **fields) as pending:
        *answer, last = chunks(pending)
    alone = {"min_tokens": 16, "max_tokens": 16, "ignore_eos": False, "cache_salt": "alone"}
    smol[1].complete(prompt, **alone)
    assert tokens_of(answer) == smol[1].complete(prompt, **alone)["choices"][0]["token_ids"]
    assert (last["kv_transfer"]["route"], last["kv_transfer"]["tokens"]) == ("disaggregated", B)
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_samples_share_one_transfer(router):
    answer = router.complete(random_prompt(B + 1, seed=904), n=2, temperature=1, max_tokens=4)
    assert len(answer["choices"]) == 2
    assert (answer["kv_transfer"]["route"], answer["kv_transfer"]["tokens"]) == ("disaggregated", B)


@pytest.mark.parametrize("asks", ["a named tool", "any tool", "a schema"])
def test_tools_and_structured_output_pass_through(router, asks):
    fields = {
        "a named tool": {
            "tools": TOOLS,
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
        },
        "any tool": {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        "a schema": {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "w", "schema": WEATHER},
            }
        },
    }[asks]
    chat = {"messages": [{"role": "user", "content": words(asks, 60) + "How is it in Oslo?"}]}
    chat |= {"temperature": 0, "max_completion_tokens": 128}
    answer = router.http.post("/v1/chat/completions", json=chat | fields).json()
    assert answer["kv_transfer"]["route"] == "disaggregated", answer
    message = answer["choices"][0]["message"]
    text = (
        message["tool_calls"][0]["function"]["arguments"]
        if "tools" in fields
        else message["content"]
    )
    assert json.loads(text) in ({"city": "Oslo"}, {"city": "Paris"})


@pytest.mark.parametrize(
    "fields",
    [{"model": SMOLLM2}, {"min_tokens": 17}, {"stream_options": {"include_usage": True}}],
    ids=["by both", "by decode", "quoting the body"],
)
def test_a_refusal_is_vllms_own_and_frees_prefill_at_once(router, smol, fields):
    body = {"prompt": words(fields, 60)} | fields
    ours, theirs = (each.http.post("/v1/completions", json=body) for each in (router, smol[1]))
    assert 400 <= ours.status_code == theirs.status_code < 500
    assert ours.json()["error"]["message"][:60] == theirs.json()["error"]["message"][:60]
    assert "ticket" not in ours.text
    smol[0].wait_idle()


def test_the_served_name_is_listed(router):
    assert [card["id"] for card in router.http.get("/v1/models").json()["data"]] == ["smol"]


def test_a_clients_own_parameters_reach_no_worker(router, smol):
    forged = {"do_remote_decode": True}
    for fields in ({"kv_transfer_params": forged}, {"vllm_xargs": {"kv_transfer_params": "x"}}):
        assert "ticket" not in str(router.complete("Hello", max_tokens=1, **fields))
        assert router.total("decode", "leases") == 0


def test_cache_events_keep_a_cached_chat_on_decode(router, smol):
    """The first turn goes straight to vLLM, so only its events can have told the router."""
    chat = {"messages": [{"role": "user", "content": words("events", 500)}], "max_tokens": 1}
    chat |= {"cache_salt": "events", "return_token_ids": True}
    with routing(SMOLLM2, *smol, "--min-remote-tokens", B + 1) as router:
        first = smol[1].http.post("/v1/chat/completions", json=chat).json()
        cached = len(first["prompt_token_ids"]) // B * B
        with routing(SMOLLM2, *smol, "--min-remote-tokens", B + 1) as latecomer:
            for each in (router, latecomer):
                answer = each.http.post("/v1/chat/completions", json=chat).json()
                assert answer["kv_transfer"]["route"] == "local"
                assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached > B
        other = router.http.post("/v1/chat/completions", json=chat | {"cache_salt": "other"}).json()
        assert other["kv_transfer"]["route"] == "disaggregated"


def test_a_disconnect_stops_the_generation(router, smol):
    before = smol[1].metric("generation_tokens_total")
    with begin(
        router, prompt=words("gone", 60), stream=True, max_tokens=1500, ignore_eos=True
    ) as pending:
        next(chunks(pending))
    for instance in smol:
        instance.wait_idle()
    assert smol[1].metric("generation_tokens_total") - before < 500


@pytest.mark.parametrize("part", ["the API", "the engine"])
def test_a_frozen_prefill_costs_a_wait_and_no_token(router, smol, part):
    prefill, decode = smol
    api = psutil.Process(prefill.process.pid)
    frozen = [api] if part == "the API" else api.children(recursive=True)
    failovers = router.metric("failovers_total", role="prefill")
    with ExitStack() as stack:
        for process in frozen:
            process.suspend()
            stack.callback(process.resume)
        stack.callback(setattr, router.http, "timeout", router.http.timeout)
        router.http.timeout = 40  # Against a hang. Its 8 s share the cores with much else.
        prompt = random_prompt(B + 1, seed=905 + len(part))
        assert served_right(router, decode, prompt)["route"] == "local"
        assert router.metric("failovers_total", role="prefill") == failovers + 1
        assert router.states() == ["unreachable", "ready"]
    wait_until(lambda: router.states() == ["ready", "ready"], 60)
    prefill.wait_idle()


def test_a_prefill_that_is_killed_under_a_request_costs_no_token(router, smol):
    (prefill, decode), prompt = smol, random_prompt(B + 1, seed=920)
    long = random_prompt(1900, seed=921)
    with begin(router, prompt=long, **GREEDY) as pending:
        wait_until(lambda: router.total("prefill", "blocks_in_use"))
        prefill.kill()
        assert json.load(pending.getresponse())["kv_transfer"]["route"] != "disaggregated"
    assert served_right(router, decode, prompt)["route"] == "local"
    assert router.states() == ["unreachable", "ready"]
    decode.wait_idle()
