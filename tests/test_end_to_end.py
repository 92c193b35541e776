"""A router, a prefill worker and decode workers as processes, against transformers in float32."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from uuid import uuid4

import pytest

from tests.checkpoints import SMOLLM2, random_prompt, reference_tokens, write_checkpoint
from tests.cluster import Cluster
from tests.waiting import wait_until

B = 16
MAX_MODEL_LEN = 512
NEW_TOKENS = 6
TRANSPORTS = ["local", "zmq"]
# Decode pulls all but the last token, so both that count and the prompt's must meet a boundary.
LENGTHS = [1, 2, B - 1, B, B + 1, B + 2, 2 * B, 2 * B + 1, 2 * B + 2, 5 * B + 3]
# Its prefill lasts long enough to be interrupted. With seed 0, SmolLM2's fifth token is a tie that
# rounding decides, and so differs between processors.
SLOW_PROMPT = random_prompt(400, seed=1)
# In float32. SmolLM2 has 30 layers, each with K and V for 3 heads of 64. The small MLA models have
# 3 layers, each with only a latent of 32 and a RoPE key of 8.
GQA_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
MLA_BYTES_PER_TOKEN = 3 * (32 + 8) * 4


@dataclass(frozen=True)
class Served:
    model: str
    cluster: Cluster

    def check_answer(self, prompt):
        """Returns how uncached KV moved, once the tokens have proved to be transformers'."""
        answer = self.cluster.complete(
            prompt, max_tokens=NEW_TOKENS, ignore_eos=True, cache_salt=uuid4().hex
        )
        assert answer["choices"][0]["token_ids"] == reference_tokens(self.model, prompt, NEW_TOKENS)
        return answer["kv_transfer"]

    def check_handoff(self, length, bytes_per_token):
        """Idle decode workers take turns, so two requests cover both transports."""
        cluster, transports = self.cluster, []
        for seed in range(len(TRANSPORTS)):
            before = cluster.total("decode", "prompt_tokens_computed")
            moved = self.check_answer(random_prompt(length, seed))
            assert moved["route"] == "disaggregated"
            assert (moved["tokens"], moved["bytes"]) == (length - 1, (length - 1) * bytes_per_token)
            assert cluster.total("decode", "prompt_tokens_computed") == before + 1
            transports.append(moved["transport"])
            cluster.wait_until_idle()
        assert sorted(transports) == TRANSPORTS


def serve(model, device):
    """One prefill worker, which computes a long prompt in chunks, and a decoder per transport."""
    options = ["--device", device, "--dtype", "float32", "--block-size", B, "--threads", 1]
    options += ["--num-blocks", 64, "--max-model-len", MAX_MODEL_LEN]
    prefill = [["--max-num-batched-tokens", 2 * B + 5]]
    decode = [["--transport", transport] for transport in TRANSPORTS]
    with Cluster(model, options=options, prefill=prefill, decode=decode) as cluster:
        yield Served(model, cluster)


class TestDeepSeek:
    @pytest.fixture(scope="class", params=["deepseek_v2", "deepseek_v3"])
    @staticmethod
    def served(request, tmp_path_factory, device):
        yield from serve(write_checkpoint(request.param, tmp_path_factory.mktemp("model")), device)

    @pytest.mark.parametrize("length", LENGTHS)
    def test_only_the_latent_moves_and_the_tokens_are_right(self, served, length):
        served.check_handoff(length, MLA_BYTES_PER_TOKEN)

    def test_requests_at_once_that_outgrow_the_pools(self, served):
        prompts = [random_prompt(150 + seed, seed) for seed in range(16)]
        answer = served.cluster.complete(prompts, max_tokens=NEW_TOKENS, ignore_eos=True)
        expected = [reference_tokens(served.model, prompt, NEW_TOKENS) for prompt in prompts]
        assert [choice["token_ids"] for choice in answer["choices"]] == expected
        assert answer["kv_transfer"]["tokens"] == sum(len(prompt) - 1 for prompt in prompts)
        served.cluster.wait_until_idle()

    def test_a_seed_gives_the_same_samples_on_any_worker(self, served):
        def samples():
            answer = served.cluster.complete("abc", n=3, seed=7, temperature=1, ignore_eos=True)
            return [tuple(choice["token_ids"]) for choice in answer["choices"]]

        first = samples()
        assert len(set(first)) == 3
        assert samples() == first


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def served():
        yield from serve(SMOLLM2, "cpu")

    @pytest.mark.parametrize("length", LENGTHS)
    def test_the_tokens_are_right(self, served, length):
        served.check_handoff(length, GQA_BYTES_PER_TOKEN)

    def test_the_openai_client_streams_the_answer_of_transformers(self, served):
        import openai  # Not at the top: the GPU suite runs without it.
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = reference_tokens(SMOLLM2, prompt, 12)
        with openai.OpenAI(base_url=f"{served.cluster.url}/v1", api_key="unused") as client:
            create = client.chat.completions.create
            chunks = list(create(model=SMOLLM2, messages=messages, temperature=0, stream=True))
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert text == tokenizer.decode(expected[: expected.index(tokenizer.eos_token_id)])
        assert chunks[-1].choices[0].finish_reason == "stop"
        assert chunks[-1].kv_transfer["tokens"] == len(prompt) - 1

    @pytest.mark.parametrize("stream", [False, True])
    def test_too_long_a_prompt_is_refused_and_serving_goes_on(self, served, stream):
        body = {"prompt": random_prompt(MAX_MODEL_LEN), "stream": stream}
        refused = served.cluster.http.post("/v1/completions", json=body)
        assert refused.status_code == 400
        assert f"(max_model_len) is {MAX_MODEL_LEN}" in refused.json()["error"]["message"]
        assert served.check_answer(random_prompt(B))["route"] == "disaggregated"

    def test_a_client_that_leaves_in_mid_stream_frees_every_block(self, served):
        cluster = served.cluster
        body = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True}
        with cluster.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            assert json.loads(next(lines).removeprefix("data: "))["choices"]
            assert cluster.total("decode", "blocks_in_use")
        cluster.wait_until_idle()

    def test_a_prefill_that_freezes_with_the_ticket_out_ends_in_a_recompute(self, served):
        cluster, [prefill] = served.cluster, served.cluster.programs["prefill"]
        with ThreadPoolExecutor() as pool:
            before = cluster.total("decode", "requests_total")
            pending = pool.submit(served.check_answer, SLOW_PROMPT)
            wait_until(lambda: cluster.total("decode", "requests_total") > before)
            with prefill.frozen():
                unticketed = pool.submit(served.check_answer, random_prompt(B))
                assert pending.result()["route"] == "recomputed"
                assert unticketed.result()["route"] == "local"
        cluster.wait_until_ready()
        cluster.wait_until_idle()
        served.check_handoff(B + 1, GQA_BYTES_PER_TOKEN)

    def test_a_prefill_that_is_killed_ends_in_a_recompute(self, served):
        """It comes last, since it leaves the cluster without a prefill worker."""
        cluster, [prefill] = served.cluster, served.cluster.programs["prefill"]
        with ThreadPoolExecutor() as pool:
            before = cluster.total("decode", "requests_total")
            pending = pool.submit(served.check_answer, SLOW_PROMPT)
            wait_until(lambda: cluster.total("decode", "requests_total") > before)
            prefill.process.send_signal(signal.SIGKILL)
            assert pending.result()["route"] == "recomputed"
        assert served.check_answer(random_prompt(B))["route"] == "local"
        assert cluster.states() == ["unreachable", "ready", "ready"]
        assert cluster.http.get("/ready").status_code == 200
        cluster.wait_until_idle()
