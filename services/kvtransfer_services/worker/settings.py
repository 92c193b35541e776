"""A worker's settings. Importing them loads no torch."""

from typing import Annotated, Literal

from pydantic import Field

from kvtransfer.rpc.server import THREADS
from kvtransfer.settings import Count, Port, Seconds, TransferSettings
from kvtransfer_services.daemon.settings import (
    SHUTDOWN_TIMEOUT,
    CacheDaemonSettings,
    ShutdownTimeout,
)
from kvtransfer_services.engine.settings import EngineSettings


class WorkerSettings(CacheDaemonSettings, TransferSettings, EngineSettings):
    """The settings of a daemon, of KV transfer and of the engine, and the limits of requests."""

    role: Literal["prefill", "decode"]
    data_port: Port = 0
    """The port for packed KV, over zmq or ucx; 0 picks a free one."""
    # Each request holds a thread of the server, and the rest must stay free for lease calls.
    max_requests: Annotated[Count, Field(le=THREADS // 2)] = 256
    """The most requests that a worker holds, running or waiting."""
    stall_timeout: Seconds = 300.0
    """Seconds that a request may wait for space, its KV or its next token."""
    shutdown_timeout: ShutdownTimeout = SHUTDOWN_TIMEOUT
