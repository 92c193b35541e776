"""The prefixes that the store keeps from eviction. With a disk, they outlast a restart."""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from kvtransfer.errors import KVTransferError, OverloadedError
from kvtransfer.layout.canonical import Entry
from kvtransfer.store.folder import keys_in, write_whole

log = logging.getLogger(__name__)


class Pins:
    """Each pin's entries, by the key of its last span. The caller holds a lock around changes."""

    def __init__(self, limit: int, folder: Path | None) -> None:
        self._limit, self._folder, self._pins = limit, folder, dict[bytes, Sequence[Entry]]()
        for name in keys_in(folder) if folder else ():
            try:
                self._pins[name] = _parse(self._path(name).read_bytes())
            except (OSError, ValueError, TypeError, KeyError) as error:
                log.warning("ignoring the pin %s: %r", self._path(name), error)

    def _path(self, name: bytes) -> Path:
        assert self._folder
        return self._folder / name.hex()

    @property
    def entries(self) -> list[Entry]:
        """Every pinned entry once, those of the oldest pin first."""
        return list({e.key: e for pin in list(self._pins.values()) for e in pin}.values())

    def add(self, name: bytes, entries: Sequence[Entry]) -> None:
        total = sum({entry.key: entry.size for entry in [*self.entries, *entries]}.values())
        if total > self._limit:
            raise OverloadedError(
                f"pins would take {total:,} bytes, and may take {self._limit:,}; unpin another "
                "prefix, or raise the store's --pin-share"
            )
        sizes = {entry.key.hex(): entry.size for entry in entries}
        text = json.dumps({"model": entries[0].model, "entries": sizes})
        try:
            if self._folder:
                write_whole(self._path(name), [text.encode()])
        except OSError as error:
            raise KVTransferError(f"cannot write the pin to the disk: {error.strerror}") from error
        self._pins[name] = entries

    def remove(self, names: Collection[bytes]) -> list[bytes]:
        """End the pins that have these names, and return their names."""
        found = [name for name in names if name in self._pins]
        for name in found:
            try:
                if self._folder:
                    self._path(name).unlink(missing_ok=True)
            except OSError as error:
                raise KVTransferError(f"cannot remove the pin's file: {error.strerror}") from error
            del self._pins[name]
        return found

    def holding(self, keys: Collection[bytes]) -> list[bytes]:
        """Return the names of the pins that have any of these entries."""
        return [name for name, pin in self._pins.items() if any(e.key in keys for e in pin)]


def _parse(data: bytes) -> list[Entry]:
    pin = json.loads(data)
    model, sizes = str(pin["model"]), dict(pin["entries"]).items()
    return [Entry(bytes.fromhex(key), size=int(size), model=model) for key, size in sizes]
