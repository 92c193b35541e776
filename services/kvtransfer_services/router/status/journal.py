"""Gives each request to generate its id and its record, and counts how it ends."""

import logging
import secrets
from dataclasses import dataclass
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvtransfer.rpc.tracing import REQUEST_ID
from kvtransfer_services.router.status.metrics import Metrics
from kvtransfer_services.router.status.record import RECORD, Record

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""nginx's status for it."""
_ID_PREFIXES = {"/v1/completions": "cmpl", "/v1/chat/completions": "chatcmpl"}


@dataclass(frozen=True)
class Journal:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (prefix := _ID_PREFIXES.get(scope["path"])) is None:
            return await self.app(scope, receive, send)
        record, status = Record(f"{prefix}-{secrets.token_hex(16)}"), 0

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if "body" in message and not message.get("more_body"):
                record.status = record.status or status
            await send(message)

        named, recorded = REQUEST_ID.set(record.id), RECORD.set(record)
        try:
            await self.app(scope, receive, noted)
        finally:
            record.ended, record.status = monotonic(), record.status or CLIENT_LEFT
            self.metrics.responses.labels(record.status).inc()
            if log.isEnabledFor(logging.DEBUG):
                log.debug("ended: %s", record.shown())
            REQUEST_ID.reset(named)
            RECORD.reset(recorded)
