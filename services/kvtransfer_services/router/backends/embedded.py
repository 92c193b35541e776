"""The first leg of a request: a prefill worker computes its prompt, and gives a ticket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

from kvtransfer.client import AsyncPrefill, Logprobs
from kvtransfer.errors import KVTransferError
from kvtransfer.model.fingerprint import mismatch
from kvtransfer.rpc.ticket import Ticket
from kvtransfer_services.router.choice import Trip
from kvtransfer_services.router.fleet.worker import Claim, Worker
from kvtransfer_services.router.scheduling.request import Order

FOLLOW_AFTER = 0.01
"""Seconds before a prefill's progress is read. Until then decode's call has the router to itself,
and a prefill that is over by then costs no reads at all."""


class Unfinished(Exception):
    """A prefill failed after its ticket, which is no fault of the decode worker's."""

    def __init__(self, worker: Worker, error: KVTransferError) -> None:
        self.worker, self.error = worker, error


class Prefilling:
    """Takes a prompt's tokens off its worker's backlog as they are computed."""

    def __init__(self, call: AsyncPrefill, claim: Claim, trip: Trip) -> None:
        self.call, self._claim, self._trip = call, claim, trip
        self._following: asyncio.Task[tuple[Logprobs, ...] | KVTransferError] | None = None
        self._timer = asyncio.get_running_loop().call_later(FOLLOW_AFTER, self._follow)
        self._advance(call.cached_tokens)

    async def scores(self) -> tuple[Logprobs, ...]:
        """Wait until the prompt is computed."""
        if isinstance(result := await self._follow(), KVTransferError):
            raise Unfinished(self._claim.worker, result)
        return result

    def close(self) -> None:
        (self._following or self._timer).cancel()

    def _follow(self) -> asyncio.Task[tuple[Logprobs, ...] | KVTransferError]:
        self._timer.cancel()
        self._following = self._following or asyncio.create_task(self._wait())
        return self._following

    async def _wait(self) -> tuple[Logprobs, ...] | KVTransferError:
        """A failure is returned, as it matters only for scores: decode recomputes what it lacks."""
        with self._claim:
            try:
                scores = await self.call.wait(on_progress=self._advance)
            except KVTransferError as error:
                return error
        self._trip.record.end_prefill()
        return scores

    def _advance(self, computed: int) -> None:
        self._claim.resize(len(self._trip.order.context) - computed)


@asynccontextmanager
async def prefill(
    trip: Trip, worker: Worker, cached: int, holder: Worker | None, to_store: bool
) -> AsyncIterator[Prefilling]:
    """`holder` is a decode worker to fetch the prompt's start from, as far as it has it."""
    order = trip.order
    async with AsyncExitStack() as stack:
        claim = stack.enter_context(worker.prefilling(order, cached))
        # The worker gives its own ticket only after it has pulled the holder's.
        async with _offer(holder, order) as prefix:
            call = await stack.enter_async_context(
                worker.client.prefill(
                    order.context,
                    prefix,
                    prompt_logprobs=order.prompt_logprobs,
                    to_store=to_store,
                    request_id=order.id,
                )
            )
        if call.ticket.model != (model := trip.affinity.model):  # It has just restarted.
            raise mismatch(call.ticket.model, str(model))
        yield stack.enter_context(closing(Prefilling(call, claim, trip)))


@asynccontextmanager
async def _offer(holder: Worker | None, order: Order) -> AsyncIterator[Ticket | None]:
    async with AsyncExitStack() as stack:
        ticket = None
        if holder is not None:
            stack.enter_context(Claim(holder, 0, seats=0))
            with suppress(KVTransferError):  # Then prefill computes those tokens too.
                ticket = await stack.enter_async_context(holder.client.offer_cached(order.context))
        yield ticket
