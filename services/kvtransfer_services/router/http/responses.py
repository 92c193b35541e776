"""What the router sends: an answer for as long as its client stays, or an error.

This is the one mapping from our errors to HTTP statuses and each API's error objects.
"""

import asyncio
import json
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from kvtransfer import InvalidRequestError, KVTransferError, OverloadedError, TransferError
from kvtransfer_services.router.http.paths import CHAT, COMPLETIONS, MESSAGES, RESPONSES

MAX_QUOTED = 256
"""The most characters of a client's own text that an error repeats."""
RETRY_SECONDS = 1
RETRY_SOON = {"Retry-After": str(RETRY_SECONDS)}
Json = dict[str, Any]
Emit = Callable[[Response | bytes], Awaitable[None]]
"""Takes one whole response, or the next events of a stream."""

_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
MESSAGES_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}

log = logging.getLogger(__name__)


class ErrorObject(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorObject


class MessagesError(BaseModel):
    type: str
    message: str


class MessagesErrorBody(BaseModel):
    """An error of Anthropic's API."""

    type: Literal["error"] = "error"
    error: MessagesError


@dataclass(eq=False)
class ApiError(Exception):
    """An error as the client sees it."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    def body(self, path: str) -> Json:
        """Write the error in the shape of the API that has this route."""
        if path.startswith(MESSAGES):
            usual = "invalid_request_error" if self.status < 500 else "api_error"
            theirs = MessagesError(
                type=MESSAGES_ERRORS.get(self.status, usual), message=self.message
            )
            return MessagesErrorBody(error=theirs).model_dump()
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = ErrorObject(message=self.message, type=kind, param=self.param, code=self.code)
        return ErrorBody(error=error).model_dump()

    def response(self, path: str = "") -> Response:
        return JSONResponse(self.body(path), self.status, self.headers)

    def event(self, path: str) -> bytes:
        """Write the error as the last event of a stream."""
        body = self.body(path)
        if path.startswith(RESPONSES):  # Its event is flat, but its clients look for `error`.
            body = body["error"] | body | {"type": "error"}
        return event(body, "error" if path.startswith((MESSAGES, RESPONSES)) else "")


class FieldError(ApiError, InvalidRequestError):
    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(400, message, code, field)


class WorkerRefusedError(ApiError):
    """A worker's own 4xx, to pass on as it is. Its body may quote the prompt: never log that."""

    def __init__(self, response: Response) -> None:
        status, self._response = response.status_code, response
        super().__init__(status, f"it refused the request with status {status}")

    def response(self, path: str = "") -> Response:
        """Return it, unless it is not in the shape of the route's API, as vLLM's may not be."""
        with suppress(ValueError, LookupError, TypeError):
            if path.startswith(MESSAGES) and "type" not in json.loads(self.data):
                return self._in_its_words().response(path)
        return self._response

    def event(self, path: str) -> bytes:
        with suppress(ValueError, LookupError, TypeError):
            return self._in_its_words().event(path)
        return super().event(path)

    def _in_its_words(self) -> ApiError:
        error = json.loads(self.data)["error"]
        said = error if isinstance(error, str) else error["message"]
        headers = {k: v for k, v in self._response.headers.items() if "content-" not in k}
        return ApiError(self.status, said, headers=headers)

    @property
    def data(self) -> bytes:
        return bytes(self._response.body)


def api_error(error: Exception) -> ApiError:
    """Tell the client what is wrong with its request. Log other errors, which may name workers."""
    match error:
        case ApiError():
            return error
        case InvalidRequestError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case KVTransferError():
            log.warning("a request failed: %r", error)
        case _:  # Its message may quote the prompt.
            where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            log.error("a request failed with %s at\n%s", type(error).__name__, where)
    if isinstance(error, OverloadedError):
        message = "the workers are overloaded; try again"
        return ApiError(429, message, "overloaded", headers=RETRY_SOON)
    if isinstance(error, TransferError):
        return ApiError(503, "no decode worker can serve the request; try again", "unavailable")
    return ApiError(500, "the request failed; the router's log says why", "internal")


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

        status, path = 200, scope["path"]
        last = b"data: [DONE]\n\n" if path in (COMPLETIONS, CHAT) else b""
        answers = scope["app"].state.answers
        answers.add(timeout := asyncio.timeout(None))
        try:
            async with timeout:
                await self._answer(emit)
        except Exception as error:
            stopping = ApiError(503, "the router is stopping; try again")
            failure = stopping if timeout.expired() else api_error(error)
            whole, status, last = failure.response(path), failure.status, failure.event(path) + last
        finally:
            answers.remove(timeout)
        if whole and not streaming:
            await whole(scope, receive, send)
        else:  # The status here is for the request's record. The client has had its 200.
            await send({"type": "http.response.body", "body": last, "status": status})


def dump_json(body: object) -> bytes:
    """Encode JSON in ASCII: some clients split a stream's lines at U+2028 and the like."""
    return json.dumps(body, separators=(",", ":")).encode()


def dump_request(body: Json) -> bytes:
    """Encode a worker's request, several times faster. A long prompt of ids makes that matter."""
    try:
        return to_json(body)
    except PydanticSerializationError:  # A lone surrogate, which is the engine's to judge.
        return dump_json(body)


def event(body: object, name: str = "") -> bytes:
    data = b"data: %b\n\n" % dump_json(body)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
