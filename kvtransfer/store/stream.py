"""A get that passes through memory in pieces, so that a prefix may be of any length.

Each piece is an ordinary offer. While a reader pulls one, the next ones are read and checked.
"""

import threading
import time
from collections import deque
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass, field

from kvtransfer.connector import Offer
from kvtransfer.errors import InvalidRequestError, LeaseRevokedError, OverloadedError
from kvtransfer.keys import Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.store.memory import Slot
from kvtransfer.store.pools import EntryPool
from kvtransfer.store.prefix import Prefix
from kvtransfer.store.tiers import Tiers

_WAIT_SECONDS = 0.25
"""How long a reader's call waits for room or for a load, before the reader has to ask again."""
_ROOM_SECONDS = 30.0
"""How long a reader may go without room in memory, before its pull fails."""


@dataclass
class _Cursor:
    """One reader's place in a stream."""

    span: int
    """The first span that it has not been offered."""
    ahead: deque[list[Slot]] = field(default_factory=deque)
    """The slots of the spans from there on, which are loaded or loading."""
    piece: Offer | None = None
    had_room: float = field(default_factory=time.monotonic)


class PrefixStream:
    """Serves one ticket's readers, each at its own pace. It takes no room until one asks."""

    def __init__(
        self,
        tiers: Tiers,
        pool: EntryPool,
        prompt: Prompt,
        prefix: Prefix,
        start: int,
        streams: set["PrefixStream"],
    ) -> None:
        """`streams` are all that are open. This one is among them until it is closed."""
        self._tiers, self._pool, self._prompt, self._prefix = tiers, pool, prompt, prefix
        self._first, self._streams = start // ENTRY_TOKENS, streams
        self._cursors: dict[int, _Cursor] = {}
        self._passing = not tiers.fits(prefix.entries)
        self._reach = tiers.memory.stats.limit_bytes // prefix.form.span_bytes
        """How far behind another a reader may be, and still find its entries in memory."""
        self._kept = ExitStack()
        tiers.keep(prefix.entries, self._kept)
        self._lock, self._closed = threading.Lock(), False
        streams.add(self)

    def next_piece(self, rank: int, start: int) -> tuple[Offer, int] | None:
        with self._lock:
            cursor = self._cursors.setdefault(rank, _Cursor(start // ENTRY_TOKENS))
            if cursor.span != start // ENTRY_TOKENS:
                raise InvalidRequestError(f"the reader's next piece is not at token {start}")
        if cursor.piece:  # Its reader has confirmed it. This only frees its slots sooner.
            cursor.piece.revoke()
            cursor.piece, cursor.had_room = None, time.monotonic()
        with self._lock:
            self._read_ahead(cursor)
            first = cursor.ahead[0] if cursor.ahead else None
        if first is None:
            if time.monotonic() > cursor.had_room + _ROOM_SECONDS:
                raise OverloadedError("all of the store's memory is being read; retry")
            self._tiers.wait_for_room(_WAIT_SECONDS)
            return None
        cursor.had_room = time.monotonic()
        wait([slot.loaded for slot in first], _WAIT_SECONDS)
        with self._lock:
            began, slots = cursor.span, self._take_loaded(cursor)
            if (stop := cursor.span) == began:
                return None
        try:
            tables = self._pool.tables(self._prefix.tokens, slots)
            piece = self._pool.connector.offer_tables(self._prompt, tables)
        except BaseException:
            self._tiers.memory.release(slots)
            raise
        piece.add_done_callback(lambda _: self._release(slots, stop - 1))
        with self._lock:
            cursor.piece = piece
            self._read_ahead(cursor)
        return piece, stop * ENTRY_TOKENS

    def close(self) -> None:
        self._streams.discard(self)
        with self._lock:
            self._closed, slots = True, list[Slot]()
            for cursor in self._cursors.values():
                while cursor.ahead:
                    slots += cursor.ahead.pop()
        for piece in filter(None, [cursor.piece for cursor in list(self._cursors.values())]):
            piece.revoke()
        self._tiers.memory.release(slots)
        self._kept.close()
        self._tiers.use(self._prefix.entries)

    def _window(self) -> int:
        return self._tiers.window(sum(len(stream._cursors) for stream in list(self._streams)))

    def _read_ahead(self, cursor: _Cursor) -> None:
        """Start to load the next spans, up to a window of them or as far as there is room."""
        spans, room = self._prefix.spans, self._window()
        room -= sum(slot.entry.size for slots in cursor.ahead for slot in slots)
        while room > 0 and not self._closed and cursor.span + len(cursor.ahead) < len(spans):
            entries = spans[cursor.span + len(cursor.ahead)]
            if (slots := self._tiers.fetch(entries, patient=True)) is None:
                return
            cursor.ahead.append(slots)
            room -= sum(entry.size for entry in entries)

    def _take_loaded(self, cursor: _Cursor) -> list[Slot]:
        """Move a cursor past the spans that have been loaded, and return their slots."""
        taken, room = list[Slot](), max(self._window() // 2, 1)
        while room > 0 and cursor.ahead and all(slot.loaded.done() for slot in cursor.ahead[0]):
            if not all(slot.loaded.result() for slot in cursor.ahead[0]):
                if taken:
                    break
                token = cursor.span * ENTRY_TOKENS
                raise LeaseRevokedError(f"the store has lost the entry at token {token:,}")
            room -= sum(slot.entry.size for slot in cursor.ahead[0])
            taken += cursor.ahead.popleft()
            cursor.span += 1
        return taken

    def _release(self, slots: list[Slot], last: int) -> None:
        key = self._prefix.keys[last]
        awaited = self._passing and any(each._awaits(key, last) for each in list(self._streams))
        self._tiers.memory.release(slots, self._passing, awaited)

    def _awaits(self, key: bytes, span: int) -> bool:
        """Whether one of its readers will soon need that span of that prompt."""
        cursors = list(self._cursors.values())
        places = [cursor.span + len(cursor.ahead) for cursor in cursors] or [self._first]
        is_near = any(0 <= span - place < self._reach for place in places)
        return is_near and key in self._prefix.keys[span : span + 1]
