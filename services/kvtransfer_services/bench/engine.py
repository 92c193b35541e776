"""Benchmarks of the embedded engine: its own speed, and its wait for a transfer."""

import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvtransfer import Handoff, Offer, Pull, Sampling, Step, Ticket, WorkerClient
from kvtransfer.errors import DeadlineExceededError, TransferError
from kvtransfer_services.bench.harness import TIMEOUT, ChildObject, Figures, medians, timed
from kvtransfer_services.engine.attention import Batch, Pattern, attend
from kvtransfer_services.engine.engine import Engine
from kvtransfer_services.engine.request import Request, Span
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.worker.settings import WorkerSettings
from kvtransfer_services.worker.worker import Worker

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
def _prepared(settings: EngineSettings, tokens: int) -> Iterator[EngineSettings]:
    """Size the pool for that many tokens. The model `v2-lite` is that shape with random weights."""
    blocks = tokens // settings.block_size + 2 * settings.max_num_seqs
    with TemporaryDirectory() as folder:
        if settings.model == "v2-lite":
            Path(folder, "config.json").write_text(json.dumps(_V2_LITE))
            settings = settings.replace(model=folder, load_format="dummy")
        yield settings.replace(num_blocks=blocks)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads"


def _new_prompt(engine: Engine, tokens: int) -> list[int]:
    """Return a prompt that no cache holds."""
    return random.choices(range(engine.limits.vocab_size), k=tokens)


def _generate(engine: Engine, prompts: Sequence[Sequence[int]], count: int) -> float:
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
        prompt = _new_prompt(engine, tokens)
        ours, theirs = _generate(engine, [prompt], 1), timed(peer.prefill, prompt)
        return ours, theirs, theirs / ours

    with _prepared(settings, tokens) as settings, closing(Engine(settings)) as engine:
        peer = TransformersModel(settings, engine)
        ours, theirs, speedup = medians(run, repeats)
    # The speedup's median is over pairs of runs, since a busy machine slows both of a pair alike.
    return {"tokens": tokens, "ms": ours * 1e3, "transformers_ms": theirs * 1e3, "speedup": speedup}


