"""Benchmarks of the embedded engine, each against transformers or a limit in the same run."""

import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvtransfer.client import Sampling, Step
from kvtransfer.errors import DeadlineExceededError
from kvtransfer_services.bench.harness import (
    TIMEOUT,
    medians,
    timed,
)
from kvtransfer_services.engine.attention import Batch, Pattern, attend
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.request import Request, Span
from kvtransfer_services.engine.settings import EngineSettings

Figures = dict[str, str | float]

_NEW_TOKENS = 32
_LAUNCHES = 20
_HEADS, _RANK, _CHANNELS = 16, 512, 576
# These leave out cuDNN, which plans each shape anew: a growing cache has a new one at every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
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
    """Size the pool for that many tokens. The model `v2-lite` is that shape with random weights."""
    blocks = tokens // settings.block_size + 2 * settings.max_num_seqs
    settings = settings.replace(num_blocks=blocks)
    if settings.model != "v2-lite":
        yield settings
        return
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_V2_LITE))
        yield settings.replace(model=folder, load_format="dummy")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads"


def new_prompt(engine: Engine, tokens: int) -> list[int]:
    """Return a prompt that no cache holds."""
    return random.choices(range(engine.limits.vocab_size), k=tokens)


def generate(engine: Engine, prompts: Sequence[Sequence[int]], count: int) -> float:
    """Return the seconds until every prompt has that many new tokens."""
    began = time.perf_counter()
    jobs = [engine.submit(each, Sampling(max_tokens=count, ignore_eos=True)) for each in prompts]
    for job in jobs:
        while not (isinstance(event := job.wait(TIMEOUT), Step) and event.finish_reason):
            if event is None:
                raise DeadlineExceededError(f"the engine made no progress for {TIMEOUT:g} s")
    return time.perf_counter() - began


