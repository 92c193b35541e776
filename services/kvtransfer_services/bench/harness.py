"""What the benchmarks share: timing in turns, and child processes."""

import json
import os
import re
import select
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from subprocess import PIPE, Popen
from typing import Any

from kvtransfer.errors import PeerUnavailableError

TIMEOUT = 600.0


def timed(work: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that a call takes."""
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def medians(run: Callable[[], Sequence[float]], repeats: int, warm_ups: int = 1) -> list[float]:
    """Repeat a run that gives several figures, and return the median of each."""
    runs = [run() for _ in range(warm_ups + repeats)]
    return [median(figures) for figures in zip(*runs[warm_ups:], strict=True)]


def memory_bytes(pid: int) -> dict[str, int]:
    """Return a process's memory figures, by their names in /proc."""
    status = Path(f"/proc/{pid}/status").read_text()
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s*(\d+) kB", status)}


@contextmanager
def running(*command: str, **options: Any) -> Iterator[Popen[bytes]]:
    """Run a program, and kill it at the end."""
    with Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class ChildObject:
    """An object that lives in a child process until `stack` closes. Calls travel as JSON."""

    def __init__(self, stack: ExitStack, kind: type, *arguments: object) -> None:
        self._name = f"{kind.__module__}:{kind.__name__}"
        command = sys.executable, "-m", __name__, self._name, json.dumps(arguments)
        self.process = stack.enter_context(running(*command, stdin=PIPE, stdout=PIPE))

    def call(self, method: str, *arguments: object) -> Any:
        calls, answers = self.process.stdin, self.process.stdout
        assert calls and answers
        with suppress(BrokenPipeError):
            os.write(calls.fileno(), json.dumps([method, *arguments]).encode() + b"\n")
        if not (select.select([answers], [], [], TIMEOUT)[0] and (line := answers.readline())):
            raise PeerUnavailableError(f"the benchmark's process {self._name} has ended or hangs")
        return json.loads(line)


def _serve(name: str, arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # NIXL and Mooncake log to standard output.
    served = resolve_name(name)(*json.loads(arguments))
    for method, *given in map(json.loads, sys.stdin):
        print(json.dumps(getattr(served, method)(*given)), file=answers, flush=True)
    os._exit(0)  # The parent has gone, and the object's threads must not outlive it.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
