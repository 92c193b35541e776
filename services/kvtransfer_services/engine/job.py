"""A request as other threads see it: events come out, and commands go in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Protocol

from kvtransfer.client import Logprobs, Step
from kvtransfer.errors import KVTransferError
from kvtransfer_services.engine.request import OnLayer


@dataclass(frozen=True)
class Reserved:
    """The event that a job holds its blocks. It comes first, and again after a preemption."""

    blocks: tuple[int, ...]
    cached: int
    """How many tokens they hold already. Those blocks are shared, and must not be written."""


@dataclass(frozen=True)
class Computed:
    """The progress of a job that generates nothing: so many tokens have their KV."""

    tokens: int
    prompt_logprobs: tuple[Logprobs, ...] = ()
    """The prompt's scores. They come with the last token, if they were asked for."""


Event = Reserved | Computed | Step


class Resume(Protocol):
    """The type of `Job.resume`."""

    def __call__(self, added: int, on_layer: OnLayer | None, converted: bool = False, /) -> None:
        """Start a paused job. `added` tokens follow the cached ones, perhaps from another dtype."""


@dataclass(frozen=True)
class Job:
    """The handle of a submitted request."""

    resume: Resume
    close: Callable[[], None]
    """End the job and free its blocks. Call it only when no transfer can touch them."""
    drop: Callable[[int], None]
    """End one of its samples, after that one's first step. The others go on."""
    _events: SimpleQueue[Event | KVTransferError] = field(default_factory=SimpleQueue)

    def post(self, event: Event | KVTransferError) -> None:
        """Queue an event. Any thread may post an error, to wake the one that waits."""
        self._events.put(event)

    def wait(self, timeout: float) -> Event | None:
        """Return the next event, or None if none came in time. A posted error is raised."""
        try:
            event = self._events.get(timeout=max(timeout, 0))
        except Empty:
            return None
        if isinstance(event, KVTransferError):
            raise event
        return event
