"""The clients of a store, blocking and asyncio."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from kvtransfer.errors import InvalidRequestError
from kvtransfer.keys import Prompt
from kvtransfer.layout import KVLayout
from kvtransfer.layout.canonical import ENTRY_TOKENS, EntryFormat
from kvtransfer.rpc.channel import PEER_TIMEOUT, dial, dial_async
from kvtransfer.rpc.codec import layout_to_proto, prompt_to_proto
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.tracing import metadata
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1 import store_pb2 as pb
from kvtransfer.rpc.v1.store_pb2_grpc import StoreStub

_Prompt = Prompt | Sequence[int]
_TRANSFER_TIMEOUT = 600.0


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
    """By "memory", "disk" or "backend"."""
    misses: int
    leases: int


def _stats(message: pb.StoreStats) -> StoreStats:
    tiers = {
        name: TierStats(*(getattr(tier, field.name) for field in fields(TierStats)))
        for name, tier in message.tiers.items()
    }
    return StoreStats(tiers, message.misses, message.leases)


def _ticket(reply: pb.GetReply) -> Ticket | None:
    return Ticket.from_proto(reply.ticket) if reply.HasField("ticket") else None


class _Calls:
    """Starts each call on a channel of either kind."""

    def __init__(self, channel: Any, layout: KVLayout, trust: Trust) -> None:
        self._stub, self._form = StoreStub(channel), EntryFormat.of(layout)
        self._wire_form = layout_to_proto(self._form.layout).SerializeToString()
        self._trust = trust

    def _start(self, method: str, request: object, timeout: float) -> Any:
        return getattr(self._stub, method)(request, timeout=timeout, metadata=metadata(self._trust))

    def lookup(self, prompt: _Prompt, timeout: float) -> Any:
        return self._start(
            "Lookup", pb.LookupRequest(keys=b"".join(self._form.keys(prompt))), timeout
        )

    def put(self, prompt: _Prompt, ticket: Ticket, timeout: float) -> Any:
        sent = prompt_to_proto(Prompt.of(prompt))
        request = pb.PutRequest(form=self._wire_form, prompt=sent, ticket=ticket.to_proto())
        return self._start("Put", request, timeout)

    def get(self, prompt: _Prompt, start: int, timeout: float) -> Any:
        sent = prompt_to_proto(Prompt.of(prompt))
        request = pb.GetRequest(form=self._wire_form, prompt=sent, start=_checked(start, prompt))
        return self._start("Get", request, timeout)

    def delete(self, prompt: _Prompt, start: int, timeout: float) -> Any:
        keys = self._form.keys(prompt)[_checked(start, prompt) // ENTRY_TOKENS :]
        return self._start("Delete", pb.DeleteRequest(keys=b"".join(keys)), timeout)

    def stats(self, timeout: float) -> Any:
        return self._start("Stats", pb.StatsRequest(), timeout)


def _checked(start: int, prompt: _Prompt) -> int:
    if not 0 <= start <= len(prompt):
        raise InvalidRequestError(f"start is {start}; it must be from 0 to {len(prompt)}")
    return start


class StoreClient:
    """Safe to share among threads. `trust` defaults to the environment's.

    `layout` is that of the whole model, unsharded, in any order and block size. Its dtype is the
    one that entries are kept in. The ranks that write and read them may have any other.
    """

    def __init__(self, address: str, layout: KVLayout, *, trust: Trust | None = None) -> None:
        self._address, trust = Address.parse(address), trust or Trust.from_environment()
        self._channel = dial(self._address, trust)
        self._calls = _Calls(self._channel, layout, trust)

    def lookup(self, prompt: _Prompt, *, timeout: float = PEER_TIMEOUT) -> int:
        """How many of the prompt's tokens are stored."""
        with typed_errors(self._address):
            return int(self._calls.lookup(prompt, timeout).tokens)

    def put(self, prompt: _Prompt, ticket: Ticket, *, timeout: float = _TRANSFER_TIMEOUT) -> int:
        """Have the store pull an offer of the prompt. Returns how many tokens are stored now."""
        with typed_errors(self._address):
            return int(self._calls.put(prompt, ticket, timeout).tokens)

    def get(
        self, prompt: _Prompt, *, start: int = 0, timeout: float = _TRANSFER_TIMEOUT
    ) -> Ticket | None:
        """A ticket for the prompt's first `ticket.tokens` tokens, if that is more than `start`."""
        with typed_errors(self._address):
            return _ticket(self._calls.get(prompt, start, timeout))

    def delete(self, prompt: _Prompt, *, start: int = 0, timeout: float = PEER_TIMEOUT) -> None:
        """Delete the entries from that of token `start` on.

        In memory and on disk, all that continue them go too. A backend keeps those, out of reach.
        """
        with typed_errors(self._address):
            self._calls.delete(prompt, start, timeout)

    def stats(self, *, timeout: float = PEER_TIMEOUT) -> StoreStats:
        with typed_errors(self._address):
            return _stats(self._calls.stats(timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class HostedStoreClient(StoreClient):
    """A client inside an engine whose weights may change. It is not public."""

    def __init__(self, address: str, layout: KVLayout, *, trust: Trust) -> None:
        super().__init__(address, layout, trust=trust)
        self._layout, self._trust = layout, trust

    def rename(self, model: str) -> None:
        """Use this fingerprint's entries from now on."""
        self._calls = _Calls(self._channel, replace(self._layout, model=model), self._trust)


class AsyncStoreClient:
    """As StoreClient. Create it in the event loop that will use it."""

    def __init__(self, address: str, layout: KVLayout, *, trust: Trust | None = None) -> None:
        self._address, trust = Address.parse(address), trust or Trust.from_environment()
        self._channel = dial_async(self._address, trust)
        self._calls = _Calls(self._channel, layout, trust)

    async def lookup(self, prompt: _Prompt, *, timeout: float = PEER_TIMEOUT) -> int:
        with typed_errors(self._address):
            return int((await self._calls.lookup(prompt, timeout)).tokens)

    async def put(
        self, prompt: _Prompt, ticket: Ticket, *, timeout: float = _TRANSFER_TIMEOUT
    ) -> int:
        with typed_errors(self._address):
            return int((await self._calls.put(prompt, ticket, timeout)).tokens)

    async def get(
        self, prompt: _Prompt, *, start: int = 0, timeout: float = _TRANSFER_TIMEOUT
    ) -> Ticket | None:
        with typed_errors(self._address):
            return _ticket(await self._calls.get(prompt, start, timeout))

    async def delete(
        self, prompt: _Prompt, *, start: int = 0, timeout: float = PEER_TIMEOUT
    ) -> None:
        with typed_errors(self._address):
            await self._calls.delete(prompt, start, timeout)

    async def stats(self, *, timeout: float = PEER_TIMEOUT) -> StoreStats:
        with typed_errors(self._address):
            return _stats(await self._calls.stats(timeout))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
