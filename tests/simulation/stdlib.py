"""What the product takes from threading, time, queue, secrets and concurrent.futures."""

from collections import deque
from queue import Empty, Full
from types import SimpleNamespace

from greenlet import getcurrent

from tests.simulation import clock


class Generic:
    def __class_getitem__(cls, _):
        return cls


class Lock:
    """A task that takes its own lock again hangs, as it would."""

    held = False

    def acquire(self, blocking=True):
        clock.current.preempt()
        if self.held and blocking:
            clock.current.wait(lambda: not self.held)
        taken, self.held = not self.held, True
        return taken

    def release(self, *_):
        self.held = False

    __enter__ = acquire

    def __exit__(self, *_):
        self.release()
        clock.current.preempt()


class Condition(Lock):
    notices = 0

    def wait(self, timeout=None):
        seen = self.notices
        self.release()
        clock.current.wait(lambda: self.notices > seen, timeout)
        self.acquire()

    def notify_all(self):
        self.notices += 1


class Semaphore:
    def __init__(self, count):
        self.count = count

    def acquire(self, blocking):
        assert not blocking
        taken = self.count > 0
        self.count -= taken
        return taken

    def release(self):
        self.count += 1


class Event:
    flag = False

    def set(self):
        self.flag = True

    def is_set(self):
        return self.flag

    def wait(self, timeout=None):
        return self.flag or clock.current.wait(self.is_set, timeout)


class Thread:
    def __init__(self, target, name=None, daemon=None):
        self.target = target

    def start(self):
        self.task = clock.current.spawn(self.target)
        self.ident = id(self.task)

    def join(self, timeout=None):
        clock.current.wait(lambda: self.task.dead, timeout)


class SimpleQueue(Generic):
    def __init__(self):
        self.items = deque()

    def put(self, item):
        self.items.append(item)
        clock.current.preempt()

    def empty(self):
        return not self.items

    def get(self, timeout=None):
        if not (self.items or clock.current.wait(lambda: self.items, timeout)):
            raise Empty
        return self.items.popleft()


class Future(Generic):
    def __init__(self):
        self.outcome, self.callbacks = None, []

    def done(self):
        return self.outcome is not None

    def set_result(self, value, error=None):
        if self.done():
            raise clock.Violation("something was ended twice")
        self.outcome = value, error
        clock.current.preempt()
        for callback in self.callbacks:
            callback(self)

    def set_exception(self, error):
        self.set_result(None, error)

    def add_done_callback(self, callback):
        callback(self) if self.done() else self.callbacks.append(callback)

    def exception(self, timeout=None):
        if not (self.done() or clock.current.wait(self.done, timeout)):
            raise TimeoutError
        return self.outcome[1]

    def result(self, timeout=None):
        if error := self.exception(timeout):
            raise error
        return self.outcome[0]


class ThreadPoolExecutor:
    def __init__(self, *_):
        self.futures = []

    def submit(self, work, *arguments):
        def run():
            try:
                outcome = work(*arguments), None
            except Exception as error:
                outcome = None, error
            future.set_result(*outcome)

        self.futures.append(future := Future())
        clock.current.spawn(run)
        return future

    def shutdown(self):
        wait(self.futures)


def wait(futures, timeout=None):
    clock.current.wait(lambda: all(each.done() for each in futures), timeout)
    return SimpleNamespace(not_done=[each for each in futures if not each.done()])


def _module(*members, **named):
    return SimpleNamespace(**{each.__name__: each for each in members}, **named)


MODULES = {
    "threading": _module(
        Lock,
        Condition,
        Semaphore,
        Event,
        Thread,
        get_ident=lambda: id(getcurrent()),
        current_thread=object,
        main_thread=object,
    ),
    "queue": _module(SimpleQueue, Empty, Full, Queue=None),
    "concurrent.futures": _module(Future, ThreadPoolExecutor, wait, Executor=None),
    "time": _module(
        monotonic=lambda: clock.current.now + getcurrent().host.skew,
        sleep=lambda seconds: clock.current.sleep(seconds),
    ),
    "secrets": _module(
        token_bytes=lambda count: clock.current.random.randbytes(count),
        token_hex=lambda count=16: clock.current.random.randbytes(count).hex(),
    ),
}
