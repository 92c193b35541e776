"""Checks a request before a route acts on it: its key, its size and its JSON."""

import json
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import ErrorDetails, from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtransfer.rpc.trust import Trust
from kvtransfer_services.router.http import limits
from kvtransfer_services.router.http.keys import ApiKeys
from kvtransfer_services.router.http.paths import is_for_clients
from kvtransfer_services.router.http.responses import MAX_QUOTED, RETRY_SOON, ApiError, api_error

_OPEN_PATHS = ("/", "/health", "/ready", "/metrics", "/openapi.json")
"""The paths that need no key. Probes carry none, and none of these shows an address or a prompt.
The status page comes empty, and asks for the key."""
CLIENT = ContextVar("client", default=("", ""))
"""Who sent the request: its API key and its address. Clients take turns in the queue."""


@dataclass
class GuardMiddleware:
    """Authenticates a request, bounds its body, and answers any error that its route raises."""

    app: ASGIApp
    keys: ApiKeys
    trust: Trust
    _held_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = charged = 0

        async def bounded_receive() -> Message:
            nonlocal received, charged
            received += len((message := await receive()).get("body", b""))
            _check_size(received)
            # Charge what has arrived, since announcing a length costs a client nothing.
            more = max(received - limits.SMALL_BODY_BYTES, 0) - charged
            if more and self._held_bytes + more > limits.MAX_HELD_BYTES:
                busy = "the router holds too many large requests; try again"
                raise ApiError(429, busy, headers=RETRY_SOON)
            self._held_bytes, charged = self._held_bytes + more, charged + more
            return message

        try:
            headers = Headers(scope=scope)
            if scope["path"] not in _OPEN_PATHS:
                key = self._authenticate(scope["path"], headers)
                CLIENT.set((key, (scope.get("client") or ("",))[0]))
            _check_size(int(headers.get("Content-Length", 0)))
            await self.app(scope, bounded_receive, send)
        except Exception as error:  # uvicorn would log its message, which may quote a prompt.
            await api_error(error).response(scope["path"])(scope, receive, send)
        finally:
            self._held_bytes -= charged

    def _authenticate(self, path: str, headers: Headers) -> str:
        """Require an API key of clients, and of operators the cluster token if there is one.

        Return the key, if one was needed.
        """
        given, changes_fleet = given_key(headers), path.startswith("/workers/")
        if not is_for_clients(path) and self.trust.tokens:
            admitted, name = self.trust.accepts(given), "cluster token"
        elif changes_fleet:
            raise ApiError(403, "changing the fleet needs a cluster token, and the router has none")
        elif not self.keys:
            return ""
        else:
            # Anthropic's client may send both headers, with another service's token in one.
            given = given if self.keys.accepts(given) else headers.get("X-Api-Key", "")
            admitted, name = self.keys.accepts(given), "API key"
        if not admitted:
            message = f"the {name} is missing or wrong; send it as a bearer token"
            raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return given


def given_key(headers: Headers) -> str:
    """Return a request's bearer token, or else the key in Anthropic's header."""
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    return given if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")


class PlainRoute(APIRoute):
    """A route whose one argument is the request. FastAPI documents it, and we call it."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


class BodyRoute(APIRoute):
    """A route whose one argument is its `body`. FastAPI documents it, but we fill the argument:
    FastAPI's general way would cost a tenth of all that the router spends on a request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        schema = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            try:
                body = schema.model_validate(await json_object(request))
            except ValidationError as error:
                raise _malformed(error.errors(include_input=False)[0]) from None
            response: Response = await self.endpoint(body)
            return response

        return handle


async def whole_body(request: Request) -> bytes:
    try:
        return b"".join([piece async for piece in request.stream()])  # `body` would keep it.
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None


async def json_object(request: Request) -> dict[str, Any]:
    """Read a request's body, which must be a JSON object within the limits."""
    # A web page can post any other type to a router on its visitor's machine, without asking.
    if not request.headers.get("Content-Type", "").lower().startswith("application/json"):
        raise ApiError(400, "the body must be JSON, with Content-Type: application/json")
    try:
        _check_shape(data := await whole_body(request))
        try:
            parsed = from_json(data)
        except ValueError:
            # Slower, but it reads a byte order mark, and leaves a lone surrogate to its field.
            parsed = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "the body must be a JSON object")
    return parsed


def safe_headers(headers: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Pick the named headers to pass on. One that is not printable ASCII is left out."""
    given = ((name, headers.get(name, "")) for name in names)
    return {name: text for name, text in given if text and text.isascii() and text.isprintable()}


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {limits.MAX_BODY_BYTES >> 20} MiB")


def _check_shape(data: bytes) -> None:
    """Count a body's values before it is parsed, which multiplies its size by up to 25."""
    if len(data) <= limits.MAX_OBJECTS:
        return
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (objects := data.count(b'"') // 2) <= limits.MAX_OBJECTS:
        data = b"".join(data.split(b'"')[::2])  # What is outside the strings.
        objects += data.count(b"[") + data.count(b"{")
    if objects > limits.MAX_OBJECTS or data.count(b",") >= limits.MAX_VALUES:
        most = f"{limits.MAX_VALUES} values, and {limits.MAX_OBJECTS} strings, lists and objects"
        raise ApiError(413, f"a body may have {most}")


def _malformed(problem: ErrorDetails) -> ApiError:
    field = ".".join(map(str, problem["loc"]))[:MAX_QUOTED]
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{field} is not supported; omit it", "unsupported_parameter", field)
    message = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{field or 'the body'}: {message}", param=field or None)
