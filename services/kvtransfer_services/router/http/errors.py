"""The one mapping from our errors to HTTP statuses and OpenAI's error objects."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from kvtransfer.errors import InvalidRequestError, KVTransferError, OverloadedError, TransferError

log = logging.getLogger(__name__)

_QUOTED = 256
"""The most characters of a client's own text that an error repeats."""


class FieldError(InvalidRequestError):
    """A request that is wrong in one field."""

    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code


class UnknownModelError(InvalidRequestError):
    def __init__(self, asked: str, served: Sequence[str]) -> None:
        names = " or ".join(map(repr, served))
        super().__init__(f"the model {asked[:_QUOTED]!r} is not served here; ask for {names}")


class Refusal(Exception):
    """A vLLM worker's verdict on a request. It may quote the prompt, so it is never logged."""

    def __init__(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        super().__init__(f"it refused the request with status {status}")
        self.response = Response(body, status, headers)


class WrongApiKeyError(InvalidRequestError):
    pass


class ErrorObject(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorObject


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = ErrorObject(message=self.message, type=kind, param=self.param, code=self.code)
        return ErrorBody(error=error).model_dump()

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


def response_to(error: Exception) -> Response:
    return error.response if isinstance(error, Refusal) else failure_of(error).response()


def failure_of(error: Exception) -> Failure:
    """A client reads what is wrong with its request. Other errors name workers: they are logged."""
    match error:
        case WrongApiKeyError():
            challenge = {"WWW-Authenticate": "Bearer"}
            return Failure(401, str(error), "invalid_api_key", headers=challenge)
        case UnknownModelError():
            return Failure(404, str(error), "model_not_found", "model")
        case FieldError():
            return Failure(400, str(error), error.code, error.field)
        case InvalidRequestError():
            return Failure(400, str(error))
        case RequestValidationError():
            return _malformed(error.errors()[0])
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, KVTransferError):
        log.warning("a request failed: %r", error)
    else:  # Its message may quote the prompt.
        where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.error("a request failed with %s at\n%s", type(error).__name__, where)
    match error:
        case OverloadedError():
            retry = {"Retry-After": "1"}
            return Failure(429, "the workers are overloaded; try again", "overloaded", None, retry)
        case TransferError():
            return Failure(503, "no decode worker can serve the request; try again", "unavailable")
    return Failure(500, "the request failed; the router's log says why", "internal")


def _malformed(problem: Mapping[str, Any]) -> Failure:
    field = ".".join(map(str, problem["loc"]))[:_QUOTED]
    if problem["type"] == "extra_forbidden":
        return Failure(400, f"{field} is not supported; omit it", "unsupported_parameter", field)
    message = problem["msg"].removeprefix("Value error, ")
    return Failure(400, f"{field or 'the body'}: {message}", param=field or None)
