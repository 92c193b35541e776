"""Hashes every byte of a folder's weights, as fast as they can be read.

A file is cut into chunks that threads hash with XXH3-128, and SHA-256 joins those. SHA-256 alone
would be several times slower than a read. XXH3 detects any accident, but not a crafted collision:
whoever can write the weights already decides the answers.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import xxhash

from kvtransfer import host
from kvtransfer.errors import ConfigError
from kvtransfer.model.hash_cache import HashCache, Stamp

_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf", "*.pt", "*.pth", "*.tensors")
_BESIDE_WEIGHTS = (
    *("*.index.json", "params.json", "*quant*_config.json", "*processor_config.json"),
    *("modeling_*.py", "configuration_*.py"),
)
"""Small files that also decide the KV."""
_TRAINER_STATE = ("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*")
_OTHER_COPIES = (".*", "original", "checkpoint-*", "global_step*")
"""Subfolders that no engine loads from."""

_CHUNK = 32 << 20
"""The bytes in a chunk. Changing this changes every hash."""
_BUFFER = 256 << 10
"""The bytes in one read, few enough to stay in a core's cache until they are hashed."""
_THREADS = range(4, 17)
_PROGRESS_SECONDS = 5.0

log = logging.getLogger(__name__)


def hash_weights(folder: Path) -> str | None:
    """Return 32 hex digits that are the same at any path, or None if the folder has no weights."""
    if not (stamps := stamp_weights(folder)):
        return None
    cache = HashCache(folder)
    if len(digests := cache.find(stamps)) < len(stamps):
        # Another rank may be reading the files. Only a hash that it can keep is worth the wait.
        with cache.locked(any(stamps[name].is_reliable for name in stamps.keys() - digests)):
            digests = cache.find(stamps)
            if missing := {name: stamps[name] for name in stamps if name not in digests}:
                digests |= _hash_files(folder, missing, cache.keep_lock)
                check_unchanged(folder, stamps)
                cache.save(stamps, digests)
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32]


def stamp_weights(folder: Path) -> dict[str, Stamp]:
    """Stamp the files that a hash covers, by their names within the folder."""
    try:
        return {name: Stamp.of(folder / name) for name in _weight_files(folder)}
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from error


def check_unchanged(folder: Path, stamps: Mapping[str, Stamp]) -> None:
    if changed := stamp_weights(folder).items() ^ stamps.items():
        raise changed_error(folder / min(changed)[0])


def check_older(paths: Iterable[Path], started: int) -> None:
    """Refuse files that are newer than an engine's start, in ns. It loads them before we read."""
    for path in paths:
        links = [each for each in (path, *path.absolute().parents) if each.is_symlink()]
        ctimes = [path.stat().st_ctime_ns, *(each.lstat().st_ctime_ns for each in links)]
        # A folder that is renamed into place gets a new ctime, and a new file in it an mtime too.
        if (parent := path.parent.stat()).st_ctime_ns != parent.st_mtime_ns:
            ctimes.append(parent.st_ctime_ns)
        if max(ctimes) > started:
            raise changed_error(path)


def changed_error(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} changed while the model was being loaded; start again once it is written"
    )


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)


def _weight_files(folder: Path) -> list[str]:
    """Weights in every format, in the folder and its subfolders, and all that an index names."""
    nested = [path for path in folder.glob("*/*") if not _matches(path.parent, _OTHER_COPIES)]
    paths = [
        path
        for path in (*folder.glob("*"), *nested)
        if _matches(path, _WEIGHTS + _BESIDE_WEIGHTS)
        and not (_matches(path, (".*", *_TRAINER_STATE)) or path.is_dir())
    ]
    names = {path.relative_to(folder).as_posix() for path in paths}
    for index in folder.glob("*.index.json"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # The loader says why.
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            names.update(shard for shard in shards if (folder / shard).is_file())
    return sorted(names) if any(not _matches(Path(n), _BESIDE_WEIGHTS) for n in names) else []


def _hash_files(
    folder: Path, stamps: Mapping[str, Stamp], on_progress: Callable[[], None]
) -> dict[str, str]:
    total, done, began = sum(stamp.size for stamp in stamps.values()), 0, time.monotonic()
    due = began + _PROGRESS_SECONDS

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if (now := time.monotonic()) >= due:
            due = now + _PROGRESS_SECONDS
            on_progress()
            log.info(
                "hashing %s: %.1f of %.1f GiB, %.0f s left; --weights-id would skip this",
                *(folder, done / 2**30, total / 2**30, (now - began) * (total - done) / done),
            )

    # A write within the tick of a stamp would leave that stamp as it is, so let the tick pass.
    time.sleep(max(stamp.tick for stamp in stamps.values()))
    count = min(max(host.cores(), _THREADS[0]), _THREADS[-1])
    with ThreadPoolExecutor(count, "kvtransfer-hash") as threads:
        return {n: _hash_file(folder / n, stamps[n].size, threads, advance) for n in stamps}


def _hash_file(path: Path, size: int, threads: Executor, advance: Callable[[int], None]) -> str:
    joined, starts = hashlib.sha256(), range(0, size, _CHUNK)
    chunks = (range(start, min(start + _CHUNK, size)) for start in starts)
    try:
        for length, digest in threads.map(partial(_hash_chunk, path), chunks):
            joined.update(digest)
            advance(length)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    return joined.hexdigest()


def _hash_chunk(path: Path, chunk: range) -> tuple[int, bytes]:
    state, buffer, left = xxhash.xxh3_128(), memoryview(bytearray(_BUFFER)), len(chunk)
    with path.open("rb", buffering=0) as file:
        file.seek(chunk.start)
        while count := file.readinto(buffer[:left]):
            state.update(buffer[:count])
            left -= count
    return len(chunk), state.digest()
