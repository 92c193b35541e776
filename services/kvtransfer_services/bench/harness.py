"""What the benchmarks share: timing in turns, child processes, and a network of their own."""

import json
import os
import re
import select
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from subprocess import PIPE, CalledProcessError, Popen, run
from typing import Any

from kvtransfer.errors import ConfigError, PeerUnavailableError

Figures = dict[str, Any]
"""What a benchmark found, under the keys of `--json`."""

TIMEOUT = 600.0
_INSIDE = "_KVTRANSFER_NAMESPACE"


def timed(work: Callable[..., object], *arguments: object) -> float:
    """Return the seconds that a call takes."""
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def medians(measure: Callable[[], Sequence[float]], repeats: int, warm_ups: int = 1) -> list[float]:
    """Repeat a run that gives several figures, and return the median of each."""
    runs = [measure() for _ in range(warm_ups + repeats)]
    return [median(figures) for figures in zip(*runs[warm_ups:], strict=True)]


def memory_bytes(pid: int) -> dict[str, int]:
    """Return a process's memory figures, by their names in /proc."""
    status = Path(f"/proc/{pid}/status").read_text()
    return {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s*(\d+) kB", status)}


def start(stack: ExitStack, *command: str, **options: Any) -> Popen[bytes]:
    """Run a program until `stack` closes."""
    process = stack.enter_context(Popen(command, **options))
    stack.callback(process.kill)
    return process


def isolate(gbit_per_s: float | None) -> None:
    """Start this command again in a namespace with only loopback. The call returns only there."""
    if os.environ.get(_INSIDE):
        return
    steps = ["ip link set lo up"]
    if gbit_per_s is not None:
        burst = max(int(gbit_per_s * 200), 256)  # KB, for 1.6 ms at that speed.
        rate = f"{gbit_per_s * 1e6:.0f}kbit"
        steps.append(f"tc qdisc add dev lo root tbf rate {rate} burst {burst}kb latency 20ms")
    script = " && ".join(['PATH="$PATH:/usr/sbin:/sbin"', *steps, 'exec "$@"'])
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*unshare, "sh", "-c", script, "sh"]
    try:
        run([*command, "true"], check=True, capture_output=True, text=True)
    except (OSError, CalledProcessError) as error:
        raise ConfigError(
            f"this benchmark needs a network namespace ({getattr(error, 'stderr', error)!s:.200}); "
            "run it on Linux with util-linux and iproute2, as root or with user namespaces allowed"
        ) from None
    sys.stdout.flush()
    inside = os.environ | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"}
    os.execvpe("unshare", [*command, sys.executable, *sys.orig_argv[1:]], inside)


def iperf3_gb_per_s() -> float | None:
    """Return iperf3's speed over the namespace's link, or None if it is not installed."""
    if shutil.which("iperf3") is None:
        return None
    serve = ["iperf3", "--server", "--one-off", "--bind", "127.0.0.1", "--forceflush"]
    with ExitStack() as stack:
        server = start(stack, *serve, stdout=PIPE)
        any(b"listening" in line for line in server.stdout or ())
        client = ["iperf3", "--client", "127.0.0.1", "--time", "2", "--json"]
        report = json.loads(run(client, capture_output=True, timeout=30).stdout)
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8e9


class ChildObject:
    """An object that lives in a child process until `stack` closes. Calls travel as JSON."""

    def __init__(self, stack: ExitStack, kind: type, *arguments: object) -> None:
        self._name = f"{kind.__module__}:{kind.__name__}"
        command = sys.executable, "-m", __name__, self._name, json.dumps(arguments)
        self.process = start(stack, *command, stdin=PIPE, stdout=PIPE)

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
