"""Times the hash of a folder's weights against a plain read of the same files.

    python -m tests.model.benchmark [--gib 8] [--rounds 5] [--folder ON_THE_DISK_TO_TEST]

Each figure comes from a new process, and the ways take turns.
"""

import json
import multiprocessing
import os
import re
import tempfile
import time
from argparse import ArgumentParser
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from kvtransfer.model.checkpoint import Checkpoint

GIB, PIECE = 1 << 30, 32 << 20


def read(folder, threads):
    """Into a buffer that stays in the core's cache, which is the fastest way to read."""

    def read_span(path, start, size):
        buffer = bytearray(256 << 10)
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            for _ in range(size // len(buffer)):
                file.readinto(buffer)

    size = GIB if threads == 1 else PIECE
    spans = [(path, at, size) for path in shards(folder) for at in range(0, GIB, size)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_span, *zip(*spans, strict=True)))


def fingerprint(folder, cache):
    os.environ["XDG_CACHE_HOME"] = cache
    return Checkpoint.open(folder).fingerprint


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def evict(folder):
    for path in shards(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _peak_kib():
    """Unlike `ru_maxrss`, it does not start from the parent's."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _timed(work):
    peak, began = _peak_kib(), time.perf_counter()
    work()
    return time.perf_counter() - began, (_peak_kib() - peak) / 1024


def measure(work):
    """Its seconds, and the MiB by which it raised the peak of resident memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_timed, work).result()


def compare(folder, rounds, cold):
    runs, size = defaultdict(list), len(shards(folder))
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            ways = {f"read, {count} threads": partial(read, folder, count) for count in (1, 4, 16)}
            ways |= dict.fromkeys(["hash", "second start"], partial(fingerprint, folder, cache))
            for name, work in ways.items():
                evict(folder) if cold else read(folder, 4)
                runs[name].append(measure(work))
    seconds = {name: median(each for each, _ in found) for name, found in runs.items()}
    best = min(each for name, each in seconds.items() if name.startswith("read"))
    print(
        f"{size} GiB, {'cold' if cold else 'cached'}: best read {size / best:.2f} GiB/s,"
        f" hash {size / seconds['hash']:.2f} GiB/s, ratio {best / seconds['hash']:.2f};"
        f" {max(grown for _, grown in runs['hash']):.1f} MiB more memory;"
        f" second start {seconds['second start'] * 1000:.1f} ms"
    )


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps({"model_type": "any"}))
        for size in range(1, options.gib + 1):
            with (folder / f"model-{size}.safetensors").open("wb") as file:
                file.writelines(os.urandom(PIECE) for _ in range(GIB // PIECE))
            if size in (1, options.gib):  # Two sizes show that memory does not grow.
                for cold in (True, False):
                    compare(folder, options.rounds, cold)


if __name__ == "__main__":
    main()
