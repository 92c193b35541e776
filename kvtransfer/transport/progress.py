"""The progress loop: one thread that moves all of a connector's pulls along, each as a coroutine.

It is not asyncio's, since beside a busy engine each wake-up of a thread costs 5 ms. Here a caller
runs a task's first step itself, and a turn of the loop gives up Python's lock only once.

Tasks are never cancelled. Each of their waits has a deadline, and a pull that has ended raises at
its next check. Only the methods under "From any thread" may be called from outside a task.
"""

import heapq
import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Executor, Future
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar

from kvtransfer.errors import DeadlineExceededError, InvalidRequestError, PullCancelledError
from kvtransfer.native import pipes

_Result = TypeVar("_Result")
Work = Coroutine[Any, Any, _Result]
Callback = Callable[[], object]

log = logging.getLogger(__name__)


class Signal(Generic[_Result]):
    """A result that tasks can await. Only the first one that is set counts."""

    done = False
    error: BaseException | None = None
    _value: _Result

    def __init__(self) -> None:
        self.waiters: list[Callback] = []

    def set(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.done:
            self.done, self._value, self.error = True, value, error
            while self.waiters:
                self.waiters.pop(0)()

    def __await__(self) -> Generator["Signal[_Result]", None, _Result]:
        if not self.done:
            yield self
        if self.error is not None:
            raise self.error
        return self._value


class Task(Signal[_Result]):
    """A coroutine on the loop, in its creator's context."""

    def __init__(self, work: Work[_Result]) -> None:
        super().__init__()
        self.work, self.context = work, copy_context()
        self.awaited: Signal[Any] | None = None


class Timer:
    """A call that is due later. Set `callback` to None to cancel it."""

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback


class Loop:
    """Runs tasks, timers and the handlers of descriptors, one at a time."""

    def __init__(self, attach_thread: Callback) -> None:
        self._lock, self._wake = threading.Lock(), pipes.Pipe()
        self._ready = deque[Task[Any]]()
        self._posted = deque[Callback]()
        self._timers: list[tuple[float, int, Timer]] = []
        self._watched: dict[int, Callback] = {self._wake.reader: self._wake.drain}
        self._order, self._tasks = itertools.count(), 0
        self._wakes_at, self._closing = -math.inf, False
        self._inline = 0
        """The id of the thread that runs a step in place of the loop's, if any."""
        self._posting, self._closed = threading.Lock(), False
        self._thread = threading.Thread(
            target=partial(self._run, attach_thread), name="kvtransfer-progress", daemon=True
        )
        self._thread.start()

    # From any thread.

    def start(self, work: Work[_Result]) -> Task[_Result]:
        """Start a task. Unless the loop is busy, its first step runs on this thread."""
        task = Task(work)
        if not self._run_inline(lambda: self._step(self._count(task))):
            self.post(lambda: self._ready.append(self._count(task)))
        return task

    def resume(self, task: Task[Any], complete: Callback) -> None:
        """Complete what a task awaits and run its next step on this thread, if the loop is free."""

        def resume() -> None:
            complete()
            if task in self._ready:
                self._ready.remove(task)
                self._step(task)

        self._run_inline(resume)

    def post(self, callback: Callback) -> None:
        """Have the loop's thread make a call. Raise if it has ended."""
        with self._posting:
            if self._closed:
                raise PullCancelledError("the connector is closed")
            self._posted.append(callback)
            self._wake.put()

    def run(self, work: Work[_Result]) -> _Result:
        """Run a task, and block until it ends."""
        result = Future[_Result]()

        async def report() -> None:
            try:
                result.set_result(await work)
            except Exception as error:
                result.set_exception(error)

        self.post(lambda: self.spawn(report()))
        return result.result()

    def check_outside(self, call: str) -> None:
        """Refuse a call that waits for the loop, if the loop waits for the caller."""
        # The id of a thread that has ended may be another's.
        if not self._closed and threading.get_ident() in (self._thread.ident, self._inline):
            raise InvalidRequestError(f"a done callback must not block, and `{call}` does")

    def close(self) -> None:
        """Wait for the tasks to end, and stop."""
        if self._closed:
            return
        self.post(lambda: setattr(self, "_closing", True))
        self._thread.join()
        self._timers.clear()
        self._watched.clear()
        self._wake.close()

    # From a task or a callback.

    def spawn(self, work: Work[_Result]) -> Task[_Result]:
        self._ready.append(task := self._count(Task(work)))
        return task

    def later(self, seconds: float, callback: Callback) -> Timer:
        timer, due = Timer(callback), time.monotonic() + seconds
        heapq.heappush(self._timers, (due, next(self._order), timer))
        if self._inline and due < self._wakes_at:
            self._wake.put()
        return timer

    def watch(self, fd: int, handler: Callback | None) -> None:
        """Call `handler` whenever the descriptor can be read. None ends that."""
        self._watched.pop(fd, None)
        if handler is not None:
            self._watched[fd] = handler
        if self._inline:
            self._wake.put()

    async def wait(self, signal: Signal[Any], seconds: float) -> bool:
        """Wait for a signal, and return whether it came in time."""
        if not signal.done:
            either = Signal[None]()
            signal.waiters.append(either.set)
            timer = self.later(seconds, either.set)
            await either
            timer.callback = None
            if not signal.done:
                signal.waiters.remove(either.set)
        return signal.done

    async def sleep(self, seconds: float) -> None:
        await self.wait(Signal(), seconds)

    async def leave_caller(self) -> None:
        """Go on in the loop's own thread, since the next step may take long."""
        if self._inline:
            await self.sleep(0)

    def signal_of(self, future: Any) -> Signal[None]:
        """Return a signal for when another thread's future, or gRPC's, is done."""
        signal = Signal[None]()
        future.add_done_callback(lambda _: self.post(signal.set))
        return signal

    async def offload(self, threads: Executor, work: Callable[[], _Result]) -> _Result:
        """Make a call that blocks on another thread."""
        future = threads.submit(copy_context().run, work)
        await self.signal_of(future)
        return future.result()

    async def gather(
        self, works: Sequence[Work[Any]], on_error: Callable[[BaseException], object] = id
    ) -> None:
        """Run coroutines side by side. Tell `on_error` at once, and raise once all have ended."""
        if len(works) == 1:
            await works[0]
            return
        errors: list[Exception] = []

        async def guarded(work: Work[Any]) -> None:
            try:
                await work
            except Exception as error:
                errors.append(error)
                on_error(error)

        for task in [self.spawn(guarded(work)) for work in works]:
            await task
        if errors:
            raise errors[0]

    # The loop.

    def _count(self, task: Task[_Result]) -> Task[_Result]:
        self._tasks += 1
        return task

    def _step(self, task: Task[Any]) -> None:
        try:
            task.awaited = signal = task.context.run(task.work.send, None)
        except BaseException as error:
            self._tasks, task.awaited = self._tasks - 1, None
            if isinstance(error, StopIteration):
                task.set(error.value)
                return
            task.set(error=error)
            if not isinstance(error, Exception):  # From a signal's handler, on a caller's thread.
                raise
        else:
            signal.waiters.append(partial(self._ready.append, task))

    def _run_inline(self, steps: Callback) -> bool:
        """Run something in place of the loop's thread. Return False if that is busy or ends."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            self._inline, ran = threading.get_ident(), not self._closing
            if ran:
                steps()
            return ran
        finally:
            self._inline = 0
            if self._ready:
                self._wake.put()
            self._lock.release()

    def _run(self, attach_thread: Callback) -> None:
        attach_thread()
        readable: list[int] = []
        while True:
            with self._lock:
                self._turn(readable)
                if self._closing and not self._tasks:
                    with self._posting:
                        self._closed = not self._posted
                    if self._closed:
                        return
                self._wakes_at = self._timers[0][0] if self._timers else math.inf
                fds = list(self._watched)
            seconds = min(max(self._wakes_at - time.monotonic(), 0), 3600)
            if 0 < seconds < 0.001:  # poll counts in milliseconds.
                time.sleep(seconds)
            readable = pipes.wait(fds, math.ceil(seconds * 1000) if seconds >= 0.001 else 0)

    def _turn(self, readable: list[int]) -> None:
        for fd in readable:
            self._call(self._watched.get(fd))
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            self._call(heapq.heappop(self._timers)[2].callback)
        while self._posted or self._ready:
            if self._posted:
                self._call(self._posted.popleft())
            else:
                self._step(self._ready.popleft())
        while self._timers and self._timers[0][2].callback is None:
            heapq.heappop(self._timers)

    def _call(self, callback: Callback | None) -> None:
        try:
            if callback is not None:
                callback()
        except Exception:  # Without this thread, no pull would end and no lease would expire.
            log.exception("a step of the progress loop failed")


class Credit:
    """A semaphore that serves its waiters in order, so a large transfer starves no small one."""

    def __init__(self, loop: Loop, count: int, patience: float | None = None) -> None:
        """With `patience`, a wait fails once no credit has come back for that long."""
        self.free, self._loop, self._patience = count, loop, patience
        self._waiting, self._given = deque[Signal[None]](), 0

    async def __aenter__(self) -> None:
        if self.free:
            self.free -= 1
            return
        self._waiting.append(granted := Signal[None]())
        if self._patience is None:
            await granted
            return
        while not granted.done:
            given = self._given
            if not await self._loop.wait(granted, self._patience) and given == self._given:
                self._waiting.remove(granted)
                raise DeadlineExceededError("every buffer is held by a read that does not end")

    async def __aexit__(self, *_: object) -> None:
        self.give()

    def give(self) -> None:
        self._given += 1
        if self._waiting:
            self._waiting.popleft().set()
        else:
            self.free += 1
