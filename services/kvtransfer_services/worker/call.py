"""One call's waits on the engine. Each has a deadline, and ends when the caller leaves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc

from kvtransfer.errors import KVTransferError, OverloadedError
from kvtransfer_services.engine.job import Event, Job, Reserved


@dataclass(eq=False)
class Call:
    request_id: str
    context: grpc.ServicerContext
    timeout: float
    backlog: int
    """What it adds to the worker's load, in tokens."""
    drop: Callable[[int], None] = lambda sample: None
    """Ends one of its samples."""
    peer: str = field(init=False)
    """The connection that it came over."""

    def __post_init__(self) -> None:
        self.peer = self.context.peer()

    def on_end(self, callback: Callable[[], None]) -> None:
        """Run it once the call has ended, for whatever reason. It must not block."""
        if not self.context.add_callback(callback):
            callback()

    def watch(self, job: Job) -> None:
        """Have the end of the call interrupt any wait for this job."""
        self.on_end(lambda: job.post(KVTransferError("the call was cancelled")))

    def next_event(self, job: Job) -> Event:
        if (event := job.wait(self.timeout)) is None:
            raise OverloadedError(f"the request made no progress for {self.timeout:g} s; retry")
        return event

    def reserve(
        self, job: Job, meanwhile: Callable[[], None] = lambda: None, every: float = float("inf")
    ) -> Reserved:
        """Wait until the job holds its blocks, calling `meanwhile` every so many seconds."""
        deadline = time.monotonic() + self.timeout
        while (left := deadline - time.monotonic()) > 0:
            if isinstance(event := job.wait(min(left, every)), Reserved):
                return event
            meanwhile()
        raise OverloadedError(
            f"the worker had no room for the request within {self.timeout:g} s; "
            "retry, or raise its --num-blocks or --max-num-seqs"
        )
