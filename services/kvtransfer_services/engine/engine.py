"""The engine and its jobs. Its loop runs commands, admits, schedules, runs a step and reports.

One thread owns the scheduler and the model, and other threads' commands take effect only between
steps. So a block is never freed, or handed to a pull, while a step may still write to it.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue

import torch

from kvtransfer import KVTransferError, Logprobs, Prompt, Sampling, Step
from kvtransfer.client.values import check_logprobs
from kvtransfer.keys import root_key
from kvtransfer_services.daemon.startup import use_threads
from kvtransfer_services.engine.request import OnLayer, Request, Span, finish_reason
from kvtransfer_services.engine.runner import Output
from kvtransfer_services.engine.scheduler import BlockPool, Scheduler
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.engine.startup import EngineLoader, on_device

log = logging.getLogger(__name__)

_WARM_UP_TIMEOUT = 600.0
_CLOSE_TIMEOUT = 60.0


@dataclass(frozen=True)
class Reserved:
    """The event that a job holds its blocks. It comes first, and again after a preemption."""

    blocks: tuple[int, ...]
    cached: int
    """How many tokens they hold already. Those blocks are shared, and must not be written."""


@dataclass(frozen=True)
class Computed:
    """The progress of a job that generates nothing: so many tokens have their KV."""

    tokens: int
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """The prompt's scores. They come with the last token, if they were asked for."""


Event = Reserved | Computed | Step


class Job:
    """A request as other threads see it: events come out, and commands go in."""

    def __init__(self, engine: "Engine", samples: list[Request]) -> None:
        self._engine, self._samples = engine, samples
        self._events: SimpleQueue[Event | KVTransferError] = SimpleQueue()

    def resume(self, added: int, on_layer: OnLayer | None, converted: bool = False) -> None:
        """Start a paused job. `added` tokens follow the cached ones, perhaps from another dtype."""
        self._engine._call_soon(self._samples[0].resume, added, on_layer, converted)

    def drop(self, sample: int) -> None:
        """End one of its samples, after that one's first step. The others go on."""
        named = [each for each in self._samples if each.sampling and each.sampling.sample == sample]
        self._engine._call_soon(self._engine._remove, named)

    def close(self) -> None:
        """End the job and free its blocks. Call it only when no transfer can touch them."""
        self._engine._call_soon(self._engine._remove, self._samples)

    def post(self, event: Event | KVTransferError) -> None:
        """Queue an event. Any thread may post an error, to wake the one that waits."""
        self._events.put(event)

    def wait(self, timeout: float) -> Event | None:
        """Return the next event, or None if none came in time. A posted error is raised."""
        try:
            event = self._events.get(timeout=max(timeout, 0))
        except Empty:
            return None
        if isinstance(event, KVTransferError):
            raise event
        return event


