"""What a user may ask of a worker. Importing this loads no torch."""

from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.server import THREADS
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.timeouts import SHUTDOWN_TIMEOUT, check_seconds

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
        for flag, port in (("--port", self.port), ("--data-port", self.data_port)):
            if not 0 <= port < 1 << 16:
                raise ConfigError(f"{flag} is {port}; it must be from 0 to 65535")
        if not 1 <= self.max_requests <= _MOST_REQUESTS:
            raise ConfigError(
                f"--max-requests is {self.max_requests}; it must be from 1 to {_MOST_REQUESTS}"
            )
        check_seconds(self, "stall_timeout", "peer_timeout", "lease_ttl", "store_timeout")
        if self.store:
            Address.parse(self.store)
        check_seconds(self, "shutdown_timeout", least=0)
