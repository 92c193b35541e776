"""Turns away a wrong key or too large a body before anything is parsed."""

import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtransfer_services.router.errors import WrongApiKeyError, failure_of

MAX_BODY_BYTES = 32 << 20
_OPEN_PATHS = ("/health", "/ready", "/metrics", "/openapi.json")
"""Probes carry no key, and none of these shows an address or a prompt."""


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def bounded() -> Message:
            nonlocal received
            received += len((message := await receive()).get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
            return message

        if scope["type"] == "http" and not self._admits(scope):
            wrong = WrongApiKeyError("the API key is missing or wrong; send it as a bearer token")
            await failure_of(wrong).response()(scope, receive, send)
        else:
            await self.app(scope, bounded, send)

    def _admits(self, scope: Scope) -> bool:
        if self.key is None or scope["path"] in _OPEN_PATHS:
            return True
        scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.key.encode())
