"""The life of a daemon's process: its limits, its signals, and how it ends."""

import ctypes
import errno
import logging
import os
import resource
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from kvtransfer.errors import ConfigError, KVTransferError
from kvtransfer_services.daemon import logs

POLL_SECONDS = 0.2
"""An idle main thread polls, since a signal that lands on another thread ends no wait."""

_LEAST_FILES, _LEAST_THREADS = 64, 32
_M_ARENA_MAX, _PR_SET_PDEATHSIG = -8, 1
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_MEMORY = "raise `ulimit -v` or the container's memory limit, or lower the sizes"
_TASKS = "raise `ulimit -u` and `ulimit -v`, or the container's limit on processes"
# These are matched as text, since torch, libzmq and the loader keep only the text of an errno.
_REMEDIES = {
    os.strerror(errno.EMFILE): "raise `ulimit -n`",
    os.strerror(errno.EFBIG): "raise `ulimit -f`, which also limits a shared pool",
    os.strerror(errno.ENOSPC): "free some space there, or choose another place",
    os.strerror(errno.EDQUOT): "free some space there, or choose another place",
    os.strerror(errno.EROFS): "choose a place that can be written",
    os.strerror(errno.EACCES): "check the permissions",
    os.strerror(errno.ENOMEM): _MEMORY,
    "MemoryError": _MEMORY,
    "bad_alloc": _MEMORY,
    "failed to map segment": _MEMORY,
    os.strerror(errno.EAGAIN): _TASKS,
    "can't start new thread": _TASKS,
}

log = logging.getLogger(__name__)


def report(error: BaseException) -> int:
    """Tell the user why the process ends, and return its exit status.

    A wrong setting or a limit of the host gives 2. Only a bug shows a traceback.
    """
    if message := str(error) if isinstance(error, ConfigError) else _host_limit(error):
        logs.print_error(message)
        return 2
    if isinstance(error, KVTransferError):
        logs.print_error(str(error), "\n    ")  # It may end with a child's last lines.
    else:
        log.critical("an unexpected error ends the program", exc_info=error)
    return 1


def _host_limit(error: BaseException | None) -> str | None:
    """Describe the limit of the host that caused the error, if one did."""
    if error is None:
        return None
    if root := _host_limit(error.__cause__ or error.__context__):
        return root
    for symptom, remedy in _REMEDIES.items():
        if symptom in f"{type(error).__name__} {error}":
            return f"a limit of this host was reached: {str(error) or 'out of memory'}; {remedy}"
    return None


def prepare() -> None:
    """Make this process a daemon, before the imports that take seconds."""

    def die(failure: threading.ExceptHookArgs) -> None:
        # A daemon that has lost a thread, such as gRPC's own, would look healthy and serve nothing.
        log.critical("a thread has failed, so the daemon stops")
        os._exit(report(failure.exc_value or failure.exc_type()))

    threading.excepthook = die
    # A container's first process would ignore the signal until it had a handler of its own.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)  # Or each thread reserves 64 MiB of `ulimit -v`.
    # gRPC, libzmq and OpenMP abort or hang if they lack files or threads, so find that out first.
    allow_many_files()
    require_threads(_LEAST_THREADS)


def end_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def require_threads(count: int) -> None:
    """Start that many threads at once. If the host refuses one, raise a RuntimeError."""
    done = threading.Event()
    with ThreadPoolExecutor(count) as pool, ExitStack() as stack:
        stack.callback(done.set)
        for _ in range(count):
            pool.submit(done.wait)


def allow_many_files() -> None:
    """Raise the soft limit on open files, since the usual 1,024 is below our own connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most < _LEAST_FILES:
        raise ConfigError(f"`ulimit -n` is {most}; a daemon needs {_LEAST_FILES} files or more")
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _Terminated(KeyboardInterrupt):
    """SIGTERM came."""


@contextmanager
def until_signal(name: str) -> Iterator[None]:
    """End the block quietly at SIGINT or SIGTERM, even in a download or a load."""
    previous = {number: signal.signal(number, _interrupt) for number in _SIGNALS}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    log.info("%s stopped", name)


def _interrupt(number: int, _: object) -> None:
    _ignore_signals()  # A second exception would end the clean-up.
    raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would report a signal already pending.


@contextmanager
def on_sigterm(drain: Callable[[], None]) -> Iterator[None]:
    """Inside `until_signal`, call `drain` if SIGTERM ends the block. SIGINT cuts that short."""
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGINT, _interrupt)
        drain()
        _ignore_signals()
