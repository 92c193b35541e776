"""What a user may ask of a store. Importing this loads no torch."""

from dataclasses import dataclass, field

from kvtransfer.rpc.trust import Trust
from kvtransfer.store.sizes import parse_size
from kvtransfer_services.daemon.settings import LAST_PORT, check_range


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
    nixl_backend: str = "UCX"
    threads: int | None = None
    verify_checksums: bool = False
    trust: Trust = field(default_factory=Trust.from_environment)

    def __post_init__(self) -> None:
        if self.memory is not None:
            parse_size("--memory", self.memory)
        parse_size("--disk-size", self.disk_size)
        check_range(self, "port", least=0, most=LAST_PORT)
        check_range(self, "http_port", least=1, most=LAST_PORT)
        check_range(self, "pool_port", least=0, most=LAST_PORT - 15)  # It is the first of 16.
        check_range(self, "threads", least=1)
