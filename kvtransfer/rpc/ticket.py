"""The ticket: what a source hands out so that one pull may read one prompt's KV."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from google.protobuf.message import DecodeError

from kvtransfer.errors import ConfigError, InvalidTicketError, PromptMismatchError
from kvtransfer.model.fingerprint import mismatch
from kvtransfer.rpc.trust import NEEDS_TOKEN, Address, Trust
from kvtransfer.rpc.v1 import connector_pb2 as pb

MAX_SOURCES = 1024
MAX_TOKENS = 1 << 22


@dataclass(frozen=True)
class Source:
    """One source rank's lease."""

    address: Address
    incarnation: bytes
    """A random id, new each time the source starts."""
    lease: bytes = field(repr=False)
    ttl: float
    signature: bytes = field(default=b"", repr=False)
    opening: bool = False
    """Whether the ticket may reach a reader before the rank has opened the lease."""
    grows: bool = False
    """Whether the lease's block tables grow with its watermark."""
    streams: bool = False
    """Whether the lease has no blocks, and a reader asks for them piece by piece."""

    def reader(self, pull: bytes = b"", rank: int = 0) -> pb.Reader:
        """Name this lease in a call, for one reader of a pull or for whoever holds the ticket."""
        return pb.Reader(incarnation=self.incarnation, lease=self.lease, pull=pull, rank=rank)


@dataclass(frozen=True)
class Ticket:
    """Lets one pull read one offer. Send `bytes(ticket)`, and read it with `Ticket.from_bytes`."""

    model: str
    prompt_digest: bytes = field(repr=False)
    tokens: int
    sources: tuple[Source, ...]

    @property
    def ttl(self) -> float:
        """Seconds for which every lease outlives its last renewal."""
        return min(source.ttl for source in self.sources)

    @classmethod
    def merge(cls, tickets: "Iterable[Ticket]") -> "Ticket":
        """Join the tickets of a sharded source's ranks. Give them in the order of their ranks."""
        tickets = list(tickets)
        if not tickets:
            raise InvalidTicketError("there are no tickets to merge")
        for ticket in tickets:
            ticket.check_matches(tickets[0].model, tickets[0].prompt_digest)
        sources = dict.fromkeys(source for ticket in tickets for source in ticket.sources)
        return replace(tickets[0], sources=tuple(sources))

    def check_matches(self, model: str, prompt_digest: bytes) -> None:
        check_binding((self.model, self.prompt_digest), (model, prompt_digest))

    def signed(self, trust: Trust) -> "Ticket":
        if not (tokens := trust.tokens):
            return self
        sources = (replace(s, signature=self._signature(s, tokens[0])) for s in self.sources)
        return replace(self, sources=tuple(sources))

    def check_trusted(self, trust: Trust) -> None:
        """Check signatures and addresses. Clients handle tickets, so do this before dialling."""
        tokens = trust.tokens
        for source in self.sources:
            genuine = (self._signature(source, token) for token in tokens)
            if tokens and not any(hmac.compare_digest(source.signature, each) for each in genuine):
                raise InvalidTicketError(
                    "the ticket was not signed with this cluster's token; "
                    "give both sides one KVTRANSFER_TOKEN"
                )
            if not trust.allows(source.address):
                raise InvalidTicketError(
                    f"the ticket names {source.address}, which is not loopback; {NEEDS_TOKEN}"
                )

    def _signature(self, source: Source, token: str) -> bytes:
        alone = replace(self, sources=(replace(source, signature=b""),))
        return hmac.digest(token.encode(), bytes(alone), "sha256")

    def to_proto(self) -> pb.Ticket:
        message = pb.Ticket(model=self.model, prompt_digest=self.prompt_digest, tokens=self.tokens)
        for source in self.sources:
            message.sources.add(**{**vars(source), "address": str(source.address)})
        return message

    @classmethod
    def from_proto(cls, message: pb.Ticket) -> "Ticket":
        if not (0 < message.tokens <= MAX_TOKENS and 0 < len(message.sources) <= MAX_SOURCES):
            raise InvalidTicketError(
                f"the ticket is malformed: it needs 1 to {MAX_TOKENS:,} tokens, "
                f"and 1 to {MAX_SOURCES:,} sources"
            )
        if not all(0 < source.ttl < float("inf") for source in message.sources):
            raise InvalidTicketError("the ticket is malformed: a ttl must be positive and finite")
        try:
            sources = tuple(
                Source(
                    *(Address.parse(s.address), s.incarnation, s.lease, s.ttl, s.signature),
                    *(s.opening, s.grows, s.streams),
                )
                for s in message.sources
            )
        except ConfigError as error:
            raise InvalidTicketError(f"the ticket is malformed: {error}") from None
        return cls(message.model, message.prompt_digest, message.tokens, sources)

    def __bytes__(self) -> bytes:
        return self.to_proto().SerializeToString(deterministic=True)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Ticket":
        try:
            return cls.from_proto(pb.Ticket.FromString(data))
        except DecodeError:
            raise InvalidTicketError("the ticket is malformed: it does not parse") from None


def check_binding(offered: tuple[str, bytes], wanted: tuple[str, bytes]) -> None:
    """Raise unless two pairs of a model's fingerprint and a prompt's digest are equal."""
    if offered[0] != wanted[0]:
        raise mismatch(offered[0], wanted[0])
    if offered[1] != wanted[1]:
        raise PromptMismatchError(
            "the ticket is for another prompt: its tokens, salt, adapter or media differ"
        )
