"""Hands jobs to a connector's native threads, and tells the progress loop when they are done."""

import ctypes
import itertools
import struct
import threading
from collections.abc import Sequence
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
        self.room = Credit(loop, jobs.MAX_LANES)
        """Hold it while a job runs."""
        self._loop, self._outbox, self._jobs = loop, pipes.Pipe(), dict[int, Job]()
        self._inboxes: list[pipes.Pipe] = []
        self._threads: list[threading.Thread] = []
        self._assisting, self._own_stream = threading.Lock(), kernel.new_stream()
        for _ in range(kernel.threads):
            self._inboxes.append(inbox := pipes.Pipe())
            work = partial(jobs.work, inbox.reader, self._outbox.writer, kernel.new_stream(True))
            self._threads.append(threading.Thread(target=work, name="kvtransfer-work", daemon=True))
            self._threads[-1].start()
        self._turns = itertools.cycle(self._inboxes)
        loop.post(partial(loop.watch, self._outbox.reader, self._reap))

    def submit(self, job: Job) -> Job:
        self._jobs[job.address] = job
        for lane in job.lanes:
            next(self._turns).put(lane)
        return job

    def _reap(self) -> None:
        for address in self._outbox.drain():
            self._jobs.pop(address).set()

    def assist(self, task: Task[Any]) -> None:
        """On a thread that waits for a task: if that waits for a short copy, work on it."""
        job = task.awaited
        if not isinstance(job, Job) or job.fields.kind != jobs.COPY:
            return
        if job.fields.tiles <= _ASSISTED_TILES and self._assisting.acquire(blocking=False):
            try:
                jobs.assist(job.lanes[0], self._outbox.writer, self._own_stream)
            finally:
                self._assisting.release()
            if job.fields.finished == job.fields.tiles:
                self._loop.resume(task, job.set)

    def close(self) -> None:
        """Stop the threads, once the loop has ended."""
        for inbox, thread in zip(self._inboxes, self._threads, strict=True):
            inbox.put(jobs.STOP)
            thread.join()
            inbox.close()
        with self._assisting:
            self._outbox.close()
