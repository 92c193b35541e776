"""The OpenAI API, as the official client sees it."""

import json

import pytest

from kvtransfer import Trust
from kvtransfer.client import Sampling
from tests.router.fakes import BYTES_PER_TOKEN, EOS, MAX_MODEL_LEN

HELLO = [{"role": "user", "content": "Hello"}]
UNICODE = "naïve 你好 🦙🧑‍🚀\u2028end"


def test_a_completion_has_its_text_usage_and_transfer(client, model, reference):
    tokens = reference.encode("one two three")
    answer = client.completions.create(
        model=model, prompt="one two three", extra_body={"return_token_ids": True}
    )
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == ("one two three", "stop")
    assert choice.token_ids == [*tokens, EOS]
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 4, 7)
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert answer.kv_transfer == {
        "route": "disaggregated",
        "transport": "zmq",
        "tokens": 2,
        "bytes": 2 * BYTES_PER_TOKEN,
        "seconds": 0.5,
    }


def test_a_chat_goes_through_the_template(client, model, decode, reference, openai):
    decode.script = reference.encode("Hi there")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    answer = client.chat.completions.create(
        model=model,
        messages=[{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}],
    )
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a\nb"}]
    expected = reference.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    assert list(decode.requests[0].prompt.tokens) == expected
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert answer.choices[0].message.content == "Hi there"

    again = [*plain, answer.choices[0].message.model_dump(), *HELLO]
    assert client.chat.completions.create(model=model, messages=again).choices


@pytest.mark.parametrize("usage", [False, True])
def test_a_chat_stream_ends_with_the_transfer(client, model, decode, reference, openai, usage):
    decode.script = reference.encode(UNICODE)
    chunks = list(
        client.chat.completions.create(
            model=model, messages=HELLO, stream=True, stream_options={"include_usage": usage}
        )
    )
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(choice.delta.content for choice in choices) == UNICODE
    assert [choice.delta.role for choice in choices] == ["assistant", *[None] * len(decode.script)]
    assert [choice.finish_reason for choice in choices] == [*[None] * len(decode.script), "stop"]
    assert [chunk for chunk in chunks if hasattr(chunk, "kv_transfer")] == [chunks[-1]]
    counted = [(c.choices, c.usage.completion_tokens) for c in chunks if c.usage]
    assert counted == ([([], len(decode.script) + 1)] if usage else [])


