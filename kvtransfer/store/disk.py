"""The disk tier: a file for each entry. The files are the truth, and the index follows them."""

import errno
import logging
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from kvtransfer.errors import ConfigError, CorruptDataError, KVTransferError
from kvtransfer.layout.canonical import ROOT, Entry, is_checkpoint
from kvtransfer.store.folder import Folder, keys_in, write_whole
from kvtransfer.store.record import HEADER_BYTES, Header, check_record
from kvtransfer.store.tier import Index, Shares, TierCounters, Usage, usage_of

_PATROL_SECONDS = 1.0
_ARRIVAL_SECONDS = 60.0
"""How long after a file has appeared others may still be on their way, as in a copy."""
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)  # They do not mean damage.

log = logging.getLogger(__name__)


class DiskTier:
    """Keeps entries in a folder, up to `limit` bytes.

    It lists an entry only with its parent, so no suffix is ever stranded. A record does not name
    its model, so a prompt's first entry has a label that does.
    """

    name = "disk"

    def __init__(self, path: Path, limit: int, shares: Shares) -> None:
        self.stats, self.folder = TierCounters(limit_bytes=limit), Folder(path)
        self._index, self._shares = Index(self.stats, shares), shares
        # Lookups and reads take only the first lock, so they never wait for a write.
        self._index_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._failing, self._unusable, self._unreadable = False, False, set[bytes]()
        self._closed, self._held = threading.Event(), Counter[bytes]()
        self._unknown, self._arriving_until = set[bytes](), 0.0
        self.on_patrol: Callable[[], object] = lambda: None
        self._follow_files(patient=False)
        threading.Thread(target=self._patrol, name="kvtransfer-disk", daemon=True).start()

    def _path(self, key: bytes) -> str:
        return f"{self.folder.entries}/{key.hex()}"

    def has(self, entries: Sequence[Entry]) -> list[bool]:
        return [self._has(entry.key) for entry in entries]

    def _has(self, key: bytes) -> bool:
        if listed := self._index.entries.get(key):
            try:
                if (size := os.stat(self._path(key)).st_size) != HEADER_BYTES + listed.size:
                    raise CorruptDataError(f"its length has changed to {size}")
                return True
            except (CorruptDataError, OSError) as error:
                self._lose(listed, error)
        return False

    def use(self, entries: Sequence[Entry]) -> None:
        with self._index_lock:
            self._index.use([entry.key for entry in entries])

    @contextmanager
    def holding(self, entries: Sequence[Entry]) -> Iterator[None]:
        """Evict none of these entries during the block."""
        keys = Counter(entry.key for entry in entries)
        with self._index_lock:
            self._held += keys
        try:
            yield
        finally:
            with self._index_lock:
                self._held -= keys

    def read(self, entry: Entry, payload: memoryview) -> bool:
        if not (listed := self._index.entries.get(entry.key)):
            return False
        try:
            with open(self._path(entry.key), "rb") as file:
                header, body = file.read(HEADER_BYTES), payload[: file.readinto(payload)]
            check_record(header, entry.key, entry.parent, body, len(payload))
            return True
        except (CorruptDataError, OSError) as error:
            self._lose(listed, error)
        return False

    def write(self, entry: Entry, payload: memoryview) -> bool:
        header, listed = Header.of(entry.key, entry.parent, payload), self._index.entries
        with self._write_lock:
            if not (self.folder.is_ours and self.folder.entries.is_dir()):
                self._heal()
            if entry.key in listed:
                return True
            if self._unusable or not (self._has_parent(entry) and self._make_room(entry)):
                return False
            try:
                write_whole(Path(self._path(entry.key)), [bytes(header), payload])
            except OSError as error:
                problem = f"cannot write to {self.folder.entries}: {error.strerror}"
                self.stats.report(problem, repeated=self._failing)
                self._failing = True
                return False
            if self._failing:
                log.info("%s can be written again", self.folder.entries)
            self._failing = False
            if entry.parent == ROOT:
                self._write_label(entry)
            return self._list(entry)

    def label(self, entries: Sequence[Entry]) -> None:
        """Note whose these entries are, if they were written without a label."""
        for entry in entries:
            listed = self._index.entries.get(entry.key) if entry.parent == ROOT else None
            if listed and not listed.model:
                with self._write_lock:
                    self._write_label(entry)
                    with self._index_lock:
                        self._index.name(entry.key, entry.model)

    def pin(self, entries: Iterable[Entry]) -> None:
        with self._index_lock:
            self._index.pin(entries)

    def protects(self, entry: Entry) -> bool:
        return entry.key in self._index.pinned and self._has(entry.key)

    def delete(self, entries: Sequence[Entry]) -> None:
        with self._write_lock:
            self._heal(patient=False)  # A file that the index lacks would come back.
            self._delete([entry.key for entry in entries])

    def clear(self, model: str | None) -> None:
        with self._write_lock:
            self._heal(patient=False)
            if model is None and not self._unusable:
                self._delete(list(keys_in(self.folder.entries)))
            else:
                self._delete([each.key for each in self._listed() if each.model == model])

    def usage(self) -> dict[str, Usage | None]:
        return usage_of(each._replace(size=HEADER_BYTES + each.size) for each in self._listed())

    def close(self) -> None:
        self._closed.set()
        with self._write_lock:
            self.folder.close()

    # Changes from outside.

    def _patrol(self) -> None:
        """Follow the files every second, or in a hundredth of the time if there are very many."""
        took = 0.0
        while not self._closed.wait(max(_PATROL_SECONDS, 100 * took)):
            with self._write_lock:
                began = time.thread_time()
                self._heal()
                self.on_patrol()
                took = min(time.thread_time() - began, 1.0)

    def _heal(self, patient: bool = True) -> None:
        """Claim the folder again if it was removed or replaced, and follow its files."""
        if self._closed.is_set():
            self._unusable = True
            return
        try:
            self.folder.claim()
            self._follow_files(patient)
        except (ConfigError, OSError) as error:
            if getattr(error.__cause__ or error, "errno", None) in _TRANSIENT_ERRORS:
                return
            self.stats.report(f"going on without the disk: {error}", repeated=self._unusable)
            self._unusable = True
            self._forget([entry.key for entry in self._listed()])
        else:
            if self._unusable:
                log.info("%s is in use again", self.folder.path)
            self._unusable = False

    def _follow_files(self, patient: bool) -> None:
        """Forget the entries whose files are gone, and list the files that the index lacks.

        Remove those that cannot be listed: if `patient`, only once no more are arriving.
        """
        files, listed = keys_in(self.folder.entries), {entry.key for entry in self._listed()}
        if gone := self._forget(listed - files):
            self.stats.report(f"{self.folder.entries} has lost {len(gone):,} entries")
            self._unlink(gone)
        self._unreadable &= files
        if (unknown := files - listed) - self._unknown:
            self._arriving_until = time.monotonic() + _ARRIVAL_SECONDS
        self._unknown = unknown
        if unknown:
            strays = self._adopt(unknown)
            if not (patient and time.monotonic() < self._arriving_until):
                for key, fault in strays.items():
                    self.stats.report(f"{self._path(key)} {fault}")
                    self._unlink([key])
            self._make_room(Entry(b""))

    def _adopt(self, keys: set[bytes]) -> dict[bytes, str]:
        """List files by their headers. Return the faults of those that are damaged or orphaned."""
        children, written = defaultdict[bytes, list[Entry]](list), dict[bytes, int]()
        strays = dict[bytes, str]()
        for key in keys:
            try:
                with open(self._path(key), "rb", buffering=0) as file:
                    header, status = Header.parse(file.read(HEADER_BYTES)), os.stat(file.fileno())
                if (header.key, HEADER_BYTES + header.size) != (key, status.st_size):
                    raise CorruptDataError("its name or its length is not what its header says")
            except CorruptDataError as error:
                strays[key] = f"is damaged, since {error}"
            except OSError as error:
                if key not in self._unreadable and error.errno != errno.ENOENT:
                    self.stats.report(f"cannot read {self._path(key)}: {error.strerror}")
                    self._unreadable.add(key)
            else:
                children[header.parent].append(Entry(key, header.parent, header.size))
                written[key] = status.st_mtime_ns
                self._unreadable.discard(key)
        parents = [key for key in children if key == ROOT or key in self._index.entries]
        reached = [entry for key in parents for entry in children.pop(key)]
        for entry in reached:
            self._list(entry._replace(model=self._read_label(entry)))
            reached += children.pop(entry.key, [])
        with self._index_lock:
            self._index.use(sorted(written, key=written.__getitem__, reverse=True))
        # While a file cannot be read, an orphan's prefix may yet come back.
        for orphan in chain.from_iterable(() if self._unreadable else children.values()):
            strays[orphan.key] = "is removed, since its prefix is gone"
        return strays

    def _lose(self, entry: Entry, error: Exception) -> None:
        """Give up an entry that cannot be read, with all that continue it."""
        path = self._path(entry.key)
        if getattr(error, "errno", None) in _TRANSIENT_ERRORS:
            self.stats.report(f"cannot read {path}: {error}")
        elif self._index.entries.get(entry.key) is entry:  # Otherwise it was evicted meanwhile.
            cause = getattr(error, "strerror", error)
            self.stats.report(f"{path} is damaged or lost: {cause}")
            self._unlink(self._forget([entry.key]))

    # The index and the files.

    def _listed(self) -> list[Entry]:
        with self._index_lock:
            return list(self._index.entries.values())

    def _has_parent(self, entry: Entry) -> bool:
        return entry.parent == ROOT or entry.parent in self._index.entries

    def _list(self, entry: Entry) -> bool:
        """List an entry under its parent's model. If that is lost, the patrol removes the file."""
        with self._index_lock:
            if is_listed := self._has_parent(entry):
                model = self._index.entries.get(entry.parent, entry).model
                self._index.add(Entry(entry.key, entry.parent, entry.size, model))
                self.stats.bytes += HEADER_BYTES + entry.size
        return is_listed

    def _forget(self, keys: Iterable[bytes]) -> list[bytes]:
        """Unlist entries with all that continue them. Return them, each after its parent."""
        with self._index_lock:
            index = self._index
            removed = [index.remove(each) for key in keys for each in index.family(key)]
            self.stats.bytes -= sum(HEADER_BYTES + entry.size for entry in removed)
        return [entry.key for entry in removed]

    def _make_room(self, entry: Entry) -> bool:
        """Evict the least recently used entries that no other continues, until this one fits."""

        def may_go(key: bytes) -> bool:
            return self._index.is_leaf(key) and key != entry.parent and key not in self._held

        size, limit = entry.size and HEADER_BYTES + entry.size, self.stats.limit_bytes
        checkpoint = is_checkpoint(entry.key)
        if size > limit * (self._shares.checkpoints if checkpoint else 1):
            return False
        while True:
            with self._index_lock:
                over_share = checkpoint and self._index.exceeds_share(entry.size)
                if not over_share and self.stats.bytes + size <= limit:
                    return True
                victim = self._index.victim(may_go, over_share)
            if victim is None:
                return False
            self._unlink(self._forget([victim]))

    def _delete(self, keys: Sequence[bytes]) -> None:
        if self._unusable or not self._unlink([*dict.fromkeys([*self._forget(keys), *keys])]):
            raise KVTransferError("cannot remove the entries' files; see the store's log")

    def _unlink(self, keys: Sequence[bytes]) -> bool:
        """Remove files, parents first, so that a later scan finds orphans if this crashes."""
        try:
            for key in keys if self.folder.is_ours else ():
                Path(self._path(key)).unlink(missing_ok=True)
                (self.folder.labels / key.hex()).unlink(missing_ok=True)
        except OSError as error:
            self.stats.report(f"cannot remove {error.filename}: {error.strerror}")
            return False
        return True

    def _write_label(self, root: Entry) -> None:
        with suppress(OSError):  # Without it the entries are unnamed after a restart, and no more.
            self.folder.write(self.folder.labels, root.key, root.model.encode())

    def _read_label(self, entry: Entry) -> str:
        with suppress(OSError, UnicodeError):
            if entry.parent == ROOT:
                return (self.folder.labels / entry.key.hex()).read_text("utf-8-sig").rstrip("\n")
        return ""
