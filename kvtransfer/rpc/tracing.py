"""One id for a request in every daemon's log. Each gRPC call passes it on."""

import re
from contextvars import ContextVar

from kvtransfer.rpc.trust import Trust

REQUEST_ID = ContextVar("request_id", default="")
HEADER = "x-request-id"


def adopt(request_id: str) -> None:
    """Work under that request id from now on. A caller chose it, so make it fit for a header."""
    REQUEST_ID.set(re.sub(r"[^\w.:-]", "_", request_id[:128], flags=re.ASCII))


def metadata(trust: Trust) -> tuple[tuple[str, str], ...]:
    """Return the headers of a gRPC call. Ask anew for each call, since the token may rotate."""
    token = [("authorization", f"Bearer {token}") for token in trust.tokens[:1]]
    return (*token, *([(HEADER, request_id)] if (request_id := REQUEST_ID.get()) else []))
