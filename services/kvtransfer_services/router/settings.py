"""What a user may ask of a router."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError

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
    min_remote_tokens: int = 0
    api_key: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    insecure: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.port < 1 << 16:
            raise ConfigError(f"--port is {self.port}; it must be from 0 to 65535")
        if self.min_remote_tokens < 0:
            raise ConfigError(
                f"--min-remote-tokens is {self.min_remote_tokens}; it must be 0 or more"
            )
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise ConfigError("--api-key must be one or more printable ASCII characters")
