"""The backend for embedded workers, which take token ids over gRPC and give token ids back."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, closing, nullcontext, suppress
from dataclasses import replace

from kvtransfer import AsyncPrefill, Handoff, KVTransferError, Logprobs, PeerUnavailableError, Step
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.model.fingerprint import mismatch
from kvtransfer_services.router.backends.base import (
    Attempt,
    EngineBackend,
    PrefillFailedError,
    WorkerRequest,
    held_prefix,
)
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.settings import RouterSettings

OnStep = Callable[[Step], bool]
"""Takes each step once, and returns whether its sample is finished."""

FOLLOW_AFTER = 0.01
"""The seconds before a prefill's progress is read. Until then decode's call has the router to
itself, and a prefill that is over by then costs no reads at all."""


class RunningPrefill:
    """A prefill that has given its ticket. Takes tokens off its worker's backlog as it computes."""

    def __init__(
        self, call: AsyncPrefill, load: Reservation, attempt: Attempt, tokens: int
    ) -> None:
        self.call, self._load, self._record, self._tokens = call, load, attempt.record, tokens
        self._following: asyncio.Task[tuple[Logprobs, ...] | KVTransferError] | None = None
        self._timer = asyncio.get_running_loop().call_later(FOLLOW_AFTER, self._follow)
        self._on_progress(call.cached_tokens)

    async def wait(self) -> tuple[Logprobs, ...]:
        """Wait until the prompt is computed, and return its logprobs if they were asked for."""
        if isinstance(result := await self._follow(), KVTransferError):
            raise PrefillFailedError(self._load.worker, result)
        return result

    def close(self) -> None:
        (self._following or self._timer).cancel()

    def _follow(self) -> asyncio.Task[tuple[Logprobs, ...] | KVTransferError]:
        self._timer.cancel()
        self._following = self._following or asyncio.create_task(self._read_progress())
        return self._following

    async def _read_progress(self) -> tuple[Logprobs, ...] | KVTransferError:
        with self._load:
            try:
                logprobs = await self.call.wait(on_progress=self._on_progress)
            except KVTransferError as error:
                return error  # Only `wait` cares, since decode computes whatever it lacks.
        self._record.on_prefill_done()
        return logprobs

    def _on_progress(self, computed: int) -> None:
        self._load.resize(self._tokens - computed)


