"""`kvtransfer bench store`."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Annotated, Literal

from pydantic import DirectoryPath

from kvtransfer_services.cli.bench.shared import Repeats, load_peers, print_figures
from kvtransfer_services.cli.local.child import Child, stop
from kvtransfer_services.cli.options import DEMO_MODEL, Json


def store(
    work: Annotated[Literal["memory", "disk", "lookup", "ttft"], "What to measure."],
    /,
    folder: Annotated[DirectoryPath | None, "A folder on the disk to time."] = None,
    peers: Annotated[bool, "With memory: also Mooncake."] = False,
    repeats: Repeats = 9,
    as_json: Json = False,
) -> None:
    """Time a get from the store's memory or disk, a lookup, or a stored prefix's first token."""
    if peers:
        from kvtransfer_services.bench import network

        network.isolate(None)  # Mooncake listens on every address that it finds.
        load_peers(["Mooncake"], tcp=True)
    from kvtransfer_services.bench import store as bench

    memory = f"--memory={bench.SHAPE.nbytes}"
    if work == "memory":
        with _daemon(memory) as (address, _):
            figures = bench.from_memory(address, repeats, peers)
    elif work == "disk":
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            _daemon(memory, f"--disk={scratch}/store") as (address, pid),
        ):
            figures = bench.from_disk(address, pid, Path(scratch), repeats)
    else:
        figures = bench.lookups(repeats) if work == "lookup" else _first_token(repeats)
    print_figures(figures, as_json)


@contextmanager
def _daemon(*options: str) -> Iterator[tuple[str, int]]:
    """Run a store, and give its address and its process id."""
    lines, line = SimpleQueue[str](), ""
    child = Child("store", ["store", "--port=0", *options], os.environ, lambda _, at: lines.put(at))
    try:
        while "store ready on " not in line:
            if failure := child.failure():
                raise failure
            with suppress(Empty):
                line = lines.get(timeout=0.1)
        yield line.split()[-1], child.process.pid
    finally:
        stop([child])


def _first_token(repeats: int) -> dict[str, float]:
    from rich.console import Console

    from kvtransfer_services.bench.store import PREFIX, QUESTION, first_token
    from kvtransfer_services.cli.local.cluster import ClusterSpec
    from kvtransfer_services.cli.local.up import running
    from kvtransfer_services.router.settings import RouterSettings
    from kvtransfer_services.store.settings import StoreSettings
    from kvtransfer_services.worker.settings import WorkerSettings

    def complete(prompt: list[int]) -> int:
        *_, last = cluster.client.complete("/v1/completions", {"prompt": prompt, "max_tokens": 1})
        return int(last["usage"]["prompt_tokens_details"]["cached_tokens"])

    def settle() -> None:
        time.sleep(0.5)
        while any(worker["blocks_in_use"] for worker in cluster.client.workers()):
            time.sleep(0.1)

    worker = WorkerSettings(role="decode", model=DEMO_MODEL, port=0)
    worker = worker.replace(num_blocks=(PREFIX + QUESTION) // worker.block_size + 1)
    router, memory = RouterSettings(model=DEMO_MODEL, port=0), max(repeats, 2) * 96 << 20
    spec = ClusterSpec(router, worker, store=StoreSettings(port=0, memory=memory))
    with running(spec, Console(stderr=True)) as cluster:
        return first_token(complete, settle, repeats)
