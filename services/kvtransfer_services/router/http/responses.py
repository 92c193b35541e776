"""Sends an answer over HTTP, and stops making it as soon as the client has gone."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from kvtransfer.client import Handoff
from kvtransfer_services.router.http.errors import failure_of, response_to
from kvtransfer_services.router.status.record import RECORD

Json = dict[str, Any]
Answer = AsyncGenerator[Response | bytes, None]
"""One whole response, or a stream's events. The status waits for the first of them, so that a
refusal is never sent as a 200."""

_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answers:
    """Those in progress."""

    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()

    def abort(self) -> None:
        for each in self._open:
            each.reschedule(0)

    @asynccontextmanager
    async def abortable(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as limit:
                self._open.add(limit)
                try:
                    yield
                finally:
                    self._open.remove(limit)
        except TimeoutError:
            if limit.expired():
                raise HTTPException(503, "the router is stopping; try again") from None
            raise


class AnswerResponse(Response):
    """Starlette's own responses notice a disconnect only once a stream has begun, if at all."""

    def __init__(self, answers: Answers, answer: Answer) -> None:
        super().__init__()
        self._answers, self._answer = answers, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._send(scope, receive, send))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            gone.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming, last = False, b"data: [DONE]\n\n"
        try:
            async with self._answers.abortable(), aclosing(self._answer):
                async for part in self._answer:
                    if isinstance(part, Response):
                        whole = part
                        continue
                    if not streaming:
                        streaming = True
                        start = {"type": "http.response.start", "status": 200, "headers": _STREAM}
                        await send(start)
                    await send({"type": "http.response.body", "body": part, "more_body": True})
        except Exception as error:
            if streaming:
                failure = failure_of(error)
                RECORD.get().status, last = failure.status, event(failure.body) + last
            else:
                whole = response_to(error)
        if streaming:
            await send({"type": "http.response.body", "body": last})
        else:
            await whole(scope, receive, send)


def event(body: object) -> bytes:
    # ASCII, since some clients split lines at U+2028 and other Unicode line ends.
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()


def total(handoffs: Sequence[Handoff]) -> Handoff:
    """A response's `kv_transfer`. Where their routes differ, a recompute is never hidden."""
    routes = {handoff.route for handoff in handoffs}
    transports = {name for each in handoffs if each.transport for name in each.transport.split("+")}
    return Handoff(
        route=next((r for r in ("recomputed", "disaggregated") if r in routes), "local"),
        transport="+".join(sorted(transports)) or None,
        tokens=sum(handoff.tokens for handoff in handoffs),
        bytes=sum(handoff.bytes for handoff in handoffs),
        seconds=sum(handoff.seconds for handoff in handoffs),
    )


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