def test_a_stream_is_server_sent_events(router):
    body = {"prompt": UNICODE, "max_tokens": 99, "stream": True}
    response = router.http.post("/v1/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = (line.removeprefix("data: ") for line in response.text.splitlines() if line)
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == UNICODE
    assert done == "[DONE]"


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_each_sample_of_each_prompt_is_a_choice(client, model, decode, reference, as_ids, stream):
    texts = ["red fish", "blue fish too"]
    prompt = [reference.encode(text) for text in texts] if as_ids else texts
    answer = client.completions.create(
        model=model, prompt=prompt, n=2, stream=stream, stream_options={"include_usage": True}
    )
    chunks, written = list(answer) if stream else [answer], [""] * 4
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        written[choice.index] += choice.text
    assert written == [texts[0], texts[0], texts[1], texts[1]]
    assert [request.n for request in decode.requests] == [2, 2]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (5, 14)
    assert chunks[-1].kv_transfer["tokens"] == 1 + 2


def test_more_choices_than_run_at_once(router):
    prompts = [[token] for token in range(100, 200)]
    choices = router.complete(prompts, max_tokens=1)["choices"]
    assert [choice["token_ids"] for choice in choices] == prompts


def test_every_sampling_field_reaches_the_workers(router, prefill, decode):
    fields = {"min_tokens": 2, "temperature": 0.5, "top_p": 0.25, "top_k": 7, "seed": -3}
    fields |= {"ignore_eos": True, "stop_token_ids": [9], "presence_penalty": 0.5}
    fields |= {"frequency_penalty": -1, "repetition_penalty": 1.5, "logit_bias": {7: -100}}
    router.complete([50, 51], max_completion_tokens=5, max_tokens=9, cache_salt="pepper", **fields)
    assert Sampling.from_proto(decode.requests[0].sampling) == Sampling(max_tokens=5, **fields)
    assert prefill.requests[0].prompt.salt == decode.requests[0].prompt.salt == "pepper"


def test_nulls_and_neutral_values_ask_for_the_defaults(router, decode):
    nulls = dict.fromkeys(["model", "n", "max_tokens", "temperature", "stop", "logprobs", "tools"])
    neutral = {"best_of": 1, "min_p": 0.0, "suffix": "", "echo": False, "top_k": -1}
    router.complete("a", **nulls, **neutral, seed=1)
    assert Sampling.from_proto(decode.requests[0].sampling) == Sampling(
        max_tokens=16, temperature=1, seed=1
    )
    chat = {"messages": HELLO, "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    assert router.http.post("/v1/chat/completions", json=chat).status_code == 200


def test_a_stream_can_count_its_usage_as_it_goes(client, model):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.completions.create(
        model=model, prompt="one two", stream=True, stream_options=options
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_puts_the_prompt_before_each_choice(router, reference, as_ids, max_tokens):
    text = f"a<|im_end|> {UNICODE}"
    prompt = reference.encode(text) if as_ids else text
    answer = router.complete(prompt, echo=True, n=2, max_tokens=max_tokens)
    choices = [(choice["text"], choice["finish_reason"]) for choice in answer["choices"]]
    assert choices == [(text + "a" * max_tokens, "length")] * 2
    assert answer["usage"]["completion_tokens"] == 2 * max_tokens


def test_the_default_length_is_cut_to_what_fits(router, decode):
    [choice] = router.complete([50] * (MAX_MODEL_LEN - 3))["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (3, "length")
    chat = router.http.post("/v1/chat/completions", json={"messages": HELLO}).json()
    assert decode.requests[1].sampling.max_tokens == MAX_MODEL_LEN - chat["usage"]["prompt_tokens"]


def test_a_stop_string_ends_the_choice_and_the_worker(router, decode):
    decode.hang_after = 4
    answer = router.complete("one two three four five", stop="wo thr")
    assert [(c["text"], c["finish_reason"]) for c in answer["choices"]] == [("one t", "stop")]
    assert answer["usage"]["completion_tokens"] == 3


def test_a_stop_string_waits_for_min_tokens(router):
    assert router.complete("a, b, c, d", stop=[","], min_tokens=2)["choices"][0]["text"] == "a, b"


def test_what_only_began_a_stop_string_is_given_back(router):
    assert router.complete("one two", stop=["two three"])["choices"][0]["text"] == "one two"


def test_the_model_is_listed(client, model, openai):
    assert [listed.id for listed in client.models.list()] == [model]
    assert client.models.retrieve(model).id == model
    with pytest.raises(openai.NotFoundError, match="'other' is not served") as refused:
        client.completions.create(model="other", prompt="a")
    assert refused.value.code == "model_not_found"


def test_the_api_key_guards_all_but_the_probes(stage):
    router = stage.router(stage.worker("decode"), api_key="sesame")
    assert router.complete("a")["choices"][0]["text"] == "a"
    for given in (b"", b"Bearer wrong", b"Basic sesame", "Bearer é".encode()):
        router.http.headers = {b"Authorization": given}
        statuses = {"/v1/models": 401, "/cluster": 401, "/health": 200, "/ready": 200}
        statuses |= {"/metrics": 200, "/v1/unknown": 401}
        assert {path: router.http.get(path).status_code for path in statuses} == statuses
        refused = router.http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (401, "invalid_api_key")


def test_only_the_cluster_token_shows_addresses_once_there_is_one(stage, tmp_path, caplog):
    (file := tmp_path / "token").write_text("new-token\nold-token")
    worker = stage.worker("decode", token="new-token")
    router = stage.router(worker, api_key="sesame", trust=Trust(token_file=str(file)))

    def statuses(path):
        bearers = ("none", "sesame", "new-token", "old-token")
        asked = (router.http.get(path, headers={"Authorization": f"Bearer {b}"}) for b in bearers)
        return [response.status_code for response in asked]

    assert statuses("/cluster") == [401, 401, 200, 200]
    assert statuses("/v1/models") == [401, 200, 401, 401]
    for path in ("/health", "/ready", "/metrics", "/openapi.json"):
        assert statuses(path) == [200] * 4
        assert worker.address not in router.http.get(path).text
    file.write_text("new-token")
    assert statuses("/cluster") == [401, 401, 200, 401]
    assert not any(secret in caplog.text for secret in ("sesame", "new-token", "old-token"))


def test_the_openapi_document_describes_the_bodies(router):
    schemas = router.http.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["CompletionRequest"]["required"] == ["prompt"]
