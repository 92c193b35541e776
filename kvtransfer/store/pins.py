"""The prefixes that the store keeps from eviction. With a disk, they outlast a restart."""

import json
import logging
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress

from kvtransfer.errors import KVTransferError, OverloadedError
from kvtransfer.layout.canonical import Entry
from kvtransfer.store.folder import Folder, keys_in

log = logging.getLogger(__name__)


class Pins:
    """Each pin's entries, by the key of its last span. Threads may share it."""

    def __init__(self, limit: int, folder: Folder | None) -> None:
        self._limit, self._folder, self._pins = limit, folder, dict[bytes, Sequence[Entry]]()
        self._lock = threading.Lock()
        for path in [folder.pins / name.hex() for name in keys_in(folder.pins)] if folder else ():
            try:
                self._pins[bytes.fromhex(path.name)] = _parse(path.read_bytes())
            except (OSError, ValueError, TypeError, KeyError) as error:
                log.warning("ignoring the pin %s: %r", path, error)

    @property
    def entries(self) -> list[Entry]:
        """Every pinned entry once, those of the oldest pin first."""
        return list({e.key: e for pin in list(self._pins.values()) for e in pin}.values())

    def add(self, name: bytes, entries: Sequence[Entry]) -> None:
        with self._lock:
            total = sum({entry.key: entry.size for entry in [*self.entries, *entries]}.values())
            if total > self._limit:
                raise OverloadedError(
                    f"pins would take {total:,} bytes, and may take {self._limit:,}; unpin another "
                    "prefix, or raise the store's --pin-share"
                )
            self._write(name, _encode(entries))
            self._pins[name] = entries

    def remove(self, names: Collection[bytes]) -> list[bytes]:
        """End the pins that have these names, and return their names."""
        with self._lock:
            found = [name for name in names if name in self._pins]
            for name in found:
                self._write(name, None)
                del self._pins[name]
        return found

    def holding(self, keys: Collection[bytes]) -> list[bytes]:
        """Return the names of the pins that have any of these entries."""
        return [name for name, pin in list(self._pins.items()) if any(e.key in keys for e in pin)]

    def restore_files(self) -> None:
        """Write again the files that the folder has lost."""
        with self._lock, suppress(OSError, KVTransferError):
            for name in self._pins.keys() - keys_in(self._folder.pins) if self._folder else ():
                self._write(name, _encode(self._pins[name]))

    def _write(self, name: bytes, data: bytes | None) -> None:
        try:
            if self._folder:
                self._folder.write(self._folder.pins, name, data)
        except OSError as error:
            raise KVTransferError(f"cannot change a pin on the disk: {error.strerror}") from error


def _encode(entries: Sequence[Entry]) -> bytes:
    sizes = {entry.key.hex(): entry.size for entry in entries}
    return json.dumps({"model": entries[0].model, "entries": sizes}).encode()


def _parse(data: bytes) -> list[Entry]:
    pin = json.loads(data)
    model, sizes = str(pin["model"]), dict(pin["entries"]).items()
    return [Entry(bytes.fromhex(key), size=int(size), model=model) for key, size in sizes]
