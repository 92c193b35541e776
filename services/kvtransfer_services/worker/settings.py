"""What a user may ask of a worker. Importing this loads no torch."""

from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.server import THREADS
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.daemon.settings import (
    LAST_PORT,
    SHUTDOWN_TIMEOUT,
    check_range,
    check_seconds,
)
from kvtransfer_services.engine.settings import EngineSettings

# Each request holds a thread of the server, and the rest must stay free for lease calls.
_MOST_REQUESTS = THREADS // 2


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(EngineSettings):
    role: str
    port: int
    """0 picks a free port."""
    host: str = "127.0.0.1"
    advertise_host: str | None = None
    data_port: int = 0
    http_port: int | None = None
    transport: str = "auto"
    ucx_devices: str | None = None
    nixl_backend: str = "UCX"
    allow_lossy: bool = False
    verify_checksums: bool = False
    trust: Trust = field(default_factory=Trust.from_environment)
    store: str | None = None
    store_timeout: float = 5.0
    max_requests: int = 256
    stall_timeout: float = 300.0
    """Seconds that a request may wait for space, for its KV or for its next token."""
    peer_timeout: float = PEER_TIMEOUT
    lease_ttl: float = PEER_TIMEOUT
    shutdown_timeout: float = SHUTDOWN_TIMEOUT

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.role not in ("prefill", "decode"):
            raise ConfigError(f"the role is {self.role}; choose prefill or decode")
        check_range(self, "port", "data_port", least=0, most=LAST_PORT)
        check_range(self, "http_port", least=1, most=LAST_PORT)
        check_range(self, "max_requests", least=1, most=_MOST_REQUESTS)
        check_seconds(self, "stall_timeout", "peer_timeout", "lease_ttl", "store_timeout")
        if self.store:
            Address.parse(self.store)
        check_seconds(self, "shutdown_timeout", least=0)
