"""The store's operations. All bytes enter and leave through memory, by ordinary offers and pulls.

So the connector's rules hold here too. An entry is listed only once every source rank has confirmed
it, and its slot is not reused while a lease, a pull or a load can touch it.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise

from kvtransfer.connector import Offer, Pull
from kvtransfer.errors import InvalidRequestError
from kvtransfer.keys import Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS, ROOT, Entry, EntryFormat, drops_tokens
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.store.intake import Intake
from kvtransfer.store.memory import Slot
from kvtransfer.store.pools import EntryPool, EntryPools
from kvtransfer.store.prefix import Prefix, find
from kvtransfer.store.stream import PrefixStream
from kvtransfer.store.tiers import Tiers

_EAGER_BYTES = 256 << 20
"""The most that a get loads before it answers. More is streamed, so that sending starts at once."""

log = logging.getLogger(__name__)


class Store:
    """Looks up, puts, gets, pins and deletes prefixes."""

    def __init__(self, pools: EntryPools, tiers: Tiers) -> None:
        self.pools, self.tiers, self._streams = pools, tiers, set[PrefixStream]()
        self.counts, self._counting = Counter[str](), threading.Lock()

    def lookup(self, form: EntryFormat | None, keys: Sequence[bytes]) -> int:
        """Count the tokens that a get would offer. Without a form, each key is an entry's."""
        if form is None:
            entries = _bare(keys)
            count = [*self.tiers.has(entries), False].index(False)
            self.tiers.use(entries[:count])
            return count * ENTRY_TOKENS
        prefix, _ = self._find(form, keys)
        self.tiers.use(prefix.entries)
        return prefix.tokens

    def put(
        self, form: EntryFormat, prompt: Prompt, ticket: Ticket, on_pull: Callable[[Pull], object]
    ) -> int:
        """Pull and store what is missing. Return the tokens stored, which may be fewer than all."""
        # Even where nothing is pulled, a wrong ticket is the caller's mistake.
        ticket.check_matches(form.layout.model, prompt.digest)
        keys = form.keys(prompt)
        with self.pools.use(self._form_for(form, ticket)) as pool:
            if remedy := self._refusal(prefix := Prefix(pool.form, keys), len(prompt)):
                pool.connector.release(ticket)
            else:
                with closing(Intake(self.tiers, pool, prefix)) as intake:
                    intake.run(prompt, ticket, on_pull)
        stored, _ = self._find(form, keys)
        self.tiers.on_served(stored.entries)
        if stored.tokens < (given := len(keys) * ENTRY_TOKENS):
            remedy = remedy or "raise --memory or --disk-size, or see to a failed tier"
            log.warning("a put kept only %d of its %d tokens; %s", stored.tokens, given, remedy)
            self._count("short_puts")
        return stored.tokens

    def _refusal(self, prefix: Prefix, tokens: int) -> str | None:
        """Say why a prompt's checkpoint cannot be kept. Its other entries would be of no use."""
        if not prefix.form.has_checkpoints:
            return None
        if tokens % ENTRY_TOKENS:
            return f"a window or a state is kept only at a multiple of {ENTRY_TOKENS} tokens"
        size = sum(entry.size for entry in prefix.form.checkpoint(prefix.keys, len(prefix.keys)))
        if size > self.tiers.checkpoint_room:
            return f"its checkpoint takes {size:,} bytes; raise --checkpoint-share or --memory"
        if (size := sum(entry.size for entry in prefix.entries)) > self.tiers.room:
            return f"resuming at its end takes {size:,} bytes; raise --memory or --disk-size"
        return None

    def _form_for(self, form: EntryFormat, ticket: Ticket) -> EntryFormat:
        """Choose the format with every token if the source has them. It serves all readers."""
        if not form.unwindowed:
            return form
        with self.pools.use(form) as pool:
            sources = pool.connector.layouts_of(ticket)
        drops = any(drops_tokens(group) for layout in sources for group in layout.groups)
        return form if drops else form.unwindowed

    def get(
        self, form: EntryFormat, prompt: Prompt, start: int, streams: bool
    ) -> tuple[Ticket | None, int]:
        """Offer the longest prefix, unless it ends at or before `start`.

        Also return how many tokens lack at most a checkpoint.
        """
        prefix, shared = self._find(form, form.keys(prompt))
        while prefix.tokens > start:
            with self.pools.use(prefix.form) as pool:
                offer = self._offer(pool, prompt.prefix(prefix.tokens), prefix, start, streams)
            if isinstance(offer, Offer):
                self.tiers.on_served(prefix.entries)
                return offer.ticket, shared
            prefix, _ = self._find(form, prefix.keys[:offer])
        self._count("misses")
        return None, shared

    def _offer(
        self, pool: EntryPool, prompt: Prompt, prefix: Prefix, start: int, streams: bool
    ) -> Offer | int:
        """Offer a prefix, or return how many of its spans are worth another try."""
        entries, memory = prefix.entries, self.tiers.memory
        cold = sum(e.size for e, has in zip(entries, memory.has(entries), strict=True) if not has)
        slots = None if streams and cold > _EAGER_BYTES else self.tiers.fetch(entries)
        if slots is not None:
            return self._offer_whole(pool, prompt, slots)
        if not streams:
            most = memory.stats.limit_bytes // pool.form.span_bytes
            return most if most < len(prefix.keys) else len(prefix.keys) // 2
        stream = PrefixStream(self.tiers, pool, prompt, prefix, start, self._streams)
        return _lease(lambda: pool.connector.offer_stream(prompt, stream), stream.close)

    def _offer_whole(self, pool: EntryPool, prompt: Prompt, slots: list[Slot]) -> Offer | int:
        if lost := [slot.entry for slot in slots if not slot.loaded.result()]:
            self.tiers.memory.release(slots)
            ends_all = not drops_tokens(pool.form.layout.groups[lost[0].group])
            return lost[0].span if ends_all else len(prompt) // ENTRY_TOKENS - 1
        return _lease(
            lambda: pool.connector.offer_tables(prompt, pool.tables(len(prompt), slots)),
            lambda: self.tiers.memory.release(slots),
        )

    def delete(self, form: EntryFormat | None, kept: list[bytes], keys: list[bytes]) -> None:
        """Delete the entries of a prompt's spans after those that are `kept`."""
        if form is None:
            self.tiers.delete(_bare(keys))
            return
        keys, entries = kept + keys, list[Entry]()
        for each in filter(None, (form, form.unwindowed)):
            entries += each.entries(keys)
            for spans in range(len(kept) + 1, len(keys) + 1):
                entries += each.checkpoint(keys, spans)
        self.tiers.delete([*{e.key: e for e in entries if e.span >= len(kept)}.values()])

    def pin(self, forms: Sequence[EntryFormat], prompt: Prompt, unpin: bool) -> int:
        """Pin the stored prefix in each format, or unpin every prefix. Return the most tokens."""
        if not forms:
            raise InvalidRequestError(
                "no engine has used the store with that fingerprint since it started; see "
                "`kvtransfer cache list`, and send the prompt to an engine first"
            )
        spans = [0]
        for form in forms:
            keys = form.keys(prompt)
            if unpin:
                spans += (keys.index(name) + 1 for name in self.tiers.unpin(keys))
            elif (prefix := self._find(form, keys)[0]).entries:
                self.tiers.pin(prefix.keys[-1], prefix.entries)
                self.tiers.on_served(prefix.entries)
                spans.append(len(prefix.keys))
        return max(spans) * ENTRY_TOKENS

    def _find(self, form: EntryFormat, keys: Sequence[bytes]) -> tuple[Prefix, int]:
        """Find the longest prefix that can pass through memory."""
        prefix, shared = find(form, keys, self.tiers.has)
        while (spans := self._streamable(prefix)) < len(prefix.keys):
            prefix, _ = find(form, keys[:spans], self.tiers.has)
        return prefix, shared

    def _streamable(self, prefix: Prefix) -> int:
        """Count the leading spans that a get has room for.

        It keeps the entries and pins that only memory has, and needs room for one span beside them.
        """
        if (room := self.tiers.memory.stats.limit_bytes - prefix.form.span_bytes) < 0:
            return 0
        if pins := self.tiers.memory.pinned():
            own = {entry.key for entry in prefix.entries}
            pins = [entry for entry in pins if entry.key not in own]
        if not self.tiers.fits([*prefix.entries, *pins]):
            if (room := room - sum(e.size for e in {*pins} - {*self.tiers.safe_below(pins)})) < 0:
                return 0
            for entry in self.tiers.only_in_memory(prefix.entries):
                if (room := room - entry.size) < 0:
                    return entry.span
        return len(prefix.keys)

    def _count(self, name: str) -> None:
        with self._counting:
            self.counts[name] += 1


def _bare(keys: Sequence[bytes]) -> list[Entry]:
    """Describe entries of which a caller gave only the keys."""
    return [Entry(key, parent) for parent, key in pairwise([ROOT, *keys])]


def _lease(offer: Callable[[], Offer], release: Callable[[], object]) -> Offer:
    """Make an offer, and call `release` once it has ended or has failed to begin."""
    try:
        made = offer()
    except BaseException:
        release()
        raise
    made.add_done_callback(lambda _: release())
    return made
