"""Turns away a stranger or too large a body before anything is parsed."""

import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtransfer.rpc.trust import Trust
from kvtransfer_services.router.http import limits
from kvtransfer_services.router.http.errors import WrongApiKeyError, response_to

_OPEN_PATHS = ("/", "/health", "/ready", "/metrics", "/openapi.json")
"""Probes carry no key, and none of these shows an address or a prompt. The status page comes
empty, and asks for the key."""


@dataclass
class Guard:
    app: ASGIApp
    key: str | None
    trust: Trust
    _held: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = charged = 0

        async def bounded() -> Message:
            nonlocal received, charged
            received += len((message := await receive()).get("body", b""))
            _check_size(received)
            # By what has come and not by what was announced, which costs a client nothing.
            more = max(received - limits.SMALL_BODY_BYTES, 0) - charged
            if more and self._held + more > limits.MAX_HELD_BYTES:
                busy = "the router holds too many large requests; try again"
                raise HTTPException(429, busy, {"Retry-After": "1"})
            self._held, charged = self._held + more, charged + more
            return message

        try:
            headers = Headers(scope=scope)
            self._check_bearer(scope["path"], headers.get("Authorization", ""))
            _check_size(int(headers.get("Content-Length", 0)))
            await self.app(scope, bounded, send)
        except Exception as error:  # The server would log its message, which may quote a prompt.
            await response_to(error)(scope, receive, send)
        finally:
            self._held -= charged

    def _check_bearer(self, path: str, authorization: str) -> None:
        """Whatever is neither a probe nor OpenAI's is for operators, routes to come included."""
        if path in _OPEN_PATHS:
            return
        scheme, _, given = authorization.partition(" ")
        bearer = given if scheme.lower() == "bearer" else ""
        if not path.startswith("/v1/") and self.trust.tokens:
            admitted, name = self.trust.accepts(bearer), "cluster token"
        else:
            admitted = self.key is None or hmac.compare_digest(bearer.encode(), self.key.encode())
            name = "API key"
        if not admitted:
            raise WrongApiKeyError(f"the {name} is missing or wrong; send it as a bearer token")


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {limits.MAX_BODY_BYTES >> 20} MiB")
