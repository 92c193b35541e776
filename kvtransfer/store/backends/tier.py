"""Makes a tier of a backend: it names the entries, cuts the large ones, and checks what it reads.

docs/store.md documents the names. What one release wrote, every later one must read.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from threading import Lock
from urllib.parse import unquote

from kvtransfer.errors import CorruptDataError, PeerUnavailableError
from kvtransfer.layout.canonical import ROOT, Entry
from kvtransfer.store.backends.base import Backend
from kvtransfer.store.backends.calls import GuardedCalls
from kvtransfer.store.record import HEADER_BYTES, Header, check_record
from kvtransfer.store.tier import TierCounters, Usage

_UNNAMED, _NAMED, _CATALOGUE = "kvtransfer/1/", "kvtransfer/2/", "kvtransfer/models"
_VALUE_BYTES = 32 << 20
"""The most of a payload that one value holds."""
_MAX_MODELS = 64
_SCAN_SECONDS = 300.0


@lru_cache(_MAX_MODELS)
def _prefix(model: str) -> str:
    escaped = re.sub(rb"\W", lambda found: b"%%%02X" % found[0][0], model.encode())
    return f"{_NAMED}{escaped.decode()}/"


def _names(entry: Entry) -> list[str]:
    """Return the names of an entry's values. The first has the record's header."""
    first = _prefix(entry.model) + entry.key.hex()
    return [first, *(f"{first}/{n}" for n in range(1, -(-entry.size // _VALUE_BYTES)))]


def _unnamed(entry: Entry) -> str:
    """Return the name under which format 1 has a whole record."""
    return _UNNAMED + entry.key.hex()


class BackendTier:
    """Keeps entries under their model's name, and moves those of format 1 there as it meets them.

    A catalogue lists the latest models, since not every backend can list names.
    """

    name = "backend"

    def __init__(self, backend: Backend) -> None:
        self.stats, self._backend = TierCounters(), backend
        self._calls = GuardedCalls(backend.check_health, self.stats)
        self._cataloguing, self._moving = Lock(), Lock()
        """Records of format 1 move one at a time, since Mooncake's buffer may have room for only
        one, and never during a delete."""

    def close(self) -> None:
        self._calls.close()

    def has(self, entries: Sequence[Entry]) -> list[bool]:
        with suppress(PeerUnavailableError):
            if entries and not self._calls.is_down("read"):
                return [*map(any, self._calls.call("look up", partial(self._find, entries)))]
        return [False] * len(entries)

    def refresh(self, entries: Sequence[Entry]) -> list[Entry]:
        """Make entries the most recently used. Return those that are not under their model yet."""

        def touch() -> list[list[bool]]:
            for model in {entry.model for entry in entries}:
                self._catalogue(model)
            return self._find(entries[::-1], touch=True)[::-1]

        with suppress(PeerUnavailableError):
            found = self._calls.call("refresh", touch) if entries else []
            return [entry for entry, places in zip(entries, found, strict=True) if not places[0]]
        return []

    def read(self, entry: Entry, payload: memoryview) -> bool:
        with suppress(PeerUnavailableError):
            try:
                if self._read(entry, _names(entry), payload):
                    return True
                with self._moving:
                    if found := self._read(entry, [_unnamed(entry)], payload):
                        self.write(entry, payload)
                return found
            except CorruptDataError as error:
                self.stats.report(f"{_names(entry)[0]} in the backend is damaged, since {error}")
                self.delete([entry])
        return False

    def write(self, entry: Entry, payload: memoryview) -> bool:
        """Write the first value last, and only then delete the entry's record of format 1."""
        # If a call outlasts its timeout and the slot is reused, the checksum will not match.
        header, backend = bytes(Header.of(entry.key, entry.parent, payload)), self._backend
        names = _names(entry)
        with suppress(PeerUnavailableError):
            if entry.parent == ROOT:
                self._calls.call("write", partial(self._catalogue, entry.model))
            for number, name in reversed([*enumerate(names)]):
                part = payload[number * _VALUE_BYTES :][:_VALUE_BYTES]
                pieces: list[bytes | memoryview] = [part] if number else [header, part]
                # One of several values may be left from a put whose bytes differed.
                self._calls.call(
                    "write", partial(backend.put, name, pieces, replace=len(names) > 1)
                )
            self._calls.call("write", partial(backend.delete, [_unnamed(entry)]))
            return True
        return False

    def delete(self, entries: Sequence[Entry]) -> None:
        def delete() -> None:
            places = (place for each in self._places(entries) for place in each)
            self._backend.delete([name for place in places for name in place])

        with self._moving:
            if entries:
                self._calls.call("delete", delete)

    def clear(self, model: str | None) -> None:
        def clear() -> None:
            for prefix in [_UNNAMED, _NAMED] if model is None else [_prefix(model)]:
                self._backend.delete_under(prefix)
            with self._cataloguing:
                self._list_models([each for each in self._models() if model not in (None, each)])

        with self._moving:
            self._calls.call("delete", clear, _SCAN_SECONDS)

    def usage(self) -> dict[str, Usage | None]:
        scan = partial(self._backend.sizes_under, "kvtransfer/")
        if (sizes := self._calls.call("list", scan, _SCAN_SECONDS)) is None:
            return dict.fromkeys(self._calls.call("list", self._models))
        entries, total = Counter[str](), Counter[str]()
        sizes.pop(_CATALOGUE, None)
        for name, size in sizes.items():
            is_named, words = name.startswith(_NAMED), name.split("/")
            model = unquote(words[2]) if is_named else ""
            entries[model] += len(words) == 3 + is_named
            total[model] += size
        return {model: Usage(entries[model], total[model]) for model in total}

    def _places(self, entries: Sequence[Entry]) -> list[list[list[str]]]:
        """Return each entry's names in each place where it may be. Format 1's is the last."""
        models = [] if all(entry.model for entry in entries) else self._models()
        owners = (([e] if e.model else [e._replace(model=m) for m in models], e) for e in entries)
        return [[*map(_names, named), [_unnamed(entry)]] for named, entry in owners]

    def _find(self, entries: Sequence[Entry], touch: bool = False) -> list[list[bool]]:
        """Return whether each entry is whole in each of its places."""
        places = self._places(entries)
        names = [name for each in places for place in each for name in place]
        found = iter(self._backend.has(names, touch))
        return [[all([*islice(found, len(place))]) for place in each] for each in places]

    def _read(self, entry: Entry, names: Sequence[str], payload: memoryview) -> bool:
        header, filled = b"", 0
        for name in names:
            if not (value := self._calls.call("read", partial(self._backend.get, name))):
                return False
            part = memoryview(value)[0 if header else HEADER_BYTES :]
            if filled + len(part) > len(payload):
                raise CorruptDataError(f"it has more than {len(payload)} bytes")
            payload[filled : filled + len(part)] = part
            header, filled = header or value[:HEADER_BYTES], filled + len(part)
        check_record(header, entry.key, entry.parent, payload[:filled], len(payload))
        return True

    # The catalogue. Stores may overwrite each other's changes, so each use of a model checks it.

    def _models(self) -> list[str]:
        with suppress(ValueError, TypeError):
            return [str(model) for model in json.loads(self._backend.get(_CATALOGUE) or "[]")]
        return []

    def _catalogue(self, model: str) -> None:
        with self._cataloguing:
            if model not in (models := self._models()):
                self._list_models([*models, model][-_MAX_MODELS:])

    def _list_models(self, models: Sequence[str]) -> None:
        if models:
            self._backend.put(_CATALOGUE, [json.dumps(models).encode()], replace=True)
        else:
            self._backend.delete([_CATALOGUE])
