"""One prompt's way through embedded workers, and through others when they fail."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace

from kvtransfer.client import Handoff, Logprobs, Step
from kvtransfer.errors import InvalidRequestError, KVTransferError, PeerUnavailableError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.router.backends.embedded import Prefilling, Unfinished, prefill
from kvtransfer_services.router.choice import BACKOFF, Chooser, Trip
from kvtransfer_services.router.fleet.groups import Affinity
from kvtransfer_services.router.fleet.worker import Claim, Worker
from kvtransfer_services.router.scheduling.balancer import Pick
from kvtransfer_services.router.scheduling.request import Order, Progress

Sink = Callable[[Step], bool]
"""Takes a step, and says whether its sample is finished."""


async def dispatch(
    chooser: Chooser, order: Order, sink: Sink, affinity: Affinity, *, is_new: bool
) -> None:
    """Give the sink each step once. Cancelling frees the blocks on every worker."""
    trip = await chooser.begin(order, affinity, is_first=is_new)
    await _Dispatch(chooser, trip, sink).travel(is_new)


class _Dispatch:
    def __init__(self, chooser: Chooser, trip: Trip, sink: Sink) -> None:
        self._chooser, self._trip, self._sink = chooser, trip, sink
        self._order, self._progress = trip.order, Progress(trip.order)
        self._via_store = chooser.settings.via_store

    async def travel(self, is_new: bool = False) -> None:
        chooser, progress, pauses = self._chooser, self._progress, iter(BACKOFF)
        while not progress.advanced:
            decode = await chooser.decode(self._trip, is_new=is_new)
            try:
                with (
                    Claim(decode.worker, len(self._order.context)),
                    self._trip.affinity.calling(decode.worker),
                ):
                    return await self._attempt(decode)
            except Unfinished as prefilling:
                chooser.blame(self._trip, prefilling.worker, prefilling.error)
            except InvalidRequestError:
                raise
            except KVTransferError as error:
                if not progress.unfinished:
                    return None
                if (pause := 0 if progress.advanced else next(pauses, None)) is None:
                    raise
                chooser.blame(self._trip, decode.worker, error)
                await asyncio.sleep(pause)
        try:
            async with asyncio.TaskGroup() as samples:
                for rest in progress.remainder():
                    onward = Trip(rest, self._trip.record, self._trip.affinity, {decode.worker})
                    samples.create_task(_Dispatch(chooser, onward, self._sink).travel())
        except* KVTransferError as errors:
            raise errors.exceptions[0] from None

    async def _attempt(self, decode: Pick[Worker]) -> None:
        order = self._order
        async with AsyncExitStack() as first_leg:
            source = await self._prefill(first_leg, decode)
            if source and order.sampling is None:
                cached, scores = source.call.cached_tokens, await source.scores()
                self._trip.affinity.begun = True
                self._sink(Step((), "length", Handoff("local"), (), scores, cached))
                return
            ticket = source.call.ticket if source else None
            if source and self._via_store:
                with suppress(Unfinished):  # Then decode computes what the store lacks.
                    await source.scores()
                ticket = None
            # Decode is called only now, so neither pool ever waits for the other.
            self._trip.record.call_decode(alone=source is None)
            steps = decode.worker.client.decode(
                order.prompt,
                order.sampling,
                ticket,
                n=order.n,
                generated=order.generated,
                prompt_logprobs=None if source else order.prompt_logprobs,
                request_id=order.id,
            )
            async with aclosing(steps):
                scores = ()
                async for step in steps:
                    if step.handoff:
                        self._check_model(decode.worker)
                        step, scores = await self._arrive(step, source)
                    if finished := self._deliver(step, scores):
                        await asyncio.sleep(0)  # The client's answer goes before our books.
                    if step.handoff:
                        await first_leg.aclose()
                    if finished and await self._finish(decode.worker, step):
                        return
        if self._progress.unfinished:
            raise PeerUnavailableError(f"{decode.worker.address} ended without a finish reason")

    async def _prefill(self, stack: AsyncExitStack, decode: Pick[Worker]) -> Prefilling | None:
        """A prefill that holds until the stack closes. Without one, decode computes the prompt."""
        order, trip = self._order, self._trip
        scored = order.prompt_logprobs is not None
        # Only whole entries pass through a store, so prefill must have one to add.
        entries = len(order.context) // ENTRY_TOKENS * ENTRY_TOKENS
        if self._via_store and not scored and entries <= decode.cached:
            return None
        for worker, cached, *_ in self._chooser.prefills(trip, decode):
            pays = decode.held - cached >= max(self._chooser.settings.min_remote_tokens, 1)
            # Prefill takes KV only of its own model and dtype.
            pays &= decode.holder.space[:2] == worker.space[:2] and not self._via_store
            # While another prefill worker failed, it may have left, and its client been closed.
            pays &= decode.holder.state == "ready" and decode.holder not in trip.failed
            holder = decode.holder if pays else None
            try:
                start = (0, None) if scored else (cached, holder)
                started = prefill(trip, worker, *start, self._via_store)
                return await stack.enter_async_context(started)
            except KVTransferError as error:
                self._chooser.blame(trip, worker, error)
        return None

    def _check_model(self, worker: Worker) -> None:
        """Refuse a call's steps if the worker may have restarted with other weights meanwhile."""
        if worker.silence or worker.model != self._trip.affinity.model:
            raise PeerUnavailableError(f"{worker.address} may have restarted since it was chosen")

    async def _arrive(
        self, step: Step, source: Prefilling | None
    ) -> tuple[Step, tuple[Logprobs, ...]]:
        """Decode's first step as the whole fleet saw it, and the scores that prefill gave."""
        assert step.handoff is not None
        handoff, scores = step.handoff, tuple[Logprobs, ...]()
        # A token is a cache hit only if neither worker computed it.
        cached = min(step.cached_tokens + handoff.tokens, len(self._order.prompt))
        if source:
            source.call.spent, cached = not self._via_store, min(source.call.cached_tokens, cached)
            if self._order.prompt_logprobs is not None:
                scores = await source.scores()
            if self._via_store:
                handoff = replace(
                    handoff, route="disaggregated" if handoff.tokens else "recomputed"
                )
        self._chooser.metrics.arrived(self._trip.record, handoff, step.kv_seconds)
        step = replace(step, handoff=handoff, cached_tokens=cached)
        return step, scores

    def _deliver(self, step: Step, scores: tuple[Logprobs, ...]) -> bool:
        """Returns whether the step finished its sample. A dropped one may send a few more."""
        if step.sample not in self._progress.unfinished:
            return False
        self._trip.affinity.begun = True
        self._progress.add(step)
        self._chooser.metrics.token(self._trip.record, step.sample)
        return self._sink(replace(step, prompt_logprobs=scores) if scores else step)

    async def _finish(self, worker: Worker, step: Step) -> bool:
        """A sample is done. Returns whether the call must be cut short, as no other goes on."""
        progress = self._progress
        whole = self._order.chains.continued(worker.space, progress.finish(step.sample))
        worker.expect(whole)()
        if not step.finish_reason and progress.unfinished:
            await worker.client.drop(self._order.id, step.sample)
        return not (step.finish_reason or progress.unfinished)
