"""Responses, messages and tokens in front of embedded workers, read by the real clients."""

import anthropic
import pytest

MODEL = {"model": None}
TEXT = "one two three"
USER = [{"role": "user", "content": "hello"}]
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


@pytest.fixture
def claude(router):
    with anthropic.Anthropic(base_url=router.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(autouse=True)
def script(decode, tokenizer):
    decode.script = tokenizer.encode(TEXT, 99)


def templated(reference, *messages):
    return reference.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"]


def test_a_conversation_of_responses(client, prefill, reference):
    first = client.responses.create(instructions="Be brief.", input="hello", **MODEL)
    assert (first.output_text, first.status) == (TEXT, "completed")
    assert first.kv_transfer["route"] == "disaggregated"
    turns = [*USER, *first.output, {"role": "user", "content": "more"}]
    with client.responses.stream(input=turns, **MODEL) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
        second = stream.get_final_response()
    assert (len(deltas), "".join(deltas), second.output_text) == (3, TEXT, TEXT)
    expected = [
        templated(reference, {"role": "system", "content": "Be brief."}, *USER),
        templated(reference, *USER, {"role": "assistant", "content": TEXT}, turns[-1]),
    ]
    assert [list(request.prompt.tokens) for request in prefill.requests] == expected
    assert second.usage.input_tokens == len(expected[1])
    cut = client.responses.create(input="a", max_output_tokens=1, **MODEL)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_conversation_of_messages(claude, prefill, reference):
    asked = {"system": "Be brief.", "messages": USER} | MODEL
    first = claude.messages.create(max_tokens=9, **asked)
    assert (first.content[0].text, first.stop_reason) == (TEXT, "end_turn")
    assert first.kv_transfer["route"] == "disaggregated"
    expected = templated(reference, {"role": "system", "content": "Be brief."}, *USER)
    assert list(prefill.requests[0].prompt.tokens) == expected
    assert claude.messages.count_tokens(**asked).input_tokens == len(expected)
    asked["messages"] = [*USER, {"role": "assistant", "content": first.content}, *USER]
    with claude.messages.stream(max_tokens=9, stop_sequences=[" three"], **asked) as stream:
        assert "".join(stream.text_stream) == "one two"
        last = stream.get_final_message()
    assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", " three")


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/responses", {"input": "a", "tools": [{"type": "function"}]}, "tools"),
        ("/v1/responses", {"input": "a", "previous_response_id": "x"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "store": True}, "store"),
        ("/v1/responses", {"input": [{"type": "function_call"}]}, "function_call"),
        ("/v1/responses", {"input": "a", "kv_transfer_params": {"a": 1}}, "kv_transfer_params"),
        ("/v1/messages", {"messages": USER, "max_tokens": 1, "tools": [{}]}, "tools"),
        ("/v1/messages", {"messages": [USER[0] | {"content": [IMAGE]}], "max_tokens": 1}, "image"),
        ("/v1/embeddings", {"input": "a"}, "/v1/embeddings"),
        ("/v1/responses/x/cancel", {}, "store no response"),
    ],
)
def test_what_embedded_workers_lack_is_refused_by_name(router, decode, path, body, named):
    response = router.http.post(path, json=body)
    assert response.status_code in (400, 404)
    assert named in response.json()["error"]["message"]
    assert ("type" in response.json(), decode.requests) == (path == "/v1/messages", [])


def test_tokens_are_the_models_own(router, reference):
    tokens = router.http.post("/tokenize", json={"prompt": "héllo there"}).json()["tokens"]
    assert tokens == reference.encode("héllo there")
    chat = router.http.post("/tokenize", json={"messages": USER}).json()
    assert chat["tokens"] == templated(reference, *USER)
    assert (
        router.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "héllo there"
    )
    assert router.http.post("/detokenize", json={"tokens": [1 << 30]}).status_code == 400
