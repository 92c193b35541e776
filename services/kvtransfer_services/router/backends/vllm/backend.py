"""One request's way through vLLM workers."""

import asyncio
from contextlib import ExitStack, aclosing

from kvtransfer.errors import KVTransferError
from kvtransfer_services.router.backends.vllm.hints import client_of
from kvtransfer_services.router.backends.vllm.reply import shown, whole
from kvtransfer_services.router.backends.vllm.request import Asked
from kvtransfer_services.router.choice import BACKOFF, Chooser, Trip
from kvtransfer_services.router.fleet.worker import Claim, Worker
from kvtransfer_services.router.http.errors import Refusal
from kvtransfer_services.router.http.responses import Answer, Json, total
from kvtransfer_services.router.scheduling.balancer import Pick


class Relay:
    def __init__(self, chooser: Chooser, trip: Trip, asked: Asked) -> None:
        self._chooser, self._trip, self._asked = chooser, trip, asked
        self._refusal: tuple[Worker, KVTransferError] | None = None
        """By prefill. It is the request's fault, unless decode takes the same request."""

    async def answer(self) -> Answer:
        """Only until its first byte can it move, since no parser's state can be resumed."""
        pauses, begun = iter(BACKOFF), False
        while True:
            decode = await self._chooser.decode(self._trip, is_new=True)
            try:
                with (
                    Claim(decode.worker, len(self._trip.order.context)),
                    self._trip.affinity.calling(decode.worker),
                ):
                    async with aclosing(self._attempt(decode)) as parts:
                        async for part in parts:
                            begun = True
                            yield part
                if self._refusal:
                    self._chooser.blame(self._trip, *self._refusal)
                return
            except KVTransferError as error:
                if begun or (pause := next(pauses, None)) is None:
                    raise type(error)(f"decode worker {decode.worker.address}: {error}") from None
                self._chooser.blame(self._trip, decode.worker, error)
                await asyncio.sleep(pause)

    async def _attempt(self, decode: Pick[Worker]) -> Answer:
        with ExitStack() as offer:
            if ticket := await self._prefill(offer, decode):
                try:
                    async with aclosing(self._decode(decode.worker, ticket)) as parts:
                        async for part in parts:
                            offer.close()  # Whatever decode has not pulled by now, it never will.
                            yield part
                    return
                except Refusal:
                    pass  # It may quote the body, ticket and all. So we ask again, without one.
        async with aclosing(self._decode(decode.worker, None)) as parts:
            async for part in parts:
                yield part

    async def _prefill(self, offer: ExitStack, decode: Pick[Worker]) -> Json | None:
        """A ticket that holds until the stack closes. Without one, decode computes the prompt."""
        asked, order = self._asked, self._trip.order
        if not asked.can_split:
            return None
        for worker, cached, *_ in self._chooser.prefills(self._trip, decode):
            client = client_of(worker)
            offer.enter_context(Claim(worker, 0, seats=0))
            # By name, since a ticket may be on its way just as the client leaves.
            offer.callback(client.abandon, call := client.name_call())
            try:
                with worker.prefilling(order, cached):
                    body = asked.for_prefill(call)
                    async with client.send(asked.path, body, asked.headers) as leg:
                        ticket = (await whole(leg)).get("kv_transfer_params")
                self._trip.record.end_prefill()
                return ticket if isinstance(ticket, dict) else None
            except Refusal as refusal:
                self._refusal = worker, KVTransferError(str(refusal))
                return None
            except KVTransferError as error:
                self._chooser.blame(self._trip, worker, error)
        return None

    async def _decode(self, worker: Worker, ticket: Json | None) -> Answer:
        asked, client = self._asked, client_of(worker)
        metrics, record = self._chooser.metrics, self._trip.record
        call, asking, is_one = client.name_call(), asyncio.Lock(), asked.choices == 1

        async def recount() -> Json | None:
            """None if the worker cannot say what came of the ticket."""
            async with asking:
                if record.handoff is None:
                    handoffs, *seconds = await client.recount(call)
                    if handoffs or not ticket:
                        metrics.arrived(record, total(handoffs), *seconds)
            return vars(record.handoff) if record.handoff else None

        record.call_decode(alone=not ticket)
        early = None
        async with (
            client.send(asked.path, asked.for_decode(call, ticket), asked.headers) as reply,
            aclosing(shown(reply, recount)) as parts,
        ):
            try:
                async for part in parts:
                    if isinstance(part, bytes):  # A stream may be long, or never reach its end.
                        early = early or asyncio.create_task(recount())
                        if is_one:
                            metrics.token(record, 0)
                    yield part
            finally:
                if early:
                    early.cancel()
