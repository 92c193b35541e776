"""The disk tier: a file for each entry. The files are the only index, so none can go stale."""

import errno
import fcntl
import os
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from kvtransfer.errors import ConfigError, CorruptDataError, KVTransferError
from kvtransfer.store.record import FORMAT, HEADER_BYTES, Header, check_record
from kvtransfer.store.tier import ROOT, PrefixTree, TierCounters

_MARK, _ENTRIES, _PARTIAL = "FORMAT", "entries", "partial"
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # They do not mean damage.


def _claim(path: Path) -> int:
    """Lock a folder until the returned descriptor is closed. A refused folder is left untouched."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _prepare(path)
        except BaseException:
            os.close(lock)
            raise
    except BlockingIOError:
        raise ConfigError(f"--disk {path} is in use by another store; give each its own") from None
    except OSError as error:
        raise ConfigError(f"--disk {path} cannot be used: {error.strerror}") from error
    return lock


def _prepare(folder: Path) -> None:
    """Check or write the folder's format, and remove unfinished files."""
    mark = folder / _MARK
    if mark.exists():
        text = mark.read_bytes().decode("utf-8-sig", "replace").strip()
        if not (found := re.fullmatch(r"kvtransfer store ([0-9]{1,9})", text)):
            raise ConfigError(f"{mark} does not name a format; it holds {text[:40]!r}")
        if int(found[1]) != FORMAT:
            raise ConfigError(
                f"--disk {folder} has format {found[1]}, and this release reads format "
                f"{FORMAT}; upgrade kvtransfer, or name another folder"
            )
    elif others := set(os.listdir(folder)) - {"lost+found", f"{_MARK}.{_PARTIAL}"}:
        raise ConfigError(
            f"--disk {folder} holds {min(others)} and is no store's; name an empty one"
        )
    else:
        _write_whole(mark, [f"kvtransfer store {FORMAT}\n".encode()])
    (folder / _ENTRIES).mkdir(mode=0o700, exist_ok=True)
    for left in folder.glob(f"{_ENTRIES}/*.{_PARTIAL}"):
        left.unlink()


def _write_whole(path: Path, pieces: Sequence[bytes | memoryview]) -> None:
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


class DiskTier:
    """Keeps entries in a folder, up to `limit` bytes."""

    name = "disk"

    def __init__(self, path: Path, limit: int) -> None:
        self.stats = TierCounters(limit_bytes=limit)
        self._folder_lock, self._entries = _claim(path), path / _ENTRIES
        self._tree = PrefixTree[int](self.stats)
        # Lookups and reads take only the first lock, so they never wait for the device.
        self._index_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._failing = False
        self._scan()
        self._make_room(0, ROOT)

    def _path(self, key: bytes) -> Path:
        return self._entries / key.hex()

    def _scan(self) -> None:
        """Rebuild the index from the files, and remove those that are damaged or orphaned."""
        children = defaultdict[bytes, list[Header]](list)
        paths = (p for p in self._entries.iterdir() if re.fullmatch("[0-9a-f]{64}", p.name))
        written, all_read = {}, True
        for path in paths:
            try:
                with path.open("rb", buffering=0) as file:
                    header, status = Header.parse(file.read(HEADER_BYTES)), path.stat()
                if (header.key.hex(), HEADER_BYTES + header.size) != (path.name, status.st_size):
                    raise CorruptDataError("its name or its length is not what its header says")
            except CorruptDataError as error:
                self.stats.report(f"{path} is damaged, since {error}")
                self._unlink([bytes.fromhex(path.name)])
            except OSError as error:
                self.stats.report(f"cannot read {path}: {error.strerror}")
                all_read = False  # So an orphan's prefix may yet come back.
            else:
                children[header.parent].append(header)
                written[header.key] = status.st_mtime_ns
        reached = children.pop(ROOT, [])
        for header in reached:
            self._list(header)
            reached += children.pop(header.key, [])
        for header in sorted(reached, key=lambda header: written[header.key]):
            self._tree.use([header.key])
        for orphan in chain.from_iterable(children.values() if all_read else ()):
            self.stats.report(f"{self._path(orphan.key)} is removed, since its prefix is gone")
            self._unlink([orphan.key])

    def lookup(self, keys: Sequence[bytes], known: int) -> int:
        with self._index_lock:
            return max(len(self._tree.use(keys)), known)

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        if key not in self._tree:
            return False
        try:
            with self._path(key).open("rb") as file:
                header, body = file.read(HEADER_BYTES), payload[: file.readinto(payload)]
            check_record(header, key, parent, body, len(payload))
            return True
        except (CorruptDataError, OSError) as error:
            if getattr(error, "errno", None) in _TRANSIENT_ERRORS:
                self.stats.report(f"cannot read {self._path(key)}: {error}")
                return False
            with self._write_lock:
                if key in self._tree:  # Otherwise it was only evicted meanwhile.
                    self.stats.report(f"{self._path(key)} is damaged, since {error}")
                    self._unlink(self._remove(key))
        return False

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        header = Header.of(key, parent, payload)
        with self._write_lock:
            if not self._tree.accepts(key, parent):
                return key in self._tree
            if not self._make_room(HEADER_BYTES + len(payload), parent):
                return False
            try:
                _write_whole(self._path(key), [bytes(header), payload])
            except OSError as error:
                problem = f"cannot write to {self._entries}: {error.strerror}"
                self.stats.report(problem, repeated=self._failing)
                self._failing = True
                return False
            self._failing = False
            self._list(header)
        return True

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._write_lock:
            for key in keys:
                if not self._unlink(self._remove(key) or [key]):
                    raise KVTransferError("cannot remove an entry's file; see the store's log")

    def close(self) -> None:
        with self._write_lock:
            os.close(self._folder_lock)

    def _make_room(self, size: int, parent: bytes) -> bool:
        while self.stats.bytes + size > self.stats.limit_bytes >= size:
            with self._index_lock:
                victim = self._tree.oldest_leaf(lambda key, _: key == parent)
            if victim is None:
                break
            self._unlink(self._remove(victim))
        return self.stats.bytes + size <= self.stats.limit_bytes

    def _list(self, header: Header) -> None:
        with self._index_lock:
            self._tree.add(header.key, header.parent, HEADER_BYTES + header.size)
            self.stats.bytes += HEADER_BYTES + header.size

    def _remove(self, key: bytes) -> list[bytes]:
        with self._index_lock:
            removed = self._tree.remove(key)
            self.stats.bytes -= sum(removed.values())
        return list(removed)

    def _unlink(self, keys: Sequence[bytes]) -> bool:
        """Remove files, parents first, so that the next scan finds orphans if this crashes."""
        try:
            for key in keys:
                self._path(key).unlink(missing_ok=True)
        except OSError as error:
            self.stats.report(f"cannot remove {error.filename}: {error.strerror}")
            return False
        return True
