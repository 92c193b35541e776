"""A store's folder: whose it is, which format it has, and files that appear whole or not at all."""

import fcntl
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvtransfer.errors import ConfigError
from kvtransfer.store.record import FORMAT

_MARK, _PARTIAL = "FORMAT", "partial"


class Folder:
    """Locked while it is open. One that is refused is left untouched."""

    def __init__(self, path: Path) -> None:
        self._path, self.entries = path, path / "entries"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._claim()
            except BaseException:
                self.close()
                raise
        except BlockingIOError:
            raise ConfigError(
                f"--disk {path} is in use by another store; give each its own"
            ) from None
        except OSError as error:
            raise ConfigError(f"--disk {path} cannot be used: {error.strerror}") from error

    def _claim(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark = self._path / _MARK
        if mark.exists():
            text = mark.read_bytes().decode("utf-8-sig", "replace").strip()
            if not (found := re.fullmatch(r"kvtransfer store ([0-9]{1,9})", text)):
                raise ConfigError(f"{mark} does not name a format; it holds {text[:40]!r}")
            if int(found[1]) != FORMAT:
                raise ConfigError(
                    f"--disk {self._path} has format {found[1]}, and this release reads format "
                    f"{FORMAT}; upgrade kvtransfer, or name another folder"
                )
        elif others := set(os.listdir(self._path)) - {"lost+found", f"{_MARK}.{_PARTIAL}"}:
            raise ConfigError(
                f"--disk {self._path} holds {min(others)} and is no store's; name an empty one"
            )
        else:
            self.write(mark, [f"kvtransfer store {FORMAT}\n".encode()])
        self.entries.mkdir(mode=0o700, exist_ok=True)
        for left in self.entries.glob(f"*.{_PARTIAL}"):
            left.unlink()

    def write(self, path: Path, pieces: Sequence[bytes | memoryview]) -> None:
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

    def close(self) -> None:
        os.close(self._lock)
