"""Real pairs on a GPU, in bfloat16. Run it with pytest where SGLang is installed for CUDA."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.checkpoints import random_prompt, write_checkpoint
from tests.sglang.instances import RADIX, GpuInstance, routed
from tests.sglang.models import DEEPSEEK_KEYS, write_windowed
from tests.vllm import instances as vllm
from tests.vllm.answers import SCORED, check_answers
from tests.vllm.models import GQA, MLA, amend, write_recurrent

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device"),
]

LENGTHS = 3000, 1025, *range(40, 1000, 137)
CHUNKED = "--chunked-prefill-size", 512
MODELS = {
    "gqa": lambda folder: write_checkpoint("qwen3", folder, **GQA),
    "mla": lambda folder: amend(write_checkpoint("deepseek_v3", folder, **MLA), **DEEPSEEK_KEYS),
    "window": lambda folder: write_windowed(folder, **GQA, sliding_window=200),
    "state": lambda folder: amend(
        write_recurrent("qwen3_5_text", folder), full_attention_interval=4
    ),
}
BF16 = "--dtype", "bfloat16"


def check_pair(prefill, decode, alone, transport="local"):
    """The prompts go all at once, so that pulls overlap with steps."""
    prompts = [random_prompt(length, decode.url) for length in LENGTHS]
    with routed(prefill, decode, "--peer-timeout", 120) as router:
        with ThreadPoolExecutor(len(prompts)) as clients:
            replies = list(clients.map(lambda prompt: router.complete(prompt, **SCORED), prompts))
        assert router.metric("failovers_total") == 0
    for length, reply in zip(LENGTHS, replies, strict=True):
        moved = reply["kv_transfer"]
        assert (moved["route"], moved["transport"]) == ("disaggregated", transport)
        assert moved["tokens"] == length - isinstance(decode, vllm.Instance)
    check_answers(alone, prompts, replies)
    prefill.wait_idle()
    decode.wait_idle()


@pytest.mark.parametrize("kind", MODELS)
def test_a_pair_answers_as_one_instance_does(kind, tmp_path):
    model, pages = MODELS[kind](tmp_path), ("--page-size", 16) * (kind != "state")
    roles = ("prefill", *CHUNKED), ("decode", *pages), (None,)
    with vllm.started(*(GpuInstance(model, *role, *BF16) for role in roles)) as instances:
        check_pair(*instances)


@pytest.mark.parametrize("kind", ["gqa", "mla"])
def test_each_engine_prefills_for_the_other(kind, tmp_path):
    model = MODELS[kind](tmp_path)
    prefill = GpuInstance(model, "prefill", *BF16, *CHUNKED)
    decode = GpuInstance(model, "decode", *BF16, RADIX)
    with vllm.started(
        prefill, decode, other := vllm.GpuInstance(model, "kv_both", *BF16, "--enforce-eager")
    ):
        check_pair(prefill, other, other)
        check_pair(other, decode, other)
