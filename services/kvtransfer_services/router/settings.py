"""What a user may ask of a router."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.router.policy import policy_named
from kvtransfer_services.timeouts import SHUTDOWN_TIMEOUT, check_seconds

TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    model: str
    """A Hugging Face name or a folder. Only its config and its tokenizer are loaded."""
    host: str = "127.0.0.1"
    port: int = 8000
    """0 picks a free port."""
    prefill: Sequence[str] = ()
    decode: Sequence[str] = ()
    store: str | None = None
    via_store: bool = False
    policy: str = "cache-aware"
    min_remote_tokens: int = 32
    max_queued: int = 256
    queue_timeout: float = 60.0
    peer_timeout: float = PEER_TIMEOUT
    shutdown_timeout: float = SHUTDOWN_TIMEOUT
    api_key: str | None = field(default=None, repr=False)
    trust: Trust = field(default_factory=Trust.from_environment)

    def __post_init__(self) -> None:
        if not 0 <= self.port < 1 << 16:
            raise ConfigError(f"--port is {self.port}; it must be from 0 to 65535")
        for name in ("min_remote_tokens", "max_queued"):
            if (value := getattr(self, name)) < 0:
                raise ConfigError(f"--{name.replace('_', '-')} is {value}; it must be 0 or more")
        policy_named(self.policy)
        if self.store:
            Address.parse(self.store)
        elif self.via_store:
            raise ConfigError("--via-store needs the workers' store; name it with --store")
        check_seconds(self, "queue_timeout", "peer_timeout")
        check_seconds(self, "shutdown_timeout", least=0)
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise ConfigError("--api-key must be one or more printable ASCII characters")
