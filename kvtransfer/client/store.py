"""The clients of a store, blocking and asyncio."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from kvtransfer.client.base import AsyncioClient, Awaited, BlockingClient, Client
from kvtransfer.errors import InvalidRequestError
from kvtransfer.keys import PromptLike
from kvtransfer.layout import KVLayout
from kvtransfer.layout.canonical import ENTRY_TOKENS, EntryFormat
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.codec import decode, layout_to_proto, prompt_to_proto
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.rpc.v1.store_pb2_grpc import StoreStub

_TRANSFER_TIMEOUT = 600.0

# What the calls return: a value when blocking, and an awaitable otherwise.
_Tokens = TypeVar("_Tokens")
_Found = TypeVar("_Found")
_Nothing = TypeVar("_Nothing")
_Stats = TypeVar("_Stats")


@dataclass(frozen=True)
class TierStats:
    entries: int
    bytes: int
    limit_bytes: int
    hits: int
    """Entries that gets found here, and in no faster tier."""
    errors: int


@dataclass(frozen=True)
class StoreStats:
    tiers: Mapping[str, TierStats]
    """The tiers, by the name "memory", "disk" or "backend"."""
    misses: int
    leases: int


def _stats(message: pb.StoreStats) -> StoreStats:
    tiers = {name: decode(TierStats, tier) for name, tier in message.tiers.items()}
    return decode(StoreStats, message, tiers=tiers)


def _ticket(reply: pb.GetReply) -> Ticket | None:
    return Ticket.from_proto(reply.ticket) if reply.HasField("ticket") else None


def _checked(start: int, prompt: PromptLike) -> int:
    if not 0 <= start <= len(prompt):
        raise InvalidRequestError(f"start is {start}; it must be from 0 to {len(prompt)}")
    return start


class _StoreCalls(Client, Generic[_Tokens, _Found, _Nothing, _Stats]):
    def __init__(self, address: str, layout: KVLayout, *, trust: Trust | None = None) -> None:
        super().__init__(address, trust)
        self._stub = StoreStub(self._channel)
        self._use(layout)

    def _use(self, layout: KVLayout) -> None:
        self._layout, self._format = layout, EntryFormat.of(layout)
        self._form = layout_to_proto(self._format.layout).SerializeToString()

    def lookup(self, prompt: PromptLike, *, timeout: float = PEER_TIMEOUT) -> _Tokens:
        """Return how many of the prompt's tokens a get would give."""

        def start() -> Any:
            request = pb.LookupRequest(keys=b"".join(self._format.keys(prompt)), form=self._form)
            return self._start(self._stub.Lookup, request, timeout)

        return self._call(start, attrgetter("tokens"))

    def put(
        self, prompt: PromptLike, ticket: Ticket, *, timeout: float = _TRANSFER_TIMEOUT
    ) -> _Tokens:
        """Have the store pull an offer of the prompt. Return how many tokens are stored now."""

        def start() -> Any:
            sent = prompt_to_proto(prompt)
            request = pb.PutRequest(form=self._form, prompt=sent, ticket=ticket.to_proto())
            return self._start(self._stub.Put, request, timeout)

        return self._call(start, attrgetter("tokens"))

    def get(
        self, prompt: PromptLike, *, start: int = 0, timeout: float = _TRANSFER_TIMEOUT
    ) -> _Found:
        """Return a ticket for the prompt's first `ticket.tokens` tokens, if more than `start`."""
        return self._call(partial(self._start_get, prompt, start, timeout), _ticket)

    def _start_get(self, prompt: PromptLike, start: int, timeout: float) -> Any:
        sent, start = prompt_to_proto(prompt), _checked(start, prompt)
        request = pb.GetRequest(form=self._form, prompt=sent, start=start, streams=True)
        return self._start(self._stub.Get, request, timeout)

    def delete(
        self, prompt: PromptLike, *, start: int = 0, timeout: float = PEER_TIMEOUT
    ) -> _Nothing:
        """Delete the entries from that of token `start` on.

        In memory and on disk, all that continue them go too. A backend keeps those, out of reach.
        """

        def begin() -> Any:
            kept = _checked(start, prompt) // ENTRY_TOKENS
            keys = self._format.keys(prompt)
            request = pb.DeleteRequest(
                keys=b"".join(keys[kept:]), form=self._form, kept=b"".join(keys[:kept])
            )
            return self._start(self._stub.Delete, request, timeout)

        return self._call(begin)

    def pin(self, prompt: PromptLike, *, timeout: float = PEER_TIMEOUT) -> _Tokens:
        """Keep what is stored of the prompt from being evicted. Return how many tokens that is."""
        return self._call(partial(self._start_pin, prompt, False, timeout), attrgetter("tokens"))

    def unpin(self, prompt: PromptLike, *, timeout: float = PEER_TIMEOUT) -> _Tokens:
        """End the pins of the prompt and its prefixes. Return the tokens of the longest."""
        return self._call(partial(self._start_pin, prompt, True, timeout), attrgetter("tokens"))

    def _start_pin(self, prompt: PromptLike, unpin: bool, timeout: float) -> Any:
        request = pb.PinRequest(form=self._form, prompt=prompt_to_proto(prompt), unpin=unpin)
        return self._start(self._stub.Pin, request, timeout)

    def stats(self, *, timeout: float = PEER_TIMEOUT) -> _Stats:
        return self._call(lambda: self._start(self._stub.Stats, pb.StatsRequest(), timeout), _stats)


class StoreClient(_StoreCalls[int, Ticket | None, None, StoreStats], BlockingClient):
    """The blocking client of a store. Safe to share among threads.

    `layout` is that of the whole model, unsharded, in any order and block size. Its dtype is the
    one that entries are kept in. The ranks that write and read them may have any other.
    """


class HostedStoreClient(StoreClient):
    """A client inside an engine whose weights may change. It is not public."""

    def rename(self, model: str) -> None:
        """Use this fingerprint's entries from now on."""
        self._use(replace(self._layout, model=model))

    def get_shared(
        self, prompt: PromptLike, start: int, timeout: float
    ) -> tuple[Ticket | None, int]:
        """Get, and also return how many tokens the prompt shares with those that are stored."""
        reply = self._call(partial(self._start_get, prompt, start, timeout), lambda reply: reply)
        return _ticket(reply), reply.shared


class StoreAdmin(BlockingClient):
    """An operator's client, which needs no layout. It is not public."""

    def __init__(self, address: str, trust: Trust) -> None:
        super().__init__(address, trust)
        self._stub = StoreStub(self._channel)

    def _ask(self, rpc: Any, request: object) -> Any:
        return self._call(
            partial(self._start, rpc, request, _TRANSFER_TIMEOUT), lambda reply: reply
        )

    def models(self) -> list[pb.StoredModel]:
        return list(self._ask(self._stub.List, pb.ListRequest()).models)

    def clear(self, fingerprint: str | None) -> None:
        self._ask(self._stub.Clear, pb.ClearRequest(fingerprint=fingerprint))

    def pin(self, fingerprint: str, prompt: PromptLike, unpin: bool) -> int:
        request = pb.PinRequest(
            fingerprint=fingerprint, prompt=prompt_to_proto(prompt), unpin=unpin
        )
        return int(self._ask(self._stub.Pin, request).tokens)


class AsyncStoreClient(
    _StoreCalls[Awaited[int], Awaited[Ticket | None], Awaited[None], Awaited[StoreStats]],
    AsyncioClient,
):
    """The asyncio form of `StoreClient`. Create it in the event loop that will use it."""
