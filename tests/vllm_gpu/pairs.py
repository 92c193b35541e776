"""How a real vLLM pair on a GPU is checked, behind our router.

Kernels in bfloat16 or fp8 never equal transformers in float32. So an answer is right if its
logprobs are about as close to transformers' as are those of the decode instance working alone.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from transformers import AutoModelForCausalLM

from kvtransfer import WorkerClient
from tests.checkpoints import random_prompt
from tests.vllm import gated
from tests.vllm.instances import GpuInstance, routing, tokens_of

PREFILL, DECODE, EAGER = "kv_producer", "kv_consumer", "--enforce-eager"
SCORED = {"max_tokens": 32, "ignore_eos": True, "logprobs": 0}
LAYERS, GQA_ROW = 4, 2 * 8 * 128 * 2


class Fleet(ExitStack):
    """Instances by name, which start side by side. One module's fit on the GPU together."""

    def __init__(self):
        super().__init__()
        self._instances = {}
        self.callback(torch.cuda.empty_cache)
        self.callback(reference.cache_clear)

    def add(self, name, model, role, *options, **named):
        """A prefill publishes every layer, so that a watermark that rose too soon would show."""
        named |= {"connector": gated.CONNECTOR} if role == PREFILL else {}
        self._instances[name] = self.enter_context(GpuInstance(model, role, *options, **named))

    def settle(self):
        for instance in self._instances.values():
            instance.settle()

    def __getitem__(self, name):
        return self._instances[name].ready()

    def layout(self, name):
        with WorkerClient(f"127.0.0.1:{self[name].kv_port}") as worker:
            return worker.describe().layout

    def block_size(self, name):
        return self.layout(name).groups[0].block_size


def every_token(row):
    return lambda tokens: LAYERS * tokens * row


@cache
def reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).cuda()


@torch.inference_mode()
def error(model, prompt, reply):
    """The mean difference between the reply's logprobs and transformers', after that prompt."""
    tokens, given = tokens_of(reply), reply["choices"][0]["logprobs"]["token_logprobs"]
    logits = reference(model)(torch.tensor([prompt + tokens[:-1]]).cuda()).logits[0]
    expected = logits[-len(tokens) :].log_softmax(-1)[range(len(tokens)), tokens]
    return (expected.cpu() - torch.tensor(given)).abs().mean().item()


def check_answers(decode, prompts, replies):
    """Also shows that the bound would have caught another prompt's KV."""
    alone = [decode.complete(prompt, **SCORED, cache_salt="alone") for prompt in prompts]
    others = [random_prompt(len(prompt) - 1, "other") + prompt[-1:] for prompt in prompts]
    models = [decode.model] * len(prompts)
    bound = 2 * max(map(error, models, prompts, alone)) + 0.05
    worst = max(map(error, models, prompts, replies))
    wrong = min(map(error, models, others, replies))
    print(f"worst error {worst:.3f}, bound {bound:.3f}, with another prompt's KV {wrong:.3f}")
    assert worst < bound < wrong


@contextmanager
def routed(prefill, decode):
    with routing(decode.model, prefill, decode, "--min-remote-tokens", 0) as router:
        yield router


def check_pair(prefill, decode, transport, size, seed):
    """It moves `size(tokens)` bytes of each prompt that way, and answers as transformers does."""
    # The indexer chooses among the tokens only beyond 2,048. All at once, pulls overlap with steps.
    lengths = [4097, 3000, *range(40, 1500, 77)]
    prompts = [random_prompt(length, seed) for length in lengths]
    before = decode.metric("kvtransfer_pulls_total", transport=transport)
    with routed(prefill, decode) as router, ThreadPoolExecutor(12) as clients:
        replies = list(clients.map(lambda prompt: router.complete(prompt, **SCORED), prompts))
    for length, reply in zip(lengths, replies, strict=True):
        moved = reply["kv_transfer"]
        assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
        assert (moved["tokens"], moved["bytes"]) == (length - 1, size(length - 1))
    check_answers(decode, prompts, replies)
    assert decode.metric("kvtransfer_pulls_total", transport=transport) == before + len(prompts)
    assert decode.metric("kvtransfer_fallbacks_total") == 0
    prefill.wait_idle()
    decode.wait_idle()
