"""JSON bodies, and a route whose one argument is its body."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvtransfer.errors import InvalidRequestError
from kvtransfer_services.router.http import limits


class BodyRoute(APIRoute):
    """FastAPI still documents it. Its general way of filling arguments would cost a tenth of all
    that the router spends on a request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        body = get_type_hints(self.endpoint)["request"]

        async def handle(request: Request) -> Response:
            try:
                asked = body.model_validate(await json_object(request))
            except ValidationError as error:
                raise RequestValidationError(error.errors(include_input=False)[:1]) from None
            response: Response = await self.endpoint(asked)
            return response

        return handle


async def json_object(request: Request) -> dict[str, Any]:
    # A web page can post any other type to a router on its visitor's machine, without asking.
    if not request.headers.get("Content-Type", "").lower().startswith("application/json"):
        raise InvalidRequestError("the body must be JSON, with Content-Type: application/json")
    try:
        data = b"".join([piece async for piece in request.stream()])  # `body` would keep it.
        _check_shape(data)
        try:
            parsed = from_json(data)
        except ValueError:
            # Slower, but it reads a byte order mark, and leaves a lone surrogate to its field.
            parsed = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return parsed


def _check_shape(data: bytes) -> None:
    """Parsing multiplies a body's size by up to 25, so its values are counted first."""
    if len(data) <= limits.MAX_OBJECTS:
        return
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (objects := data.count(b'"') // 2) <= limits.MAX_OBJECTS:
        data = b"".join(data.split(b'"')[::2])  # What is outside the strings.
        objects += data.count(b"[") + data.count(b"{")
    if objects > limits.MAX_OBJECTS or data.count(b",") >= limits.MAX_VALUES:
        raise HTTPException(
            413,
            f"a body may have {limits.MAX_VALUES} values, "
            f"and {limits.MAX_OBJECTS} strings, lists and objects",
        )
