"""The settings that several daemons have."""

from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from kvtransfer.rpc.trust import Trust
from kvtransfer.settings import BaseSettings, Host, Port, SecondsOrZero, Text, TransportSettings

ShutdownTimeout = Annotated[
    SecondsOrZero,
    Field(description="Seconds after SIGTERM in which requests in progress may finish."),
]
SHUTDOWN_TIMEOUT = 25.0
"""This is within the 30 s that Kubernetes gives a pod by default."""


class FileSettings(BaseSettings):
    config: str | None = None
    """A YAML file of options, such as `log-level: debug`. Flags and variables win over it."""


class LogSettings(BaseSettings):
    log_format: Literal["text", "json"] = "text"
    """json writes an object on each line."""
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    """debug adds a line for each request, without its text."""


class TrustSettings(BaseSettings):
    """The options that make a `Trust`. The token has none, since a command line is public."""

    token_file: str | None = None
    """A file with the cluster token, or in a rotation two. Changes apply at once."""
    insecure: bool = False
    """Go beyond loopback without a cluster token."""
    tls_cert: str | None = None
    """This daemon's certificate, in PEM. With it, calls and KV must be encrypted."""
    tls_key: str | None = None
    """The certificate's private key."""
    tls_ca: str | None = None
    """The authority that signed the other daemons' certificates."""
    tls_name: str | None = None
    """The name in the other daemons' certificates, if not the host that is dialled."""
    tls_mutual: bool = False
    """Refuse gRPC callers without a certificate from --tls-ca."""


class ModelSettings(BaseSettings):
    model: Text
    """A Hugging Face name or a folder."""
    revision: str | None = None
    """The branch, tag or commit of a Hugging Face name. A commit pins the weights."""


class DaemonSettings(BaseSettings):
    """Where a daemon listens, and whom it trusts."""

    host: Host = "127.0.0.1"
    port: Port
    """The port to listen on; 0 picks a free one."""
    trust: Annotated[Trust, PlainValidator(lambda trust: trust)] = Field(
        default_factory=Trust.from_environment
    )


class CacheDaemonSettings(DaemonSettings, TransportSettings):
    """The settings of a daemon that holds KV: a worker or a store."""

    http_port: Annotated[Port, Field(ge=1)] | None = None
    """A port for /health, /ready and /metrics, over plain HTTP."""