class TransformersModel:
    """The engine's model in transformers, on the same device and in the same dtype."""

    def __init__(self, settings: EngineSettings, engine: Engine) -> None:
        import transformers  # It takes seconds, and the other benchmarks do not need it.

        like = engine.runner.model.embed_tokens.weight
        self._device, kind = like.device, transformers.AutoModelForCausalLM
        revision = settings.revision or "main"
        self._model: Any
        if settings.load_format == "dummy":
            config = transformers.AutoConfig.from_pretrained(settings.model, revision=revision)
            with like.device:
                self._model = kind.from_config(config, dtype=like.dtype).eval()
        else:
            self._model = kind.from_pretrained(settings.model, revision=revision, dtype=like.dtype)
            self._model.to(like.device)

    @torch.inference_mode()
    def prefill(self, prompt: Sequence[int]) -> None:
        output = self._model(torch.tensor([prompt], device=self._device), logits_to_keep=1)
        output.logits.argmax().item()

    def variants(self, compiled: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each way to decode that may be the fastest: its name, and its options."""
        yield "default", {}
        if self._device.type == "cuda" and getattr(self._model.config, "n_routed_experts", None):
            # For decode, `generate` copies each token's experts, which suits only small batches.
            self._model._optimize_model_for_decode = nullcontext
            yield "grouped_experts", {}
        if compiled:
            yield "compiled", {"cache_implementation": "static"}

    def decode(
        self, prompts: Sequence[Sequence[int]], count: int, options: dict[str, Any]
    ) -> float:
        """Return the seconds that `generate` takes for `count` tokens after the first."""
        began: list[float] = []

        def start_clock(_: Tensor, scores: Tensor) -> Tensor:
            if not began:
                scores.max().item()
                began.append(time.perf_counter())
            return scores

        tokens = torch.tensor(prompts, device=self._device)
        options = options | {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        with nullcontext() if "cache_implementation" in options else sdpa_kernel(_BACKENDS):
            output = self._model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=count + 1,
                logits_processor=[start_clock],
                **options,
            ).tolist()
        assert len(output[0]) == len(prompts[0]) + count + 1
        return time.perf_counter() - began[0]


def prefill(settings: EngineSettings, tokens: int, repeats: int) -> Figures:
    """Time one prompt's prefill against transformers', in turns."""

    def run() -> tuple[float, float, float]:
        prompt = new_prompt(engine, tokens)
        ours, theirs = generate(engine, [prompt], 1), timed(peer.prefill, prompt)
        return ours, theirs, theirs / ours

    with prepared(settings, tokens) as settings, closing(Engine(settings)) as engine:
        peer = TransformersModel(settings, engine)
        ours, theirs, speedup = medians(run, repeats)
    return {
        "hardware": hardware(engine.cache.device),
        "tokens": tokens,
        "ms": ours * 1e3,
        "transformers_ms": theirs * 1e3,
        # The median is over pairs of runs, since a busy machine slows both of a pair alike.
        "speedup": speedup,
    }


def decode(
    settings: EngineSettings, tokens: int, repeats: int, batches: tuple[int, int], compiled: bool
) -> Figures:
    """Time decode against transformers', in turns. `batches` are our batch size and theirs."""
    ours, theirs, room = [], {}, batches[0] * (tokens + _NEW_TOKENS)
    with prepared(settings, room) as settings, closing(Engine(settings)) as engine:
        peer = TransformersModel(settings, engine)
        prompts = [new_prompt(engine, tokens) for _ in range(max(batches))]
        # From now on the prefix cache leaves little but decode.
        generate(engine, prompts[: batches[0]], 1)
        for name, options in peer.variants(compiled):
            times = []
            for _ in range(1 + repeats):
                ours.append(generate(engine, prompts[: batches[0]], _NEW_TOKENS))
                times.append(peer.decode(prompts[: batches[1]], _NEW_TOKENS, options))
            rate = batches[1] * _NEW_TOKENS / median(times[1:])
            theirs[f"transformers_{name}_tokens_per_s"] = rate
    rate = batches[0] * _NEW_TOKENS / median(ours[1:])
    return {
        "hardware": hardware(engine.cache.device),
        "tokens": tokens,
        "batch": batches[0],
        "transformers_batch": batches[1],
        "tokens_per_s": rate,
        **theirs,
        "speedup": rate / max(theirs.values()),
    }


def attention(device: torch.device, block_size: int, tokens: int, batch: int) -> Figures:
    """Time absorbed MLA in bfloat16 on CUDA, over random blocks of a pool of twice the size."""
    width = -(-tokens // block_size)
    blocks = random.sample(range(2 * batch * width), batch * width)
    plane = torch.randn(2 * len(blocks) * block_size, 1, _CHANNELS, device=device).bfloat16()
    queries = torch.randn(batch, _HEADS, _CHANNELS, device=device).bfloat16()
    requests = [Request([0] * tokens, blocks=blocks[row::batch]) for row in range(batch)]
    spans = [Span(request, tokens - 1, tokens) for request in requests]
    [segment] = Batch(spans, {(0, "latent"): plane}, block_size).segments
    with torch.cuda.device(device):
        ours = _graphed(lambda: attend(queries, plane, _RANK, segment, Pattern(), 192**-0.5))
        limit = _bandwidth(device)
    rate = batch * tokens * plane[0].nbytes / ours
    return {
        "hardware": hardware(device),
        "tokens": tokens,
        "batch": batch,
        "us": ours * 1e6,
        "gb_per_s": rate / 1e9,
        "limit_gb_per_s": limit / 1e9,
        "of_limit": rate / limit,
    }


def _bandwidth(device: torch.device) -> float:
    """Return the device's bytes per second: the better of a large copy and a large sum."""
    source = torch.randn(1 << 29, device=device)
    target = torch.empty_like(source)
    # These run outside a graph. In one, a copy is a third slower, which would lower the limit.
    copy, read = _seconds(lambda: target.copy_(source)), _seconds(source.sum)
    return source.nbytes / min(copy / 2, read)


def _graphed(work: Callable[[], object]) -> float:
    """Time `work` in a CUDA graph, as the engine runs it, so that launching it does not count."""
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(_LAUNCHES):
            work()
    return _seconds(graph.replay) / _LAUNCHES


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # Keeps the device busy while the timed one is launched.
        began.record()
        work()
        ended.record()
        ended.synchronize()
        times.append(began.elapsed_time(ended))
    return float(median(times)) / 1e3


def memory(settings: EngineSettings, tokens: int) -> Figures:
    """Measure a prompt's peak CUDA memory beyond weights and pool, as its length doubles."""
    with prepared(settings, tokens) as settings, closing(Engine(settings)) as engine:
        device, peaks = engine.cache.device, {}
        generate(engine, [new_prompt(engine, tokens)], 2)  # Libraries keep their workspaces.
        for length in (max(tokens >> halvings, 1) for halvings in (2, 1, 0)):
            torch.cuda.reset_peak_memory_stats(device)
            resting = torch.cuda.memory_allocated(device)
            generate(engine, [new_prompt(engine, length)], 2)
            peaks[f"mib_at_{length}"] = (torch.cuda.max_memory_allocated(device) - resting) / 2**20
    growth = max(peaks.values()) / min(peaks.values())
    return {"hardware": hardware(device), **peaks, "growth": growth}
