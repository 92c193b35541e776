"""What a user may ask of a store. Importing this loads no torch."""

from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Trust
from kvtransfer.store.sizes import parse_size


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    port: int
    """0 picks a free port."""
    memory: str | None = None
    disk: str | None = None
    disk_size: str = "100GiB"
    backend: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"
    advertise_host: str | None = None
    pool_port: int = 0
    http_port: int | None = None
    transport: str = "auto"
    ucx_devices: str | None = None
    threads: int | None = None
    verify_checksums: bool = False
    trust: Trust = field(default_factory=Trust.from_environment)

    def __post_init__(self) -> None:
        if self.memory is not None:
            parse_size("--memory", self.memory)
        parse_size("--disk-size", self.disk_size)
        for flag, port, most in (
            ("--port", self.port, 65535),
            ("--pool-port", self.pool_port, 65520),
        ):
            if not 0 <= port <= most:
                raise ConfigError(f"{flag} is {port}; it must be from 0 to {most}")
        if self.threads is not None and self.threads < 1:
            raise ConfigError(f"--threads is {self.threads}; it must be 1 or more")
