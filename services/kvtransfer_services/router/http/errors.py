"""The one mapping from our errors to HTTP statuses and OpenAI's error objects."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from kvtransfer import InvalidRequestError, KVTransferError, OverloadedError, TransferError

log = logging.getLogger(__name__)

MAX_QUOTED = 256
"""The most characters of a client's own text that an error repeats."""
RETRY_SOON = {"Retry-After": "1"}


class ErrorObject(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorObject


@dataclass(eq=False)
class ApiError(Exception):
    """An error as the client sees it."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = ErrorObject(message=self.message, type=kind, param=self.param, code=self.code)
        return ErrorBody(error=error).model_dump()

    def response(self) -> Response:
        return JSONResponse(self.body, self.status, self.headers)


class FieldError(ApiError, InvalidRequestError):
    def __init__(self, field: str, message: str, code: str | None = None) -> None:
        super().__init__(400, message, code, field)


class WorkerRefusedError(ApiError):
    """A worker's own 4xx, to pass on as it is. Its body may quote the prompt: never log that."""

    def __init__(self, response: Response) -> None:
        status, self._response = response.status_code, response
        super().__init__(status, f"it refused the request with status {status}")

    def response(self) -> Response:
        return self._response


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
