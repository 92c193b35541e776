"""Sends an answer over HTTP, and stops making it as soon as the client has gone."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from kvtransfer_services.router.http.errors import ApiError, api_error

Json = dict[str, Any]
Emit = Callable[[Response | bytes], Awaitable[None]]
"""Takes one whole response, or the next events of a stream."""

_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class AnswerResponse(Response):
    """Runs `answer` and sends what it emits. The status waits for the first output, so an error is
    never sent as a 200. Starlette's own responses notice no disconnect before a stream begins."""

    def __init__(self, answer: Callable[[Emit], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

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
        whole, streaming = None, False

        async def emit(part: Response | bytes) -> None:
            nonlocal whole, streaming
            if isinstance(part, Response):
                whole = part
                return
            if not streaming:
                streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM})
            await send({"type": "http.response.body", "body": part, "more_body": True})

        status, last = 200, b"data: [DONE]\n\n"
        answers = scope["app"].state.answers
        answers.add(timeout := asyncio.timeout(None))
        try:
            async with timeout:
                await self._answer(emit)
        except Exception as error:
            stopping = ApiError(503, "the router is stopping; try again")
            failure = stopping if timeout.expired() else api_error(error)
            whole, status, last = failure.response(), failure.status, event(failure.body) + last
        finally:
            answers.remove(timeout)
        if whole and not streaming:
            await whole(scope, receive, send)
        else:  # The status here is for the request's record. The client has had its 200.
            await send({"type": "http.response.body", "body": last, "status": status})


def dump_json(body: object) -> bytes:
    """Encode JSON in ASCII: some clients split a stream's lines at U+2028 and the like."""
    return json.dumps(body, separators=(",", ":")).encode()


def event(body: object) -> bytes:
    return b"data: %b\n\n" % dump_json(body)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