class Engine:
    """The embedded engine: one model on one device, with continuous batching."""

    def __init__(self, settings: EngineSettings) -> None:
        loader = EngineLoader(settings)
        use_threads(settings.threads)
        self.runner, self.cache = loader.load()
        self.limits, self.layers = loader.limits, loader.model.num_hidden_layers
        self.pool = BlockPool(loader.num_blocks, settings.block_size)
        self.scheduler = Scheduler(
            self.pool, settings.max_num_seqs, settings.max_num_batched_tokens
        )
        self.prompt_tokens_computed = self.prompt_tokens_cached = 0
        self.busy_seconds = 0.0
        self.failure: KVTransferError | None = None
        """Why it has stopped for good. Only a new process can serve again."""
        self._jobs: dict[Request, Job] = {}
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="kvtransfer-engine", daemon=True)
        self._thread.start()
        try:
            self._warm_up()
        except BaseException:
            self.close()
            raise

    def submit(
        self,
        prompt: Prompt | Sequence[int],
        sampling: Sampling | None,
        *,
        n: int = 1,
        generated: Sequence[int] = (),
        prompt_logprobs: int | None = None,
        paused: bool = False,
    ) -> Job:
        """Queue a request, or refuse it at once. The caller must close the job.

        Its `n` samples share the prompt's KV, and carry on from what was `generated` elsewhere.
        Without `sampling` it computes the prompt's KV, which then stays until the job is closed.
        If `paused`, it reserves blocks and waits to be resumed.
        """
        prompt = Prompt.of(prompt)
        check_logprobs("prompt_logprobs", prompt_logprobs)
        tokens, root = [*prompt.tokens, *generated], self._root_key(prompt)
        samplings: Sequence[Sampling | None] = [None]
        if sampling is None:
            self.limits.check_prompt(tokens)
        else:
            samplings = self.limits.complete(prompt.tokens, generated, sampling, n)
        first, *siblings = (
            Request(tokens.copy(), each, prompt_logprobs, root, resumed=len(generated))
            for each in samplings
        )
        first.paused, first.siblings = paused, siblings
        job = Job(self, [first, *siblings])
        self._call_soon(self._add, first, job)
        return job

    def hold(self, prompt: Prompt | Sequence[int]) -> Job:
        """Keep what is cached of a prompt until the job is closed. Its one event says how much."""
        prompt = Prompt.of(prompt)
        request = Request(list(prompt.tokens), root_key=self._root_key(prompt))
        job = Job(self, [request])
        self._call_soon(self._hold, request, job)
        return job

    def usage(self) -> tuple[int, int]:
        return self.pool.in_use, self.pool.total

    def pin(self, tables: Sequence[Sequence[int]]) -> Callable[[], None]:
        """Take a reference to each of an open job's blocks. Returns what drops them."""
        [blocks] = tables
        table, tokens = list[int](), len(blocks) * self.pool.block_size
        self._call_soon(partial(self.pool.extend, shared=blocks), table, tokens)
        return partial(self._call_soon, self.pool.release, table)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join(_CLOSE_TIMEOUT)

    def _root_key(self, prompt: Prompt) -> bytes:
        return root_key(self.cache.layout.model, self.cache.layout.planes[0].dtype, prompt)

    def _call_soon(self, command: Callable[..., object], *args: object) -> None:
        """Have the engine's thread run a command before its next step."""
        self._commands.put(partial(command, *args))

    def _warm_up(self) -> None:
        """Pay for thread pools and lazily loaded kernels before the first request does."""
        count = min(2, self.limits.max_model_len // 2)
        sampling = Sampling(max_tokens=count, temperature=1, top_p=0.5, ignore_eos=True)
        job = self.submit(Prompt([0] * count, salt=secrets.token_hex()), sampling)
        for _ in range(1 + count):
            job.wait(_WARM_UP_TIMEOUT)
        job.close()
        self.prompt_tokens_computed = 0

    # All that follows runs on the engine's thread.

    def _run(self) -> None:
        try:
            with on_device(self.cache.device):
                self._loop()
        except Exception as error:
            log.exception("the engine has failed")
            self.failure = KVTransferError(f"the engine has failed: {error}")
            for job in self._jobs.values():
                job.post(self.failure)

    def _loop(self) -> None:
        spans: list[Span] = []
        while True:
            _check_device(self.cache.device)
            # With nothing to run, only a command can change that, so sleep until one comes.
            idle = not spans
            while idle or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
                idle = False
            for request in self.scheduler.admit():
                if request.generated == request.resumed:  # Or it is back from a preemption.
                    self.prompt_tokens_cached += request.cached
                self._jobs[request].post(Reserved(tuple(request.blocks), request.computed))
            if spans := self.scheduler.schedule():
                began = time.monotonic()
                self._step(spans)
                self.busy_seconds += time.monotonic() - began

    def _add(self, request: Request, job: Job) -> None:
        self._jobs[request] = job
        self.scheduler.add(request)

    def _hold(self, request: Request, job: Job) -> None:
        self.scheduler.hold(request)
        job.post(Reserved(tuple(request.blocks), request.computed))

    def _remove(self, requests: list[Request]) -> None:
        for request in requests:
            self._jobs.pop(request, None)
            self.scheduler.remove(request)

    def _step(self, spans: list[Span]) -> None:
        try:
            outputs = self.runner.step(spans)
        except Exception as error:
            if len(spans) == 1:
                log.exception("a request failed")
                self.scheduler.retire(spans[0].request)
                failure = KVTransferError(f"the engine failed on this request: {error}")
                self._jobs[spans[0].request].post(failure)
                return
        else:
            for span in spans:
                self._advance(span, outputs)
            return
        # Run alone, the request at fault fails alone.
        for span in spans:
            self._step([span])

    def _advance(self, span: Span, outputs: dict[Request, Output]) -> None:
        request, job = span.request, self._jobs[span.request]
        self.scheduler.advance(span)
        self.prompt_tokens_computed += max(min(span.stop, request.prompt_len) - span.start, 0)
        request.scores += outputs[request].scores
        if request.sampling is None:
            if not request.pending:
                self.scheduler.retire(request)
            job.post(Computed(request.computed, () if request.pending else tuple(request.scores)))
        elif span.samples:
            steps = [_append(request, outputs[request])]
            while request.siblings:
                sibling = request.siblings.pop(0)
                sibling.scores, sibling.cached = request.scores, request.cached
                steps.append(_append(sibling, outputs[sibling]))
                if not steps[-1].finish_reason:
                    self._jobs[sibling] = job
                    if partial_block := self.scheduler.fork(request, sibling):
                        self.runner.copy_block(*partial_block)
            if steps[0].finish_reason:
                self._remove([request])
            for step in steps:
                job.post(step)


def _append(request: Request, output: Output) -> Step:
    assert request.sampling is not None and output.token is not None
    request.tokens.append(output.token)
    reason = finish_reason(request.tokens[request.prompt_len :], request.sampling)
    step = Step((output.token,), reason, logprobs=output.logprobs, sample=request.sampling.sample)
    if request.generated > request.resumed + 1:
        return step
    return replace(step, prompt_logprobs=tuple(request.scores), cached_tokens=request.cached)


def _check_device(device: torch.device) -> None:
    """A kernel's fault, in a step or in a transfer, fails every later CUDA call of the process."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).query()