class EmbeddedBackend(EngineBackend[RunningPrefill]):
    """Sends one prompt's legs. A sample's only state is its tokens, so it can resume anywhere."""

    def __init__(
        self,
        request: WorkerRequest,
        on_step: OnStep,
        has_room: asyncio.Event,
        settings: RouterSettings,
    ) -> None:
        """While `has_room` is clear, no more steps are read, and gRPC holds the worker back."""
        self.request, self._on_step, self._settings = request, on_step, settings
        self._has_room = has_room
        first = request.sampling.sample if request.sampling else 0
        self._unfinished = {first + each: list(request.generated) for each in range(request.n)}

    def can_split(self, attempt: Attempt) -> bool:
        # Only whole entries pass through a store, so prefill must have one to add.
        in_entries = len(self.request) // ENTRY_TOKENS * ENTRY_TOKENS
        adds_entry = in_entries > attempt.decode.cached
        return not self._settings.via_store or self.request.is_scored or adds_entry

    async def prefill(self, attempt: Attempt, load: Reservation, cached: int) -> RunningPrefill:
        request, leg = self.request, attempt.prefill_leg
        holding = held_prefix(attempt, request.context, load.worker, cached, self._settings)
        pulls = not (request.is_scored or self._settings.via_store)
        async with holding if pulls else nullcontext() as prefix:
            calling = load.worker.client.prefill(
                request.context,
                prefix,
                prompt_logprobs=request.prompt_logprobs,
                to_store=self._settings.via_store,
                request_id=request.id,
            )
            call = await leg.enter_async_context(calling)
        if call.ticket.model != (model := attempt.affinity.model):  # It has just restarted.
            raise mismatch(call.ticket.model, str(model))
        return leg.enter_context(closing(RunningPrefill(call, load, attempt, len(request))))

    async def decode(self, attempt: Attempt, offer: RunningPrefill | None) -> None:
        request, worker = self.request, attempt.decode.worker
        if offer and request.sampling is None:  # Prefill alone can score a prompt.
            logprobs = await offer.wait()
            attempt.has_output = attempt.affinity.begun = True
            cached = offer.call.cached_tokens
            self._on_step(Step((), "length", Handoff("local"), (), logprobs, cached))
            return
        if offer and self._settings.via_store:
            with suppress(PrefillFailedError):  # Then decode computes what the store lacks.
                await offer.wait()
        # Decode is called only now, so neither pool ever waits for the other.
        attempt.record.on_decode_called(alone=offer is None)
        steps = worker.client.decode(
            request.prompt,
            request.sampling,
            offer.call.ticket if offer and not self._settings.via_store else None,
            n=request.n,
            generated=request.generated,
            prompt_logprobs=None if offer else request.prompt_logprobs,
            request_id=request.id,
        )
        async with aclosing(steps):
            logprobs = ()
            async for step in steps:
                if step.handoff:
                    step, logprobs = await self._on_handoff(attempt, offer, step, step.handoff)
                if finished := self._deliver(attempt, step, logprobs):
                    await asyncio.sleep(0)  # The client's answer goes before our bookkeeping.
                if step.handoff:
                    await attempt.prefill_leg.aclose()
                if finished and await self._finish(worker, step):
                    return
                await self._has_room.wait()
        if self._unfinished:
            raise PeerUnavailableError(f"{worker.address} ended without a finish reason")

    def remainder(self) -> list["EmbeddedBackend"]:
        """Return one backend for each unfinished sample, as their tokens now differ."""
        rest = (self.request.resumed(sample, tokens) for sample, tokens in self._unfinished.items())
        shared = self._on_step, self._has_room, self._settings
        return [EmbeddedBackend(request, *shared) for request in rest]

    async def _on_handoff(
        self, attempt: Attempt, offer: RunningPrefill | None, step: Step, handoff: Handoff
    ) -> tuple[Step, tuple[Logprobs, ...]]:
        """Return decode's first step with prefill's part added, and the prompt's logprobs."""
        worker, via_store = attempt.decode.worker, self._settings.via_store
        if worker.watch_error or worker.model != attempt.affinity.model:  # Its weights may differ.
            raise PeerUnavailableError(f"{worker.address} may have restarted since it was chosen")
        # A token is a cache hit only if neither worker computed it.
        cached = min(step.cached_tokens + handoff.tokens, len(self.request.prompt))
        logprobs: tuple[Logprobs, ...] = ()
        if offer:
            offer.call.spent, cached = not via_store, min(offer.call.cached_tokens, cached)
            if self.request.is_scored:
                logprobs = await offer.wait()
            if via_store:
                route = "disaggregated" if handoff.tokens else "recomputed"
                handoff = replace(handoff, route=route)
        attempt.metrics.on_handoff(attempt.record, handoff, step.kv_seconds)
        return replace(step, handoff=handoff, cached_tokens=cached), logprobs

    def _deliver(self, attempt: Attempt, step: Step, logprobs: tuple[Logprobs, ...]) -> bool:
        """Pass a step on, and return whether it finished its sample."""
        if step.sample not in self._unfinished:  # A dropped sample may send a few more.
            return False
        attempt.has_output = attempt.affinity.begun = True
        self._unfinished[step.sample] += step.tokens
        attempt.metrics.on_token(attempt.record, step.sample)
        return self._on_step(replace(step, prompt_logprobs=logprobs) if logprobs else step)

    async def _finish(self, worker: RemoteWorker, step: Step) -> bool:
        """End a sample. Return whether to cut the call short, as we stopped its last sample."""
        # The worker has cached the KV of every new token but the last.
        computed = self._unfinished.pop(step.sample)[len(self.request.generated) : -1]
        worker.expect(self.request.chains.continued(worker.space, computed))()
        if not step.finish_reason and self._unfinished:
            await worker.client.drop(self.request.id, step.sample)
        return not (step.finish_reason or self._unfinished)
