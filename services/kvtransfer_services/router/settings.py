"""What a user may ask of a router."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer_services.daemon.settings import (
    LAST_PORT,
    SHUTDOWN_TIMEOUT,
    check_range,
    check_seconds,
)
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.scheduling.policy import policy_named

TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    model: str
    """A Hugging Face name or a folder. Only its config is loaded, and for embedded workers its
    tokenizer."""
    revision: str | None = None
    served_model_name: Sequence[str] = ()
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
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    trust: Trust = field(default_factory=Trust.from_environment)

    def __post_init__(self) -> None:
        check_range(self, "port", least=0, most=LAST_PORT)
        check_range(self, "min_remote_tokens", "max_queued", least=0)
        policy_named(self.policy)
        if not all(name.strip() and name.isprintable() for name in self.served_model_name):
            raise ConfigError("--served-model-name must be one or more printable characters")
        if self.store:
            Address.parse(self.store)
        elif self.via_store:
            raise ConfigError("--via-store needs the workers' store; name it with --store")
        check_seconds(self, "queue_timeout", "peer_timeout")
        check_seconds(self, "shutdown_timeout", least=0)
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise ConfigError("--api-key must be one or more printable ASCII characters")
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise ConfigError("give --ssl-certfile and --ssl-keyfile together")
        if self.ssl_ca_certs and not self.ssl_certfile:
            raise ConfigError("--ssl-ca-certs needs --ssl-certfile and --ssl-keyfile")
        if self.drives_vllm:
            self._check_vllm()

    @property
    def names(self) -> Sequence[str]:
        """What clients may call the model. Replies give the first."""
        return self.served_model_name or [self.model]

    @property
    def listings(self) -> list[tuple[str, Target]]:
        listed = (("prefill", self.prefill), ("decode", self.decode))
        return [(role, Target.parse(text)) for role, texts in listed for text in texts]

    @property
    def drives_vllm(self) -> bool:
        return any(target.scheme for _, target in self.listings)

    def _check_vllm(self) -> None:
        if self.via_store:
            raise ConfigError("--via-store is for embedded workers; vLLM uses a store without it")
        watched: dict[Address, Target] = {}
        for _, target in self.listings:
            if not target.scheme:
                raise ConfigError(
                    f"{target} is an embedded worker, and the others are vLLM's; give each kind "
                    f"its own router, or if it is vLLM's too, write http://{target}"
                )
            if (other := watched.setdefault(target.watched, target)) != target:
                raise ConfigError(
                    f"{other} and {target} have the same kv_port, {target.kv_port}; give each "
                    "worker its own in --kv-transfer-config, and add ?kv_port=N to its URL"
                )
            if (
                target.scheme == "http"
                and self.trust.certificates
                and not target.address.is_loopback
            ):
                raise ConfigError(
                    f"the cluster requires TLS, but {target} would get prompts in the clear; "
                    "start vLLM with --ssl-certfile and --ssl-keyfile, and write https://"
                )
