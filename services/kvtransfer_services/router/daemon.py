"""Puts a router together, and runs it as a process."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, cast

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from kvtransfer import AsyncWorkerClient, ConfigError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address
from kvtransfer_services.router.admin import admin_routes
from kvtransfer_services.router.api.embedded import embedded_routes
from kvtransfer_services.router.api.servers import ServerRoutes
from kvtransfer_services.router.backends.servers.client import ServerClient, client_of
from kvtransfer_services.router.dispatch import Dispatcher
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.http.connection import ClientConnection
from kvtransfer_services.router.http.requests import GuardMiddleware
from kvtransfer_services.router.http.responses import api_error
from kvtransfer_services.router.http.tls import client_context, server_context
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.router.siblings import Siblings, run_siblings
from kvtransfer_services.router.status.metrics import RecordMiddleware
from kvtransfer_services.router.status.routes import status_routes

if TYPE_CHECKING:
    from kvtransfer_services.router.status.tracing import Tracing

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so we never close one as they send."""
_BACKLOG = 4096
_YOUNG_OBJECTS = 20_000
"""With Python's 700, requests in progress soon count as old, and bring on full collections."""
_LAST_READ_SECONDS = 2
"""The time for a client to read that the shutdown has ended its request."""


def create_app(settings: RouterSettings, siblings: Siblings) -> FastAPI:
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    tls = client_context(settings.trust) if settings.drives_servers else None
    keys, tracing = settings.api_keys(), _tracing(settings.otlp_traces_endpoint)

    def dial(target: Target) -> AsyncWorkerClient:
        trust, timeout = settings.trust, settings.peer_timeout
        if target.scheme:
            return ServerClient(target, trust, timeout, tls)
        return AsyncWorkerClient(str(target), trust=trust, peer_timeout=timeout)

    fleet = Fleet(
        settings.listings,
        checkpoint.config,
        dial,
        (lambda worker: client_of(worker).metrics()) if settings.drives_servers else None,
    )
    dispatcher = Dispatcher(fleet, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with fleet, dispatcher.store or nullcontext(), siblings:
            yield
        if tracing:
            tracing.close()

    # The documentation pages would load their scripts from another site, and a redirect would go
    # to whichever host the client had named.
    app = FastAPI(
        title="kvtransfer", lifespan=lifespan, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.add_exception_handler(HTTPException, _on_unknown_route)
    app.add_middleware(GuardMiddleware, keys=keys, trust=settings.trust)
    app.add_middleware(RecordMiddleware, metrics=dispatcher.metrics, tracing=tracing)
    if settings.drives_servers:
        app.include_router(ServerRoutes(dispatcher).build())
    else:
        app.include_router(embedded_routes(dispatcher, Tokenizer(checkpoint)))
    app.include_router(status_routes(settings.names[0], fleet, dispatcher.metrics, siblings))
    app.include_router(admin_routes(fleet, settings, siblings))
    return app


async def _on_unknown_route(request: Request, error: Exception) -> Response:
    return api_error(error).response(request.scope["path"])


def _tracing(endpoint: str | None) -> "Tracing | None":
    if not endpoint:
        return None
    try:
        from kvtransfer_services.router.status.tracing import Tracing

        return Tracing(endpoint)
    except ImportError as error:
        raise ConfigError(
            f"--otlp-traces-endpoint cannot load {error.name}; install kvtransfer's `otel` extra"
        ) from None


class RouterServer(uvicorn.Server):
    """Serves the app. Requests may finish after SIGTERM, but not after Ctrl-C. Those that do not
    finish get an error object."""

    def __init__(self, settings: RouterSettings, siblings: Siblings | None = None) -> None:
        self._grace = settings.shutdown_timeout
        cert, key = settings.ssl_certfile, settings.ssl_keyfile
        tls = server_context(cert, key, settings.ssl_ca_certs) if cert and key else None
        app = create_app(settings, siblings or Siblings())
        self._answers = app.state.answers = set[asyncio.Timeout]()
        """One timeout for each answer in progress. Shutting down makes them expire."""
        config = uvicorn.Config(
            app,
            http=cast(type[ClientConnection], partial(ClientConnection, {})),
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(self._grace) + _LAST_READ_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._grace = 0
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace, self._abort_answers)
        await super().shutdown(sockets)

    def _abort_answers(self) -> None:
        for timeout in self._answers:
            timeout.reschedule(0)


def serve(settings: RouterSettings) -> None:
    """Run a router until SIGINT or SIGTERM."""
    if not settings.decode:
        raise ConfigError("the router has no decode worker; name one with --decode HOST:PORT")
    listen = Address(settings.host, settings.port)
    check_port(listen, settings.trust)
    with socket.create_server((listen.host, listen.port), family=listen.family) as listener:
        # Connections inherit this. Without it, a token could wait 40 ms for the last one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        needed = "config" if settings.drives_servers else "tokenizer"
        log.info("loading the %s of %s", needed, settings.model)
        if not (listen.is_loopback or settings.api_key or settings.api_key_file):
            log.warning("anyone who reaches %s can send requests; set --api-key", listen.host)
        if settings.trust.certificates and not (listen.is_loopback or settings.ssl_certfile):
            log.warning("--tls-* covers the workers alone; for clients, set --ssl-certfile too")
        if settings.processes > 1:
            run_siblings(settings.processes, partial(_run, settings, listener))
        else:
            _run(settings, listener)


def _run(
    settings: RouterSettings, listener: socket.socket, siblings: Siblings | None = None
) -> None:
    server, scheme = RouterServer(settings, siblings), "https" if settings.ssl_certfile else "http"
    log.info("serving on %s://%s", scheme, Address(settings.host, listener.getsockname()[1]))
    gc.freeze()  # Or every full collection would stall the streams to walk our imports.
    gc.set_threshold(_YOUNG_OBJECTS)
    # Each call encodes one text, and handing that to a pool of threads only delays it.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Once it has shut down, uvicorn raises the signal again. Either one is a clean exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.run([listener])
