"""The first leg of a request: a prefill worker computes its prompt, and gives a ticket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from kvtransfer.client import Logprobs
from kvtransfer.client.aio import AsyncPrefill
from kvtransfer.errors import KVTransferError
from kvtransfer.rpc.ticket import Ticket
from kvtransfer_services.router.order import Order
from kvtransfer_services.router.worker import Claim, Worker


@dataclass(frozen=True)
class Prefilling:
    call: AsyncPrefill
    done: "asyncio.Task[tuple[Logprobs, ...] | KVTransferError]"

    async def scores(self) -> tuple[Logprobs, ...]:
        """Wait until the prompt is computed."""
        if isinstance(result := await self.done, KVTransferError):
            raise result
        return result


@asynccontextmanager
async def prefill(
    order: Order, worker: Worker, cached: int, holder: Worker | None
) -> AsyncIterator[Prefilling]:
    """`holder` is a decode worker to fetch the prompt's start from, as far as it has it."""
    tokens = len(order.context)
    async with AsyncExitStack() as stack:
        claim = stack.enter_context(Claim(worker, tokens - cached))
        worker.computed += tokens - cached
        stack.callback(worker.expect(order.chains[worker.space]))
        # The worker gives its own ticket only after it has pulled the holder's.
        async with _offer(holder, order) as prefix:
            call = await stack.enter_async_context(
                worker.client.prefill(
                    order.context,
                    prefix,
                    prompt_logprobs=order.prompt_logprobs,
                    request_id=order.id,
                )
            )
        claim.resize(tokens - call.cached_tokens)
        done = asyncio.create_task(_follow(call, claim, tokens))
        stack.callback(done.cancel)
        yield Prefilling(call, done)


@asynccontextmanager
async def _offer(holder: Worker | None, order: Order) -> AsyncIterator[Ticket | None]:
    async with AsyncExitStack() as stack:
        ticket = None
        if holder is not None:
            stack.enter_context(Claim(holder, 0, seats=0))
            with suppress(KVTransferError):  # Then prefill computes those tokens too.
                ticket = await stack.enter_async_context(holder.client.offer_cached(order.context))
        yield ticket


async def _follow(
    call: AsyncPrefill, claim: Claim, tokens: int
) -> tuple[Logprobs, ...] | KVTransferError:
    """A failure is returned, as it matters only for scores: decode recomputes what it misses."""
    with claim:
        try:
            return await call.wait(lambda computed: claim.resize(tokens - computed))
        except KVTransferError as error:
            return error
