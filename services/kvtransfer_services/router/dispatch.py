"""One prompt's way through the workers, and through others when they fail."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field, replace

from kvtransfer.client import Handoff, Logprobs, Step
from kvtransfer.errors import InvalidRequestError, KVTransferError, PeerUnavailableError
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer_services.router.admission import Admission
from kvtransfer_services.router.balancer import Balancer, Pick
from kvtransfer_services.router.fleet import ROLES, Fleet
from kvtransfer_services.router.index import KeySpace
from kvtransfer_services.router.metrics import Metrics
from kvtransfer_services.router.order import Order, Progress
from kvtransfer_services.router.policy import policy_named
from kvtransfer_services.router.prefilling import Prefilling, prefill
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.stored import StoredPrefixes
from kvtransfer_services.router.worker import Claim, Worker

log = logging.getLogger(__name__)

BACKOFF = (0.0, 0.05, 0.25)
"""Seconds before each retry. A new token starts the count again."""
PREFILL_ATTEMPTS = 2

Sink = Callable[[Step], bool]
"""Takes a step, and says whether its sample is finished."""


@dataclass(frozen=True)
class _Trip:
    order: Order
    sink: Sink
    progress: Progress
    failed: set[Worker] = field(default_factory=set)
    """Workers that have let it down. Their reports may not yet say that they are gone."""
    stored: dict[KeySpace, int] = field(default_factory=dict)
    """What the store holds of its prompt."""


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.fleet, self._min_remote_tokens = fleet, settings.min_remote_tokens
        self._admission = Admission(fleet, settings)
        self._balancers = {role: Balancer(policy_named(settings.policy)) for role in ROLES}
        self.stored = StoredPrefixes(settings) if settings.store else None
        self._via_store = settings.via_store
        self.metrics = Metrics(fleet, self._admission)

    async def run(self, order: Order, sink: Sink, *, is_new: bool) -> None:
        """Give the sink each step once. Cancelling frees the blocks on every worker."""
        trip = _Trip(order, sink, Progress(order))
        if self.stored and order.prompt_logprobs is None:
            workers = [*self.fleet.ready["prefill"], *self.fleet.ready["decode"]]
            trip.stored.update(await self.stored.lookup(order.context, workers))
        await self._travel(trip, is_new)

    async def _travel(self, trip: _Trip, is_new: bool = False) -> None:
        order, progress, pauses = trip.order, trip.progress, iter(BACKOFF)
        while not progress.advanced:
            retry = bool(trip.failed)
            vacant = await self._admission.enter(
                order.longest, is_new=is_new and not retry, is_retry=retry
            )
            decode = self._pick("decode", _without(trip.failed, vacant) or vacant, trip)
            try:
                with Claim(decode.worker, len(order.context)):
                    return await self._attempt(trip, decode)
            except InvalidRequestError:
                raise
            except KVTransferError as error:
                if not progress.unfinished:
                    return None
                if (pause := 0 if progress.advanced else next(pauses, None)) is None:
                    raise
                self._blame(trip, decode.worker, error)
                await asyncio.sleep(pause)
        try:
            async with asyncio.TaskGroup() as samples:
                for rest in progress.remainder():
                    onward = _Trip(rest, trip.sink, Progress(rest), {decode.worker})
                    samples.create_task(self._travel(onward))
        except* KVTransferError as errors:
            raise errors.exceptions[0] from None

    async def _attempt(self, trip: _Trip, decode: Pick[Worker]) -> None:
        order = trip.order
        async with AsyncExitStack() as first_leg:
            source = await self._prefill(first_leg, trip, decode)
            if source and order.sampling is None:
                cached, scores = source.call.cached_tokens, await source.scores()
                trip.sink(Step((), "length", Handoff("local"), (), scores, cached))
                return
            ticket = source.call.ticket if source else None
            if source and self._via_store:
                with suppress(KVTransferError):  # Then decode computes what the store lacks.
                    await source.scores()
                ticket = None
            # Decode is called only now, so neither pool ever waits for the other.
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
                        step, scores = await self._arrive(order, step, source)
                    if finished := _deliver(trip, step, scores):
                        await asyncio.sleep(0)  # The client's answer goes before our books.
                    if step.handoff:
                        await first_leg.aclose()
                    if finished and await self._finish(trip, decode.worker, step):
                        return
        if trip.progress.unfinished:
            raise PeerUnavailableError(f"{decode.worker.address} ended without a finish reason")

    async def _prefill(
        self, stack: AsyncExitStack, trip: _Trip, decode: Pick[Worker]
    ) -> Prefilling | None:
        """A prefill that holds until the stack closes. Without one, decode computes the prompt."""
        order, least = trip.order, self._min_remote_tokens
        tokens, scored = len(order.context), order.prompt_logprobs is not None
        # Scores need logits, which no cache holds.
        if tokens - (0 if scored else decode.cached) < least:
            return None
        # Only whole entries pass through a store, so prefill must have one to add.
        if (
            self._via_store
            and not scored
            and tokens // ENTRY_TOKENS * ENTRY_TOKENS <= decode.cached
        ):
            return None
        for _ in range(PREFILL_ATTEMPTS):
            vacant = [worker for worker in self.fleet.ready["prefill"] if worker.takes(tokens)]
            if not (vacant := _without(trip.failed, vacant)):
                break
            worker, cached, *_ = self._pick("prefill", vacant, trip)
            # KV of another dtype would enter prefill's cache as if it were its own.
            pays = decode.held - cached >= max(least, 1)
            pays &= decode.holder.space.dtype == worker.space.dtype and not self._via_store
            holder = decode.holder if pays and decode.holder not in trip.failed else None
            try:
                start = (0, None) if scored else (cached, holder)
                started = prefill(order, worker, *start, self._via_store)
                return await stack.enter_async_context(started)
            except KVTransferError as error:
                self._blame(trip, worker, error)
        return None

    async def _arrive(
        self, order: Order, step: Step, source: Prefilling | None
    ) -> tuple[Step, tuple[Logprobs, ...]]:
        """Decode's first step as the whole fleet saw it, and the scores that prefill gave."""
        assert step.handoff is not None
        handoff, scores = step.handoff, tuple[Logprobs, ...]()
        # A token is a cache hit only if neither worker computed it.
        cached = min(step.cached_tokens + handoff.tokens, len(order.prompt))
        if source:
            source.call.spent, cached = not self._via_store, min(source.call.cached_tokens, cached)
            if order.prompt_logprobs is not None:
                scores = await source.scores()
            if self._via_store:
                handoff = replace(
                    handoff, route="disaggregated" if handoff.tokens else "recomputed"
                )
        self.metrics.handoffs.labels(handoff.route).inc()
        step = replace(step, handoff=handoff, cached_tokens=cached)
        return step, scores

    async def _finish(self, trip: _Trip, worker: Worker, step: Step) -> bool:
        """A sample is done. Returns whether the call must be cut short, as no other goes on."""
        progress = trip.progress
        whole = trip.order.chains.continued(worker.space, progress.finish(step.sample))
        worker.expect(whole)()
        if not step.finish_reason and progress.unfinished:
            await worker.client.drop(trip.order.id, step.sample)
        return not (step.finish_reason or progress.unfinished)

    def _pick(self, role: str, workers: list[Worker], trip: _Trip) -> Pick[Worker]:
        order = trip.order
        return self._balancers[role].pick(workers, order.chains, len(order.context), trip.stored)

    def _blame(self, trip: _Trip, worker: Worker, error: KVTransferError) -> None:
        log.warning("%s leaves %s worker %s: %s", trip.order.id, worker.role, worker.address, error)
        self.metrics.failovers.labels(worker.role).inc()
        trip.failed.add(worker)


def _deliver(trip: _Trip, step: Step, scores: tuple[Logprobs, ...]) -> bool:
    """Returns whether the step finished its sample. One that was dropped may send a few more."""
    if step.sample not in trip.progress.unfinished:
        return False
    trip.progress.add(step)
    return trip.sink(replace(step, prompt_logprobs=scores) if scores else step)


def _without(failed: set[Worker], workers: list[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker not in failed] if failed else workers
