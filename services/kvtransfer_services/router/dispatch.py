"""One sequence's way through the workers: prefill, a ticket, then decode."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from kvtransfer.client import Sampling, Step
from kvtransfer.errors import KVTransferError
from kvtransfer.keys import Prompt
from kvtransfer.rpc.ticket import Ticket
from kvtransfer_services.router.fleet import Fleet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dispatcher:
    fleet: Fleet
    min_remote_tokens: int

    async def generate(
        self, prompt: Prompt, sampling: Sampling, request_id: str
    ) -> AsyncGenerator[Step, None]:
        """Closing it frees the sequence's blocks on both workers."""
        prefilling = AsyncExitStack()
        # Closed, not exited: an error from decode must not be held against the prefill worker.
        async with aclosing(prefilling):
            ticket = await self._ticket(prefilling, prompt, request_id)
            # Decode is picked and called only now, so neither pool ever waits for the other.
            with self.fleet.pick("decode").serving() as decode:
                steps = decode.decode(prompt, sampling, ticket, request_id=request_id)
                async with aclosing(steps):
                    async for step in steps:
                        if step.handoff:
                            await prefilling.aclose()
                        yield step

    async def _ticket(
        self, prefilling: AsyncExitStack, prompt: Prompt, request_id: str
    ) -> Ticket | None:
        """A ticket that holds until `prefilling` closes. Without one, decode does the prefill."""
        if len(prompt) < self.min_remote_tokens or not self.fleet.ready("prefill"):
            return None
        try:
            return await prefilling.enter_async_context(self._prefill(prompt, request_id))
        except KVTransferError as error:
            log.warning("%s is left to its decode worker, as prefill failed: %s", request_id, error)
            return None

    @asynccontextmanager
    async def _prefill(self, prompt: Prompt, request_id: str) -> AsyncIterator[Ticket]:
        with self.fleet.pick("prefill").serving() as client:
            async with client.prefill(prompt, request_id=request_id) as prefill:
                yield prefill.ticket
