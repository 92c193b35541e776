"""The protocols between the adapter and an engine. They name no engine's classes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kvtransfer.connector import Receipt
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

Tables = Sequence[Sequence[int]]
"""A block table for each of the engine's cache groups. A block that left a window is ABSENT."""


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """The engine's role and limits, and the store that it uses."""

    role: str
    """One of prefill, decode and both."""
    max_model_len: int
    max_requests: int
    allow_lossy: bool
    trust: Trust
    store: str | None
    store_timeout: float
    pull_timeout: float = 600.0


class BlockManager(Protocol):
    """The engine's pool of KV blocks."""

    @property
    def total(self) -> int: ...

    @property
    def in_use(self) -> int: ...

    def pin(self, tables: Tables) -> Callable[[], object]:
        """Take a reference to each block, and return the function that drops them.

        A pinned block keeps its contents when its request ends, is preempted or outgrows a window.
        """


class Request(Protocol):
    """A request in a scheduler loop. The engine keeps these values current."""

    request_id: str
    num_prompt_tokens: int
    num_computed_tokens: int
    num_output_tokens: int
    arrival_time: float
    """By `time.time()`."""


class SchedulerBlocks(BlockManager, Protocol):
    """The block manager of a scheduler loop, whose prefix cache the adapter keeps exact."""

    def table(self, request: Request, group: int, part: slice = ...) -> list[int]:
        """Return the request's block table in one cache group, or a part of it."""

    def uncache(self, request: Request, loaded: int, blocks: Collection[int]) -> None:
        """Keep these blocks out of the prefix cache. They are among its first `loaded` tokens'."""

    def drop_cached(self, running: Sequence[Request]) -> None:
        """Empty the prefix cache, and let no other request hit what the running ones add to it."""


class PullHandle(Protocol):
    """A pull on all ranks: a `Pull`, or a future. Its blocks may be written until it is done."""

    def result(self, timeout: float | None = None) -> Receipt: ...
    def cancel(self) -> object: ...
    def done(self) -> bool: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class OfferHandle(Protocol):
    """An offer on all ranks: an `Offer` or a `GroupOffer`."""

    def wait(self) -> str: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


class Transfers(Protocol):
    """All ranks of the engine as one connector: a `HostedConnector`, or a `RankGroup`."""

    @property
    def leases(self) -> int: ...

    @property
    def fallbacks(self) -> Mapping[str, int]: ...

    def renew(self, ticket: Ticket) -> None: ...
    def release(self, ticket: Ticket) -> None: ...
    def log_mismatch(self, warning: str, ticket: Ticket) -> None: ...
