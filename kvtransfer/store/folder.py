"""The disk tier's folder: its lock, its format, and files that appear whole or not at all."""

import errno
import fcntl
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvtransfer.errors import ConfigError
from kvtransfer.store.record import FORMAT

_MARK, _PARTIAL = "FORMAT", "partial"
_KEY = re.compile("[0-9a-f]{64}")


class Folder:
    """A store's folder. Each of its three subfolders has files that are named by keys."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, -1
        self.entries, self.labels, self.pins = path / "entries", path / "labels", path / "pins"
        self.claim()

    @property
    def is_ours(self) -> bool:
        """Whether the path still leads to the folder that we have locked."""
        try:
            return os.path.samestat(os.fstat(self._lock), self.path.stat())
        except OSError:
            return False

    def claim(self) -> None:
        """Lock the folder unless it is ours, and make what it lacks. One that is refused is left
        untouched."""
        try:
            if not self.is_ours:
                self.close()
                self._lock = self._open()
            if not (mark := self.path / _MARK).exists():
                write_whole(mark, [f"kvtransfer store {FORMAT}\n".encode()])
            for each in (self.entries, self.labels, self.pins):
                each.mkdir(mode=0o700, exist_ok=True)
        except BlockingIOError:
            raise ConfigError(
                f"--disk {self.path} is in use by another store; give each its own"
            ) from None
        except OSError as error:
            raise ConfigError(f"--disk {self.path} cannot be used: {error.strerror}") from error

    def write(self, subfolder: Path, key: bytes, data: bytes | None) -> None:
        """Write a small file, or with None remove it. Raise OSError unless the folder is ours."""
        if not self.is_ours:
            raise OSError(errno.ESTALE, f"{self.path} is gone, or is another store's")
        if data is None:
            (subfolder / key.hex()).unlink(missing_ok=True)
        else:
            write_whole(subfolder / key.hex(), [data])

    def _open(self) -> int:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._check_format()
            for each in (self.entries, self.labels, self.pins):
                for left in each.glob(f"*.{_PARTIAL}"):
                    left.unlink()
        except BaseException:
            os.close(lock)
            raise
        return lock

    def _check_format(self) -> None:
        mark = self.path / _MARK
        if mark.exists():
            text = mark.read_bytes().decode("utf-8-sig", "replace").strip()
            if not (found := re.fullmatch(r"kvtransfer store ([0-9]{1,9})", text)):
                raise ConfigError(f"{mark} does not name a format; it holds {text[:40]!r}")
            if int(found[1]) != FORMAT:
                raise ConfigError(
                    f"--disk {self.path} has format {found[1]}, and this release reads format "
                    f"{FORMAT}; upgrade kvtransfer, or name another folder"
                )
        elif others := set(os.listdir(self.path)) - {"lost+found", f"{_MARK}.{_PARTIAL}"}:
            raise ConfigError(
                f"--disk {self.path} holds {min(others)} and is no store's; name an empty one"
            )

    def close(self) -> None:
        lock, self._lock = self._lock, -1
        if lock >= 0:
            os.close(lock)


def keys_in(folder: Path) -> set[bytes]:
    """Return the keys that name a folder's files. Any other file is not ours."""
    return {bytes.fromhex(name) for name in os.listdir(folder) if _KEY.fullmatch(name)}


def write_whole(path: Path, pieces: Sequence[bytes | memoryview]) -> None:
    """Write a file so that it appears whole or not at all."""
    partial = path.with_suffix(f".{_PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fdatasync(file.fileno())
        partial.rename(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise
