"""Gives a benchmark its own network: a namespace with only loopback, at a set speed if asked."""

import json
import os
import shutil
import subprocess
import sys

from kvtransfer.errors import ConfigError
from kvtransfer_services.bench.harness import (
    running,
)

_INSIDE = "_KVTRANSFER_NAMESPACE"


def isolate(gbit_per_s: float | None) -> None:
    """Start this command again in a new namespace. The call returns only inside it."""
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
        subprocess.run([*command, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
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
    with running(*serve, stdout=subprocess.PIPE) as server:
        any(b"listening" in line for line in server.stdout or ())
        client = ["iperf3", "--client", "127.0.0.1", "--time", "2", "--json"]
        report = json.loads(subprocess.run(client, capture_output=True, timeout=30).stdout)
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8e9
