"""The model that a benchmark runs, and the requests that it sends."""

import json
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from kvtransfer.client import Sampling, Step
from kvtransfer.errors import DeadlineExceededError
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.settings import EngineSettings

Figures = dict[str, str | float]
TIMEOUT = 600.0

_V2_LITE = {
    "model_type": "deepseek_v2",
    "dtype": "bfloat16",
    "vocab_size": 102_400,
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 163_840,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}


@contextmanager
def prepared(settings: EngineSettings, tokens: int) -> Iterator[EngineSettings]:
    """With a pool for that many tokens. The model `v2-lite` is that shape, with random weights."""
    settings = replace(
        settings, num_blocks=tokens // settings.block_size + 2 * settings.max_num_seqs
    )
    if settings.model != "v2-lite":
        yield settings
        return
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_V2_LITE))
        yield replace(settings, model=folder, load_format="dummy")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads"


def new_prompt(engine: Engine, tokens: int) -> list[int]:
    """One that no cache holds."""
    return random.choices(range(engine.limits.vocab_size), k=tokens)


def generate(engine: Engine, prompts: Sequence[Sequence[int]], count: int) -> float:
    """Seconds until every prompt has that many new tokens."""
    began = time.perf_counter()
    jobs = [engine.submit(each, Sampling(max_tokens=count, ignore_eos=True)) for each in prompts]
    for job in jobs:
        while not (isinstance(event := job.wait(TIMEOUT), Step) and event.finish_reason):
            if event is None:
                raise DeadlineExceededError(f"the engine made no progress for {TIMEOUT:g} s")
    return time.perf_counter() - began
