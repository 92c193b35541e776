"""The makers' own clients hold conversations with real vLLM workers, through our router."""

from contextlib import contextmanager

import pytest

from tests.checkpoints import SMOLLM2, random_prompt
from tests.vllm.instances import Instance, routing, started
from tests.vllm.test_router import PULLED, TOOLS, WEATHER, B, words
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

KEY = "a-key"
each_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def router(smol):
    with routing(SMOLLM2, *smol, "--min-remote-tokens", 0) as router:
        yield router


@pytest.fixture
def gpt(router):
    import openai

    with openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(router):
    import anthropic

    with anthropic.Anthropic(base_url=router.url, api_key=KEY, max_retries=0) as client:
        yield client


@contextmanager
def pulling(decode, least=B):
    """The engine's own counter must show that it pulled so many tokens."""
    before = decode.metric(PULLED)
    yield
    wait_until(lambda: decode.metric(PULLED) >= before + least)


def user(seed):
    return {"role": "user", "content": words(seed, 130) + "How is it in Oslo?"}


@each_way
def test_a_conversation_of_chats(gpt, smol, stream):
    def turn(**more):
        asked = {"model": "smol", "messages": turns, "temperature": 0} | more
        with pulling(smol[1]):
            if not stream:
                return gpt.chat.completions.create(**asked).choices[0].message
            with gpt.chat.completions.stream(**asked) as events:
                return events.get_final_completion().choices[0].message

    turns, tool = [user(f"chat {stream}")], {"type": "function", "function": {"name": "weather"}}
    turns += [{"role": "assistant", "content": turn(max_tokens=64, stop=" ").content}, user(1)]
    [call] = turn(tools=TOOLS, tool_choice=tool, max_tokens=64).tool_calls
    assert call.function.name == "weather"
    made = {"id": call.id, "function": {"name": "weather", "arguments": call.function.arguments}}
    turns += [{"role": "assistant", "content": "", "tool_calls": [tool | made]}]
    turns += [{"role": "tool", "tool_call_id": call.id, "content": words("rain", 130)}]
    assert turn(max_tokens=64, stop=" ").content is not None


@each_way
def test_a_conversation_of_responses(gpt, smol, stream):
    def turn(limit=8, **more):
        asked = {"model": "smol", "input": turns, "temperature": 0, "max_output_tokens": limit}
        with pulling(smol[1]):
            answer = gpt.responses.create(stream=stream, **asked, **more)
            answer = list(answer)[-1].response if stream else answer
        assert answer.kv_transfer["route"] == "disaggregated"
        assert "ticket" not in answer.model_dump_json()
        return answer

    turns = [user(f"response {stream}")]
    turns += [{"role": "assistant", "content": turn().output_text}, user(2)]
    tool = {"type": "function", "name": "weather"}
    [call] = turn(64, tools=[tool | TOOLS[0]["function"]], tool_choice=tool).output
    assert (call.type, call.name) == ("function_call", "weather")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": words("rain", 130)}
    turns += [call, result]
    last = turn()
    assert last.output_text
    assert gpt.responses.retrieve(last.id).output_text == last.output_text
    onward = gpt.responses.create(previous_response_id=last.id, input="And?", max_output_tokens=2)
    assert onward.usage.input_tokens > last.usage.input_tokens


def test_a_response_in_the_background_is_cancelled(gpt, smol):
    endless = {"max_output_tokens": 1500, "extra_body": {"ignore_eos": True}}
    begun = gpt.responses.create(input="Count.", background=True, **endless)
    wait_until(lambda: smol[1].metric("num_requests_running"))
    assert gpt.responses.cancel(begun.id).status == "cancelled"
    assert gpt.responses.retrieve(begun.id).status == "cancelled"
    smol[1].wait_idle()


@each_way
def test_a_conversation_of_messages(claude, smol, stream):
    def turn(limit=8, **more):
        asked = {"model": "smol", "messages": turns, "system": "Be brief."} | more
        counted = claude.messages.count_tokens(**asked).input_tokens
        asked |= {"max_tokens": limit, "extra_body": {"temperature": 0}}
        with pulling(smol[1]):
            if stream:
                with claude.messages.stream(**asked) as events:
                    answer = events.get_final_message()
            else:
                answer = claude.messages.create(**asked)
        assert answer.usage.input_tokens + (answer.usage.cache_read_input_tokens or 0) <= counted
        assert "ticket" not in answer.model_dump_json()
        return answer

    turns = [user(f"message {stream}")]
    turns += [{"role": "assistant", "content": turn().content[0].text}, user(3)]
    tools = [{"name": "weather", "input_schema": WEATHER, "strict": True}]
    *_, call = turn(64, tools=tools, tool_choice={"type": "tool", "name": "weather"}).content
    assert (call.type, call.name, list(call.input)) == ("tool_use", "weather", ["city"])
    made = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": words("rain", 130)}
    turns += [{"role": "assistant", "content": [made]}, {"role": "user", "content": [result]}]
    assert turn().content[0].text


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_each_api_says_what_a_warm_instance_says_and_is_estimated_right(router, smol, path):
    system, turn = words(path, 2 * B), {"role": "user", "content": "Where?"}
    body = {"system": system, "messages": [turn], "max_tokens": 8}
    if path == "/v1/responses":
        body = {"instructions": system, "input": [turn], "max_output_tokens": 8}
    body |= {"model": "smol", "temperature": 0}

    def said(server, salt):
        answer = server.http.post(path, json=body | {"cache_salt": salt}).json()
        return (answer["output"][0] if "output" in answer else answer)["content"][0]["text"], answer

    text, answer = said(router, "routed")
    assert answer["kv_transfer"]["route"] == "disaggregated"
    assert text == [said(smol[1], "alone")[0] for _ in range(2)][1]
    with routing(SMOLLM2, *smol, "--min-remote-tokens", B + 1) as choosy:
        assert said(choosy, "alone")[1]["kv_transfer"]["route"] == "local"


def test_a_prompt_that_is_cut_to_fit_is_handed_over(router):
    answer = router.complete(random_prompt(2100, seed=930), truncate_prompt_tokens=-1, max_tokens=9)
    assert answer["kv_transfer"]["route"] == "disaggregated"
    assert answer["kv_transfer"]["tokens"] >= answer["usage"]["prompt_tokens"] - B


def test_tokens_pass_and_administration_does_not(router):
    tokens = router.http.post("/tokenize", json={"prompt": "a lamp"}).json()["tokens"]
    assert router.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == "a lamp"
    assert router.http.post("/v1/load_lora_adapter", json={}).status_code == 404


def test_data_parallel_engines_behind_one_url_keep_their_own_prompts(gqa):
    both = Instance(gqa, "kv_producer", "--data-parallel-size", 2, "--api-server-count", 1)
    with started(both, Instance(gqa, "kv_consumer")) as pair, routing(gqa, *pair) as router:
        wait_until(lambda: router.states() == ["ready"] * 3)
        prompts = [random_prompt(2 * B + 1, seed) for seed in (940, 941)]
        for turn, tail in enumerate(([], random_prompt(3 * B, 942))):
            for prompt in prompts[:: -1 if turn else 1]:
                answer = router.complete(prompt + tail, max_tokens=1)
                assert answer["kv_transfer"]["route"] == "disaggregated"
        for engine in "01":
            wait_until(lambda: both.metric("prefix_cache_hits_total", engine=engine) == 2 * B)  # noqa: B023
