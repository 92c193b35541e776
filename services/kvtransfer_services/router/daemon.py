"""The router as a process."""

import logging
import signal
import socket
from contextlib import suppress

import uvicorn

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.server import check_port
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.router.app import create_app
from kvtransfer_services.router.settings import RouterSettings

log = logging.getLogger(__name__)

GRACE_SECONDS = 2
"""How long requests in progress may go on after a signal."""


def serve(settings: RouterSettings) -> None:
    """Block until SIGINT or SIGTERM."""
    if not settings.decode:
        raise ConfigError("the router has no decode worker; name one with --decode HOST:PORT")
    for worker in (*settings.prefill, *settings.decode):
        Address.parse(worker)
    listen = Address(settings.host, settings.port)
    check_port(listen, Trust.of(settings.token, settings.insecure))
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    with socket.create_server((listen.host, listen.port), family=family) as listener:
        # Connections inherit this. Without it, a token could wait 40 ms for the last one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        log.info("loading the tokenizer of %s", settings.model)
        config = uvicorn.Config(
            create_app(settings),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        if not (listen.is_loopback or settings.api_key):
            log.warning("anyone who reaches %s can send requests; set --api-key", listen.host)
        log.info("serving on http://%s", Address(listen.host, listener.getsockname()[1]))
        # Once it has shut down, uvicorn raises the signal again. Either one is a clean exit.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
