"""Hands jobs to a connector's native threads, and tells the progress loop when they are done."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from kvtransfer.kernels import Kernel
from kvtransfer.native import jobs, pipes
from kvtransfer.native.machine import size_of
from kvtransfer.transport.progress import Credit, Loop, Signal, Task

_JOB, _LANE = size_of(jobs.Job), size_of(jobs.Lane)
_ASSISTED_TILES = 64
"""The most tiles of a copy that a waiting caller works on. It must see Ctrl-C and its timeout."""


class Job(Signal[None]):
    """The memory of a native job. Its signal is set once no lane can write any more."""

    def __init__(
        self,
        ended: ctypes.c_int64,
        lanes: Sequence[tuple[int, int]],
        copies: bytes = b"",
        reader: bytes = b"",
        **fields: int,
    ) -> None:
        """`lanes` has each lane's socket and descriptor, and `fields` the rest of `jobs.Job`."""
        super().__init__()
        head = _JOB + _LANE * len(lanes)
        self._memory, self._ended = bytearray(head) + reader + copies, ended
        self.address = pipes.address_of(self._memory)
        self.lanes = range(self.address + _JOB, self.address + head, _LANE)
        for at, lane in zip(self.lanes, lanes, strict=True):
            struct.pack_into("3q", self._memory, at - self.address, self.address, *lane)
        self.fields = job = jobs.Job(self.address)
        job.reader, job.copies = self.lanes.stop, self.lanes.stop + len(reader)
        job.ended, job.lanes = ctypes.addressof(ended), len(lanes)
        for name, value in fields.items():
            setattr(job, name, value)


class Workers:
    """The threads that copy and fetch for all of a connector's pulls. They never run Python."""

    def __init__(self, kernel: Kernel, loop: Loop) -> None:
        self.loop, self._jobs, self._assisting = loop, dict[int, Job](), threading.Lock()
        self._own_stream, inboxes = kernel.new_stream(), list[pipes.Pipe]()
        with ExitStack() as opened:
            outbox = self._outbox = opened.enter_context(closing(pipes.Pipe()))
            for _ in range(kernel.threads):
                inboxes.append(inbox := opened.enter_context(closing(pipes.Pipe())))
                work = partial(
                    jobs.work, inbox.reader, outbox.writer, kernel.new_stream(staged=True)
                )
                (
                    thread := threading.Thread(target=work, name="kvtransfer-work", daemon=True)
                ).start()
                opened.callback(thread.join)
                opened.callback(inbox.put, jobs.STOP)
            self._opened = opened.pop_all()
        # A third each for jobs that move KV, for watches, and for those that a caller has finished.
        self._third = min(jobs.MAX_LANES, *(pipe.capacity for pipe in (outbox, *inboxes))) // 3
        self.room, self.watches = Credit(loop, self._third), Credit(loop, self._third)
        """Hold one of them while a job runs, so that no pipe ever fills."""
        self._turns = itertools.cycle(inboxes)
        loop.post(partial(loop.watch, outbox.reader, self._reap))

    def submit(self, job: Job) -> Job:
        self._jobs[job.address] = job
        for lane in job.lanes:
            next(self._turns).put(lane)
        return job

    def _reap(self) -> None:
        for address in self._outbox.drain():
            self._jobs.pop(address).set()

    def assist(self, task: Task[Any]) -> None:
        """On a thread that waits for a task: while that waits for short jobs, work on them."""
        while self._assist(task, task.awaited):
            pass

    def _assist(self, task: Task[Any], job: object) -> bool:
        if not isinstance(job, Job) or job.fields.kind > jobs.SUM or len(self._jobs) > self._third:
            return False
        if job.fields.tiles <= _ASSISTED_TILES and self._assisting.acquire(blocking=False):
            try:
                jobs.assist(job.lanes[0], self._outbox.writer, self._own_stream)
            finally:
                self._assisting.release()
            if job.fields.finished == job.fields.tiles:
                self.loop.resume(task, job.set)
        return task.awaited is not job

    def close(self) -> None:
        """Stop the threads, once the loop has ended."""
        with self._assisting:
            self._opened.close()