def decode(
    settings: EngineSettings, tokens: int, repeats: int, peer_batch: int, compiled: bool
) -> Figures:
    """Time decode against transformers', in turns. Our batch is `settings.max_num_seqs`."""
    batch, ours, theirs = settings.max_num_seqs, [], {}
    room = batch * (tokens + _NEW_TOKENS)
    with _prepared(settings, room) as settings, closing(Engine(settings)) as engine:
        peer = TransformersModel(settings, engine)
        prompts = [_new_prompt(engine, tokens) for _ in range(max(batch, peer_batch))]
        # From now on the prefix cache leaves little but decode.
        _generate(engine, prompts[:batch], 1)
        for name, options in peer.variants(compiled):
            times = []
            for _ in range(1 + repeats):
                ours.append(_generate(engine, prompts[:batch], _NEW_TOKENS))
                times.append(peer.decode(prompts[:peer_batch], _NEW_TOKENS, options))
            rate = peer_batch * _NEW_TOKENS / median(times[1:])
            theirs[f"transformers_{name}_tokens_per_s"] = rate
    rate = batch * _NEW_TOKENS / median(ours[1:])
    return {
        "tokens": tokens,
        "batch": batch,
        "transformers_batch": peer_batch,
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
        ours = _graphed(lambda: attend(queries, plane, _RANK, segment, Pattern(192**-0.5)))
        limit = _bandwidth(device)
    rate = batch * tokens * plane[0].nbytes / ours
    return {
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
    with _prepared(settings, tokens) as settings, closing(Engine(settings)) as engine:
        device, peaks = engine.cache.device, {}
        _generate(engine, [_new_prompt(engine, tokens)], 2)  # Libraries keep their workspaces.
        for length in (max(tokens >> halvings, 1) for halvings in (2, 1, 0)):
            torch.cuda.reset_peak_memory_stats(device)
            resting = torch.cuda.memory_allocated(device)
            _generate(engine, [_new_prompt(engine, length)], 2)
            peaks[f"mib_at_{length}"] = (torch.cuda.max_memory_allocated(device) - resting) / 2**20
    return peaks | {"growth": max(peaks.values()) / min(peaks.values())}


def _first_token(decode: WorkerClient, prompt: list[int], ticket: Ticket) -> Handoff:
    [step] = decode.decode(prompt, Sampling(max_tokens=1), ticket)
    if step.handoff is None or step.handoff.route != "disaggregated":
        raise TransferError("the pull failed, so there is no transfer to time")
    return step.handoff


class TimedPrefill:
    """A prefill worker in the child process, which notes when it wrote a prompt's last layer."""

    def __init__(self, settings: dict[str, Any]) -> None:
        worker = Worker(WorkerSettings(role="prefill", port=0, **settings))
        advance, device, times = Offer.advance, worker.engine.cache.device, list[float]()

        def noted(offer: Offer, tokens: int, *, layers: int | None = None) -> None:
            # The watermark can be published only after this, so the hand-off is never understated.
            if layers == worker.engine.layers and tokens == offer.ticket.tokens:
                if device.type == "cuda":
                    torch.cuda.current_stream(device).synchronize()
                times.append(time.monotonic())
            advance(offer, tokens, layers=layers)

        Offer.advance = noted  # type: ignore[method-assign, assignment]
        self.address, self.last_write = lambda: worker.address, times.pop


def handoff(settings: EngineSettings, tokens: int, repeats: int) -> Figures:
    """Time the hand-off, from prefill's last KV write to decode's receipt.

    The two events happen in different processes, which share the host's monotonic clock.
    """

    def noted_pull(*arguments: Any, **options: Any) -> Pull:
        pull = start_pull(*arguments, **options)
        pull.add_done_callback(lambda _: confirmed.append(time.monotonic()))
        return pull

    def serve() -> tuple[float, float, int]:
        prompt, began = _new_prompt(worker.engine, tokens), time.monotonic()
        with prefill.prefill(prompt) as offered:
            moved = _first_token(decode, prompt, offered.ticket)
            first_token = time.monotonic() - began
        return confirmed[-1] - child.call("last_write"), first_token, moved.bytes

    with _prepared(settings, tokens) as settings, ExitStack() as stack:
        fields, confirmed = settings.model_dump(), list[float]()
        child = ChildObject(stack, TimedPrefill, fields)
        worker = stack.enter_context(Worker(WorkerSettings(role="decode", port=0, **fields)))
        start_pull, vars(worker.connector)["pull"] = worker.connector.pull, noted_pull
        prefill = stack.enter_context(WorkerClient(child.call("address")))
        decode = stack.enter_context(WorkerClient(worker.address))
        exposed, first_token, size = medians(serve, repeats, warm_ups=2)
    return {
        "tokens": tokens,
        "bytes": int(size),
        "handoff_ms": exposed * 1e3,
        "first_token_ms": first_token * 1e3,
        "share": exposed / first_token,
    }


def overlap(prefill: WorkerClient, decode: WorkerClient, tokens: int, repeats: int) -> Figures:
    """Compare giving decode the ticket once prefill is done with giving it at once.

    A wait runs from prefill's end to the first token.
    """

    def serve(overlapped: bool) -> tuple[Handoff, float, float]:
        prompt, began = random.choices(range(100), k=tokens), time.monotonic()
        with prefill.prefill(prompt) as offered, ThreadPoolExecutor(1) as thread:
            computed = thread.submit(lambda: (offered.wait(), time.monotonic())[1])
            if not overlapped:
                computed.result()
            moved = _first_token(decode, prompt, offered.ticket)
            answered = time.monotonic()
        return moved, answered - computed.result(), answered - began

    def both_ways() -> list[float]:
        alone, *serial = serve(overlapped=False)
        return [1e3 * each for each in (alone.seconds, *serial, *serve(overlapped=True)[1:])]

    moved = serve(overlapped=True)[0]
    transfer, wait, first, hidden_wait, hidden_first = medians(both_ways, repeats, warm_ups=0)
    return {
        "tokens": tokens,
        "bytes": moved.bytes,
        "transfer_ms": transfer,  # When nothing overlaps it.
        "serial_wait_ms": wait,
        "overlapped_wait_ms": hidden_wait,
        "serial_first_token_ms": first,
        "overlapped_first_token_ms": hidden_first,
        "hidden": (wait - hidden_wait) / transfer,
    }
