"""What a user may ask of a worker. Importing this loads no torch."""

from dataclasses import dataclass

from kvtransfer.errors import ConfigError
from kvtransfer_services.engine.settings import EngineSettings


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(EngineSettings):
    role: str
    port: int
    """0 picks a free port."""
    host: str = "127.0.0.1"
    advertise_host: str | None = None
    data_port: int = 0
    transport: str = "auto"
    allow_lossy: bool = False
    token: str | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.role not in ("prefill", "decode"):
            raise ConfigError(f"the role is {self.role}; choose prefill or decode")
        for flag, port in (("--port", self.port), ("--data-port", self.data_port)):
            if not 0 <= port < 1 << 16:
                raise ConfigError(f"{flag} is {port}; it must be from 0 to 65535")
