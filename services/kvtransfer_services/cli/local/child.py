"""A daemon as a child process that never outlives its parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from kvtransfer.errors import ConfigError, KVTransferError
from kvtransfer_services.daemon.logs import ERROR_PREFIX, RELAYED
from kvtransfer_services.daemon.process import end_with_parent

STOP_SECONDS = 5

_PARENT = "_KVTRANSFER_PARENT"


def die_with_parent() -> None:
    """In a child, have the kernel kill us when the parent ends, however that comes about."""
    parent = os.environ.pop(_PARENT, None)
    if parent is not None:
        end_with_parent()
        if os.getppid() != int(parent):  # It ended before we asked.
            sys.exit(1)


class Child:
    """A `kvtransfer` process, each line of whose output goes to `on_line`.

    Start it from the main thread: the kernel takes the starting thread for its parent.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        on_line: Callable[[str, str], None],
    ) -> None:
        self.name = name
        self._tail: deque[str] = deque(maxlen=30)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvtransfer_services", *arguments],
            env={**environment, _PARENT: str(os.getpid()), RELAYED: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,  # Ctrl-C reaches only the parent, which then stops the children.
        )
        self._reader = threading.Thread(target=self._read, args=[on_line], daemon=True)
        self._reader.start()

    def _read(self, on_line: Callable[[str, str], None]) -> None:
        for line in self.process.stdout or ():
            self._tail.append(line.rstrip())
            # Our own output may be closed, and a child whose output went unread would block.
            with suppress(OSError, SystemExit):
                on_line(self.name, line.rstrip())

    def failure(self) -> KVTransferError | None:
        """Return why the process ended, or None while it runs."""
        status = self.process.poll()
        if status is None:
            return None
        self._reader.join(STOP_SECONDS)
        if status < 0:
            return KVTransferError(f"{self.name} ended: {signal.strsignal(-status)}")
        output = "".join(f"\n{line}" for line in self._tail)
        _, found, message = output.rpartition(f"\n{ERROR_PREFIX}")
        if found and status == 2:
            return ConfigError(message)
        return KVTransferError(f"{self.name} ended with status {status}{output if status else ''}")


def stop(children: Sequence[Child]) -> None:
    """Ask the children to stop, then kill those that are slow. Another Ctrl-C skips the wait."""
    deadline = time.monotonic() + STOP_SECONDS
    try:
        for child in children:
            child.process.send_signal(signal.SIGINT)  # SIGTERM would wait for their streams.
        with suppress(subprocess.TimeoutExpired):
            for child in children:
                child.process.wait(deadline - time.monotonic())
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.wait()
