"""Sends a reply over HTTP, and stops generating as soon as the client has gone."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kvtransfer_services.router.errors import failure_of
from kvtransfer_services.router.replies import Reply
from kvtransfer_services.router.writer import Delta


class GeneratedResponse(Response):
    """Starlette's own responses notice a disconnect only once a stream has begun, if at all."""

    def __init__(self, reply: Reply, deltas: AsyncGenerator[Delta, None], stream: bool) -> None:
        super().__init__()
        self._reply, self._deltas, self._stream = reply, deltas, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(scope, receive, send))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            gone.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            if self._stream:
                # The status waits for the first token, so that a refusal is never sent as a 200.
                events = self._events(await anext(self._deltas))
                headers = {"Cache-Control": "no-cache"}
                response = StreamingResponse(events, 200, headers, "text/event-stream")
                await response.stream_response(send)
            else:
                whole = self._reply.whole([delta async for delta in self._deltas])
                await JSONResponse(whole)(scope, receive, send)

    async def _events(self, first: Delta) -> AsyncIterator[str]:
        yield "".join(map(_event, self._reply.chunks(first)))
        try:
            async for delta in self._deltas:
                yield "".join(map(_event, self._reply.chunks(delta)))
        except Exception as error:
            yield _event(failure_of(error).body)
        yield "data: [DONE]\n\n"


def _event(body: object) -> str:
    # ASCII, since some clients split lines at U+2028 and other Unicode line ends.
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
