"""The gRPC calls that a worker holds, and their waits on the engine."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc

from kvtransfer import KVTransferError, OverloadedError, PeerUnavailableError, Prompt
from kvtransfer.rpc.v1 import connector_pb2
from kvtransfer_services.engine.engine import Computed, Event, Job, Reserved


@dataclass(eq=False)
class Call:
    """One Prefill or Decode call. Each wait has a deadline, and ends if the caller leaves."""

    request_id: str
    context: grpc.ServicerContext
    timeout: float
    prompt: Prompt
    ticket: connector_pb2.Ticket | None
    prompt_logprobs: int | None
    is_retry: bool = False
    """Whether it has started again in other blocks. It then pulls nothing."""
    drop: Callable[[int], None] = lambda sample: None
    """Ends one of its samples."""

    def __post_init__(self) -> None:
        self.peer = self.context.peer()
        self.backlog = len(self.prompt)
        """The tokens that the call adds to the worker's load."""

    def on_end(self, callback: Callable[[], None]) -> None:
        """Run the callback once the call has ended, for whatever reason. It must not block."""
        if not self.context.add_callback(callback):
            callback()

    def watch(self, job: Job) -> None:
        """Have the end of the call interrupt any wait for this job."""
        self.on_end(lambda: job.post(KVTransferError("the call was cancelled")))

    def next_event(self, job: Job) -> Event:
        if (event := job.wait(self.timeout)) is None:
            raise OverloadedError(f"the request made no progress for {self.timeout:g} s; retry")
        return event

    def progress(self, job: Job, tokens: int) -> Iterator[Computed]:
        """Yield the progress of a job that generates nothing, until it has computed `tokens`."""
        computed = 0
        while computed < tokens:
            event = self.next_event(job)
            assert isinstance(event, Computed)
            computed = event.tokens
            yield event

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


class ActiveCalls:
    """The calls in progress, up to a limit. A draining worker admits no more."""

    def __init__(self, limit: int) -> None:
        self.draining, self._limit = False, limit
        self._calls: set[Call] = set()
        self._lock = threading.Lock()

    @property
    def calls(self) -> list[Call]:
        with self._lock:
            return list(self._calls)

    def check_open(self) -> None:
        if self.draining:
            raise PeerUnavailableError("the worker is draining; send the request to another")

    @contextmanager
    def admit(self, call: Call) -> Iterator[None]:
        with self._lock:
            self.check_open()
            if len(self._calls) >= self._limit:
                raise OverloadedError(
                    f"the worker already has {self._limit} requests; retry, or add workers"
                )
            self._calls.add(call)
        try:
            yield
        finally:
            with self._lock:
                self._calls.remove(call)
