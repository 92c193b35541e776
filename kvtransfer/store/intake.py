"""A put: it pulls what the store lacks into memory, and writes it to the tiers below.

A prefix that does not fit passes through in parts. While one is pulled, the one before is written.
"""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from kvtransfer.connector import Pull
from kvtransfer.connector.reader.parts import Parts
from kvtransfer.errors import OverloadedError
from kvtransfer.keys import Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.store.memory import Slot
from kvtransfer.store.pools import EntryPool
from kvtransfer.store.prefix import Prefix
from kvtransfer.store.tiers import Tiers

_ROOM_SECONDS = 5.0
"""How long a put waits for other transfers to leave it room in memory."""


class Intake:
    """Stores one prefix. Call `run`, and then `close` whatever came of it."""

    def __init__(self, tiers: Tiers, pool: EntryPool, prefix: Prefix) -> None:
        self._tiers, self._memory, self._pool, self._prefix = tiers, tiers.memory, pool, prefix
        entries = prefix.entries
        tiers.use(entries)  # Its new entries must not evict those that are stored.
        self._passing = not tiers.fits(entries)
        self._lacking = {
            tier: {
                entry.key for entry, has in zip(entries, tier.has(entries), strict=True) if not has
            }
            for tier in tiers.lower
        }
        self._writable = list(tiers.lower)
        """The tiers that have taken every entry so far."""
        unsafe = [e for e in entries if not tiers.lower or self._lackers(e.key)]
        held = self._memory.hold(unsafe)
        in_memory = {slot.entry.key for slot in held}
        self._span = next((e.span for e in unsafe if e.key not in in_memory), len(prefix.keys))
        """The first span that has yet to be pulled."""
        self._unwritten = [slot for slot in held if slot.entry.span < self._span]
        self._memory.release(held[len(self._unwritten) :])
        self._kept: list[Slot] = []
        """The entries that only memory has. The prefix's later ones must not evict them."""

    def _lackers(self, key: bytes) -> int:
        return sum(key in lacking for lacking in self._lacking.values())

    def run(self, prompt: Prompt, ticket: Ticket, on_pull: Callable[[Pull], object]) -> None:
        connector = self._pool.connector
        if self._span == len(self._prefix.keys):
            connector.release(ticket)
        else:
            connector.renew(ticket)  # A dead ticket must evict nothing.
            pull = connector.pull_parts(ticket, prompt, self._prefix.tokens, parts := Parts())
            try:
                on_pull(pull)
                self._pull(pull, parts)
            except BaseException:
                pull.cancel()
                raise
            finally:
                parts.close()
            pull.result()
        self._write()

    def close(self) -> None:
        self._memory.release([*self._kept, *self._unwritten])

    def _pull(self, pull: Pull, parts: Parts) -> None:
        ended = Future[None]()
        pull.add_done_callback(lambda _: ended.set_result(None))
        while self._span < len(self._prefix.keys) and not ended.done():
            if not (room := self._find_room(ended)):
                return
            slots, stop = room
            try:
                tokens = range(self._span * ENTRY_TOKENS, stop * ENTRY_TOKENS)
                part = parts.add(tokens, self._pool.tables(self._prefix.tokens, slots))
                if stop == len(self._prefix.keys):  # The source need not wait for our writes.
                    parts.close()
                self._write()
                wait([part.landed, ended], return_when=FIRST_COMPLETED)
                if not part.landed.done():
                    pull.result()
            except BaseException:  # The pull may still write to the slots.
                pull.add_done_callback(lambda _: self._memory.release(slots))  # noqa: B023
                raise
            self._memory.publish(slots)
            self._unwritten, self._span = slots, stop

    def _find_room(self, ended: Future[None]) -> tuple[list[Slot], int] | None:
        """Reserve the next part, or give up. Return its slots, and the span at which it stops."""
        if room := self._reserve():
            return room
        self._write()
        waits = self._writable and not self._kept
        deadline = time.monotonic() + (_ROOM_SECONDS if waits else 0)
        while not (room := self._reserve()) and time.monotonic() < deadline and not ended.done():
            self._tiers.wait_for_room(0.1)
        if not (room or self._span):
            raise OverloadedError("all of the store's memory is being read; retry")
        return room

    def _reserve(self) -> tuple[list[Slot], int] | None:
        """Reserve all that is left if there is room, and otherwise up to a window of it."""
        spans = self._prefix.spans
        rest = [entry for entries in spans[self._span :] for entry in entries]
        if not self._passing and (slots := self._memory.reserve(rest)) is not None:
            return slots, len(spans)
        slots, stop, room = [], self._span, max(self._tiers.window(), 1)
        while room > 0 and stop < len(spans):
            if (more := self._memory.reserve(spans[stop])) is None:
                break
            slots, stop, room = slots + more, stop + 1, room - sum(s.entry.size for s in more)
        return (slots, stop) if stop > self._span else None

    def _write(self) -> None:
        """Write the entries that have landed to each tier that lacks them, and let go of them."""
        while self._unwritten:
            slot = self._unwritten[0]
            for tier in [each for each in self._writable if slot.entry.key in self._lacking[each]]:
                if self._tiers.write(tier, slot):
                    self._lacking[tier].remove(slot.entry.key)
                else:
                    self._writable.remove(tier)
            del self._unwritten[0]
            if self._lackers(slot.entry.key) == len(self._lacking):
                self._kept.append(slot)
            else:
                self._memory.release([slot], self._passing)
