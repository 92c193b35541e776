"""The router as a process."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address
from kvtransfer_services.router.app import create_app
from kvtransfer_services.router.http.connection import Connection
from kvtransfer_services.router.http.responses import Answers
from kvtransfer_services.router.http.tls import server_context
from kvtransfer_services.router.settings import RouterSettings

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so we never close one as they send."""
_BACKLOG = 4096
_FAREWELL_SECONDS = 2
"""For a client to read that its request was ended."""


class Server(uvicorn.Server):
    """Requests may finish after SIGTERM, and not after Ctrl-C. The others get an error object."""

    def __init__(self, settings: RouterSettings) -> None:
        self._answers, self._grace = Answers(), settings.shutdown_timeout
        cert, key = settings.ssl_certfile, settings.ssl_keyfile
        tls = server_context(cert, key, settings.ssl_ca_certs) if cert and key else None
        config = uvicorn.Config(
            create_app(settings, self._answers),
            http=cast(type[Connection], partial(Connection, {})),
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(self._grace) + _FAREWELL_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._grace = 0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace, self._answers.abort)
        await super().shutdown(sockets)


def serve(settings: RouterSettings) -> None:
    """Block until SIGINT or SIGTERM."""
    if not settings.decode:
        raise ConfigError("the router has no decode worker; name one with --decode HOST:PORT")
    listen = Address(settings.host, settings.port)
    check_port(listen, settings.trust)
    with socket.create_server((listen.host, listen.port), family=listen.family) as listener:
        # Connections inherit this. Without it, a token could wait 40 ms for the last one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        needed = "config" if settings.drives_vllm else "tokenizer"
        log.info("loading the %s of %s", needed, settings.model)
        server = Server(settings)
        if not (listen.is_loopback or settings.api_key):
            log.warning("anyone who reaches %s can send requests; set --api-key", listen.host)
        if settings.trust.certificates and not (listen.is_loopback or settings.ssl_certfile):
            log.warning("--tls-* covers the workers alone; for clients, set --ssl-certfile too")
        scheme = "https" if settings.ssl_certfile else "http"
        log.info("serving on %s://%s", scheme, Address(listen.host, listener.getsockname()[1]))
        _prepare_process()
        # Once it has shut down, uvicorn raises the signal again. Either one is a clean exit.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _prepare_process() -> None:
    gc.freeze()  # Or every full collection would stall the streams to walk our imports.
    # Each call encodes one text, and handing that to a pool of threads only delays it.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
