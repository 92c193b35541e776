"""What the scheduler and the ranks tell each other. vLLM carries it, once a step each way."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtransfer.connector import Readers, Receipt
from kvtransfer.integrations.vllm.layouts import Tables
from kvtransfer.keys import Prompt
from kvtransfer.layout import Group, KVLayout
from kvtransfer.rpc.ticket import Source, Ticket


@dataclass(frozen=True)
class Introduction(KVConnectorHandshakeMetadata):
    """From each rank, once."""

    layout: KVLayout
    groups: Mapping[int, Group]
    """As in `Translation`."""
    source: Source | None


@dataclass(frozen=True)
class OfferOrder:
    lease: bytes
    prompt: Prompt
    tables: Tables


@dataclass(frozen=True)
class PullOrder:
    request_id: str
    ticket: Ticket
    prompt: Prompt
    tables: Tables
    tokens: range
    readers: Readers
    timeout: float


@dataclass
class Orders(KVConnectorMetadata):
    model: str = ""
    """The fingerprint of the weights that this step runs on."""
    offers: list[OfferOrder] = field(default_factory=list)
    revocations: list[bytes] = field(default_factory=list)
    pulls: list[PullOrder] = field(default_factory=list)
    renewals: list[Ticket] = field(default_factory=list)
    releases: list[Ticket] = field(default_factory=list)
    mismatches: list[tuple[str, Ticket]] = field(default_factory=list)
    """Requests whose tickets are for another model. A rank finds out what differs, and logs it."""


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Each rank answers each offer and each pull exactly once, in whichever step it can."""

    opened: list[bytes] = field(default_factory=list)
    ended: list[tuple[bytes, str]] = field(default_factory=list)
    """Each lease, and how it ended."""
    pulled: list[tuple[str, Receipt | str]] = field(default_factory=list)
    """Each request, and its receipt or its error's reason."""
    sources: list[tuple[int, Source]] = field(default_factory=list)
    """Each rank whose connector has started anew, and its part of later tickets."""
    fallbacks: Counter[str] = field(default_factory=Counter)

    def aggregate(self, other: "Report") -> "Report":
        return Report(**{name: ours + getattr(other, name) for name, ours in vars(self).items()})
