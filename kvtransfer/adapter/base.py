"""What an engine gives the adapter. Nothing here names an engine's classes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvtransfer.keys import Prompt
from kvtransfer.rpc.trust import Trust
from kvtransfer.settings import TransferSettings

Tables = Sequence[Sequence[int]]
"""A block table for each of the engine's cache groups. A block that left a window is ABSENT.
A state group's table is the one block that holds the state."""
Lookup = Callable[[], tuple[Prompt | None, Tables]]
"""Returns the start of a prompt that the prefix cache holds now, if any, and its blocks."""


@dataclass(frozen=True)
class AdapterConfig:
    """The user's settings, and the engine's role and limits."""

    settings: TransferSettings
    trust: Trust
    role: str
    """One of prefill, decode and both."""
    max_model_len: int
    max_requests: int
    engine: str = ""
    pull_timeout: float = 600.0
    store_gets: int = 64
    """The most gets at once. More wait their turn."""
    store_writers: int = 64
    backoff: int = 0
    """How many of a prompt's last tokens prefill leaves to decode, since state cannot be rewound.
    The integration shortens the request. Its ticket is then for exactly what was computed."""
    keeps_tails: bool = False
    """Whether a window has blocks only near the end of each step, as a drafter's may."""


class BlockManager(Protocol):
    """The engine's pool of KV blocks."""

    def usage(self) -> tuple[int, int]:
        """Return how many blocks cannot be evicted, and how many there are."""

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

    def state(self, request: Request, group: int, tokens: int) -> int:
        """Return a state group's block, for the pull or the step that ends at so many tokens."""

    def reserve(self, request: Request) -> bool:
        """Give a request that is being admitted the blocks for its whole prompt, if they are free.

        Until it is preempted, those are the blocks that its later steps write. State is left out,
        since it may move to another block in each step.
        """

    def spare(self, count: int) -> list[int] | None:
        """Return so many blocks that hold nothing, if the pool has them. Pin them at once."""

    def lookup(self, prompt: Prompt) -> Lookup:
        """Hash a prompt that a router names. Any thread may call this, but not its result."""

    def uncache(self, request: Request, loaded: int, blocks: Collection[int]) -> None:
        """Keep these blocks out of the prefix cache. They are among its first `loaded` tokens'."""

    def drop_cached(self, running: Sequence[Request]) -> None:
        """Empty the prefix cache, and let no other request hit what the running ones add to it."""
