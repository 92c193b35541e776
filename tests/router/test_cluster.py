"""A router, two prefill and two decode workers as processes, against transformers in float32."""

import asyncio
import signal

import pytest

from tests.checkpoints import random_prompt, reference_logits, reference_tokens
from tests.cluster import Cluster
from tests.router.requests import begin, chunks, tokens_of
from tests.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

TEXT = "naïve 你好 🦙, and more words"
CHAT = [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
LONG = {"max_tokens": 900, "temperature": 0, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def codec(llama):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(llama)


@pytest.fixture(scope="module")
def cluster(llama):
    options = ["--device", "cpu", "--threads", 1, "--num-blocks", 256]
    pair = [[], ["--block-size", 32]]
    with Cluster(llama, options=options, prefill=pair, decode=pair) as cluster:
        yield cluster


@pytest.fixture
def client(openai, cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as client:
        yield client
    cluster.wait_until_idle()


def logprobs(llama, tokens):
    """transformers' logprobs of every token in the place of each of these, from the second on."""
    return reference_logits(llama, tokens)[:-1].log_softmax(-1)


def test_the_async_client_streams_many_chats_over_every_worker(openai, cluster, llama, codec):
    async def chat(client, question):
        messages = [{"role": "user", "content": question}]
        stream = await client.chat.completions.create(
            model=llama,
            messages=messages,
            max_completion_tokens=24,
            stream=True,
            stream_options={"include_usage": True},
            **GREEDY,
        )
        *pieces, last = [chunk async for chunk in stream]
        prompt = codec.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = codec.decode(reference_tokens(llama, prompt, 24), skip_special_tokens=True)
        assert "".join(piece.choices[0].delta.content for piece in pieces) == expected
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 24)
        assert last.kv_transfer["route"] == "disaggregated"

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="unused") as client:
            await asyncio.gather(*(chat(client, f"{number}: {TEXT}") for number in range(12)))

    asyncio.run(main())
    assert all(worker["requests_total"] for worker in cluster.workers())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt_and_the_answer(client, llama, codec, stream, max_tokens, as_ids):
    prompt = codec.encode(TEXT)
    tokens = prompt + reference_tokens(llama, prompt, max_tokens)
    answer = client.completions.create(
        model=llama,
        prompt=prompt if as_ids else TEXT,
        max_tokens=max_tokens,
        echo=True,
        logprobs=3,
        stream=stream,
        **GREEDY,
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    scores, tops, offsets, names = (
        [each for choice in choices for each in getattr(choice.logprobs, field)]
        for field in ("token_logprobs", "top_logprobs", "text_offset", "tokens")
    )
    assert "".join(choice.text for choice in choices) == codec.decode(tokens)
    assert scores[0] is tops[0] is None
    rows = zip(logprobs(llama, tokens), tokens[1:], scores[1:], tops[1:], names[1:], strict=True)
    for row, token, score, top, name in rows:
        assert score == top[name] == pytest.approx(row[token].item(), abs=1e-4)
        best = sorted(top.values(), reverse=True)[:3]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    # Each token is a byte, and begins where its character does.
    starts = [at for at, character in enumerate(TEXT) for _ in character.encode()]
    assert offsets[: len(prompt) + 1] == [*starts, len(TEXT)][: len(tokens)]
    assert names[:4] == ["n", "a", "bytes:\\xc3", "bytes:\\xaf"]


def test_a_chat_has_logprobs_for_its_answer_and_its_prompt(client, openai, llama, codec):
    extra = GREEDY["extra_body"] | {"prompt_logprobs": 1}
    answer = client.chat.completions.create(
        model=llama,
        messages=CHAT,
        max_tokens=12,
        logprobs=True,
        top_logprobs=2,
        **GREEDY | {"extra_body": extra},
    )
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    prompt = codec.encode(f"<|start|>user\n{TEXT}<|end|>\n<|start|>assistant\n")
    [choice] = answer.choices
    rows, content = logprobs(llama, prompt + choice.token_ids), choice.logprobs.content
    for row, entry in zip(rows[len(prompt) - 1 :], content, strict=True):
        listed = [entry.logprob, *(each.logprob for each in entry.top_logprobs)]
        assert listed == pytest.approx([row.max().item(), *row.topk(2).values.tolist()], abs=1e-4)
    spelled = bytes(byte for entry in content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == codec.decode(choice.token_ids)
    assert answer.prompt_logprobs[0] is None
    for row, token, found in zip(rows, prompt[1:], answer.prompt_logprobs[1:], strict=False):
        assert found.keys() == {str(token), str(row.argmax().item())}
        assert found[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        assert found[str(token)]["rank"] == (row > row[token]).sum() + 1
    assert len(answer.prompt_logprobs) == len(prompt)
    assert answer.kv_transfer["route"] == "disaggregated"


def test_a_stop_string_ends_each_seeded_sample_at_its_own_place(client, llama):
    def sample(**fields):
        fields |= {"model": llama, "prompt": [TEXT, "b"], "n": 3, "seed": 1, "max_tokens": 200}
        answer = client.completions.create(**fields, extra_body={"ignore_eos": True})
        return [choice.text for choice in answer.choices]

    whole = sample()
    stopped = sample(stop="e")
    assert stopped == [text.partition("e")[0] for text in whole] != whole
    assert len(set(map(len, stopped))) > 2


def test_a_bias_and_what_the_engine_cannot_do(client, openai, llama, codec):
    [token] = codec.encode("z")
    ask = {"model": llama, "messages": CHAT, "max_tokens": 3}
    forced = client.chat.completions.create(**ask, logit_bias={str(token): 100})
    assert forced.choices[0].message.content == "zzz"
    with pytest.raises(openai.BadRequestError, match="tools is not supported"):
        client.chat.completions.create(**ask, tools=[{"type": "function", "function": {}}])


def streaming(cluster):
    """The decode worker that holds the one request in progress."""
    [at] = (at for at, each in enumerate(cluster.workers("decode")) if each["blocks_in_use"])
    return cluster.programs["decode"][at]


def test_a_stream_outlives_one_decode_worker_and_finishes_on_another_that_drains(cluster, llama):
    """It comes last, since it leaves the cluster without decode workers."""
    prompt = random_prompt(50)
    with begin(cluster, prompt=prompt, **LONG) as pending:
        first = next(stream := chunks(pending))
        streaming(cluster).process.send_signal(signal.SIGKILL)
        wait_until(lambda: "unreachable" in cluster.states())
        wait_until(lambda: any(each["blocks_in_use"] for each in cluster.workers("decode")))
        (second := streaming(cluster)).process.terminate()
        answer = [first, *stream]
    assert tokens_of(answer) == reference_tokens(llama, prompt, LONG["max_tokens"])
    assert answer[-1]["kv_transfer"]["route"] == "recomputed"
    assert second.finish() == 0
    assert "draining" in second.output
    assert cluster.metric("failovers_total", role="decode") == 1
    cluster.wait_until_idle()
