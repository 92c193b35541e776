"""A route whose one argument is its JSON body."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from kvtransfer.errors import InvalidRequestError


class BodyRoute(APIRoute):
    """FastAPI still documents it. Its general way of filling arguments would cost a tenth of all
    that the router spends on a request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        body = get_type_hints(self.endpoint)["request"]

        async def handle(request: Request) -> Response:
            try:
                asked = body.model_validate(await json_object(request))
            except ValidationError as error:
                raise RequestValidationError(error.errors()) from None
            response: Response = await self.endpoint(asked)
            return response

        return handle


async def json_object(request: Request) -> dict[str, Any]:
    # A web page can post any other type to a router on its visitor's machine, without asking.
    if not request.headers.get("Content-Type", "").lower().startswith("application/json"):
        raise InvalidRequestError("the body must be JSON, with Content-Type: application/json")
    try:
        data = await request.body()
        try:
            parsed = from_json(data)
        except ValueError:
            # Slower, but it reads a byte order mark, and leaves a lone surrogate to its field.
            parsed = json.loads(data)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return parsed
