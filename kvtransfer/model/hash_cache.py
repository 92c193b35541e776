"""Keeps the hashes of weight files on this host, so that each file is read once.

Any failure here is a miss, and costs only the time to hash again.
"""

import fcntl
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from kvtransfer.model.fingerprint import digest

_SECOND = 10**9
_LINE = re.compile(r"^([0-9a-f]{16}) ([0-9a-f]{64})$", re.MULTILINE)
"""A stamp's hash, and then its file's."""
_POLL_SECONDS, _STALL_SECONDS = 0.02, 60.0

log = logging.getLogger(__name__)


class Stamp(NamedTuple):
    """The metadata that shows a change to a file. A program can reset the mtime, but no ctime."""

    device: int
    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    @property
    def is_reliable(self) -> bool:
        """False if the ctime may be only a copy of the mtime, as in images and object stores."""
        return self.ctime != self.mtime or self.ctime % _SECOND > 0

    @property
    def tick(self) -> float:
        """Seconds within which two writes may get one ctime."""
        return 2.0 if self.is_reliable and not self.ctime % _SECOND else 0.02


class HashCache:
    """One folder's entry, which is a file under $XDG_CACHE_HOME/kvtransfer/weights."""

    def __init__(self, folder: Path) -> None:
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = hashlib.sha256(bytes(folder.resolve())).hexdigest()[:32]
        self._folder, self._path = folder, Path(root, "kvtransfer", "weights", name)

    def find(self, stamps: Mapping[str, Stamp]) -> dict[str, str]:
        """The hash of each file whose stamp is the saved one."""
        saved = {}
        with suppress(OSError):
            saved = dict(_LINE.findall(self._path.read_text("latin-1")))
        keys = {name: digest([name, stamp]) for name, stamp in stamps.items() if stamp.is_reliable}
        return {name: saved[key] for name, key in keys.items() if key in saved}

    def save(self, stamps: Mapping[str, Stamp], digests: Mapping[str, str]) -> None:
        lines = [f"{digest([name, stamp])} {digests[name]}\n" for name, stamp in stamps.items()]
        try:
            self._path.write_text("".join(lines))
        except OSError as error:
            log.warning(
                "every start will hash %s again, since %s cannot be written: %s; set "
                "XDG_CACHE_HOME to a folder that can",
                *(self._folder, self._path.parent, error.strerror),
            )

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Let one process hash while the others wait. Its holder must call `keep_lock`."""
        with ExitStack() as stack:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                if wait:
                    self._acquire(stack.enter_context(self._path.open("a")))
            yield

    def keep_lock(self) -> None:
        """Show progress to those that wait. Without it, they go on and hash for themselves."""
        with suppress(OSError):
            self._path.touch()

    def _acquire(self, file: IO[str]) -> None:
        touched, deadline = None, time.monotonic() + _STALL_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            if touched is None:
                log.info("waiting for another process to hash %s", self._folder)
            if touched != (touched := self._path.stat().st_mtime_ns):
                deadline = time.monotonic() + _STALL_SECONDS
            time.sleep(_POLL_SECONDS)
