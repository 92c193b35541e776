"""A router's settings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.settings import (
    Addresses,
    Count,
    Integer,
    Names,
    PeerTimeout,
    Port,
    Seconds,
    StoreAddress,
    Word,
    checked_by,
)
from kvtransfer_services.daemon.settings import (
    SHUTDOWN_TIMEOUT,
    DaemonSettings,
    ModelSettings,
    ShutdownTimeout,
)
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.http.keys import ApiKeys
from kvtransfer_services.router.scheduling.policy import policy_named

TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "chat_template.jinja")


def _check_key(key: str | None) -> None:
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise ConfigError("--api-key must be one or more printable ASCII characters")


def _check_endpoint(url: str | None) -> None:
    if url is not None and not re.fullmatch(r"(https?|grpc)://[^\s/]+(/\S*)?", url):
        raise ConfigError("--otlp-traces-endpoint must be a URL, such as http://HOST:4317")


ApiKey = Annotated[str | None, checked_by(_check_key), Field(repr=False)]
_Workers = Annotated[Addresses, checked_by(lambda texts: [*map(Target.parse, texts)])]


class RouterSettings(DaemonSettings, ModelSettings):
    """The router's workers, its policy and its API. Of the model it loads no weights."""

    port: Port = 8000
    """The port to listen on; 0 picks a free one."""
    served_model_name: Names = ()
    """The name that clients ask for, in place of --model. It can repeat."""
    prefill: _Workers = ()
    """A prefill worker's host:port or its engine's URL, or a name of many. It can repeat."""
    decode: _Workers = ()
    """A decode worker's host:port or its engine's URL, or a name of many. It can repeat."""
    store: StoreAddress = None
    via_store: bool = False
    """Hand KV from prefill to decode through the store alone."""
    policy: Annotated[Word, checked_by(policy_named)] = "cache-aware"
    """cache-aware, least-load or round-robin."""
    min_remote_tokens: Integer = 32
    """With fewer uncached tokens, decode prefills; 0 always disaggregates."""
    max_queued: Integer = 256
    """The most requests that wait for a seat at a decode worker. More get 429."""
    queue_timeout: Seconds = 60.0
    """Seconds that a request may wait there."""
    headroom: Annotated[float, Field(ge=0, le=1)] = 0.125
    """The seats that a client leaves free for each that it holds, while others are about."""
    processes: Annotated[Count, Field(le=64)] = 1
    """How many routers share the port. Each can use one core."""
    peer_timeout: PeerTimeout = PEER_TIMEOUT
    shutdown_timeout: ShutdownTimeout = SHUTDOWN_TIMEOUT
    api_key: ApiKey = None
    """The bearer token that clients must send."""
    api_key_file: str | None = None
    """A file with more API keys, one on each line. Changes apply at once."""
    otlp_traces_endpoint: Annotated[str | None, checked_by(_check_endpoint)] = Field(
        default=None, repr=False
    )
    """An OpenTelemetry collector's URL. It needs the `otel` extra."""
    ssl_certfile: str | None = None
    """The certificate for HTTPS, in PEM."""
    ssl_keyfile: str | None = None
    """That certificate's private key."""
    ssl_ca_certs: str | None = None
    """Refuse HTTPS clients without a certificate from this authority."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(name and name.isprintable() for name in self.served_model_name):
            raise ConfigError("--served-model-name must be one or more printable characters")
        if self.via_store and not self.store:
            raise ConfigError("--via-store needs the workers' store; name it with --store")
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise ConfigError("give --ssl-certfile and --ssl-keyfile together")
        if self.ssl_ca_certs and not self.ssl_certfile:
            raise ConfigError("--ssl-ca-certs needs --ssl-certfile and --ssl-keyfile")
        if self.drives_servers:
            self._check_servers()
        return self

    def api_keys(self) -> ApiKeys:
        return ApiKeys(self.api_key, self.api_key_file)

    @property
    def names(self) -> Sequence[str]:
        """The names by which clients may call the model. Replies give the first."""
        return self.served_model_name or [self.model]

    @property
    def listings(self) -> list[tuple[str, Target]]:
        """The role and the target of each listed worker."""
        listed = (("prefill", self.prefill), ("decode", self.decode))
        return [(role, Target.parse(text)) for role, texts in listed for text in texts]

    @property
    def drives_servers(self) -> bool:
        return any(target.scheme for _, target in self.listings)

    def _check_servers(self) -> None:
        if self.via_store:
            raise ConfigError("--via-store is for embedded workers; vLLM uses a store without it")
        targets = [target for _, target in self.listings]
        for number, target in enumerate(targets):
            if not target.scheme:
                raise ConfigError(
                    f"{target} is an embedded worker, and the others are vLLM's; give each kind "
                    f"its own router, or if it is vLLM's too, write http://{target}"
                )
            self.check_server(target, targets[:number])

    def check_server(self, target: Target, others: Iterable[Target]) -> None:
        """Refuse a worker's URL that cannot be listed beside those others."""
        alike = (t for t in others if t.watched == target.watched)
        if other := next((t for t in alike if replace(t, rank=target.rank) != target), None):
            raise ConfigError(
                f"{other} and {target} have the same kv_port, {target.kv_port}; give each "
                "worker its own in --kv-transfer-config, and add ?kv_port=N to its URL"
            )
        if target.scheme == "http" and self.trust.certificates and not target.address.is_loopback:
            raise ConfigError(
                f"the cluster requires TLS, but {target} would get prompts in the clear; "
                "start vLLM with '--ssl-certfile' and '--ssl-keyfile', and write https://"
            )
