"""The store's operations. All bytes enter and leave through memory, by ordinary offers and pulls.

So the connector's rules hold here too. An entry is listed only once its pull is confirmed by every
source rank, and its slot is not reused while a lease or a pull can touch it.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from kvtransfer.connector import Pull
from kvtransfer.errors import OverloadedError
from kvtransfer.keys import Prompt
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.store.memory import MemoryTier, Slot
from kvtransfer.store.pools import EntryPools
from kvtransfer.store.tier import Tier, parent_of

_LOADERS = 4
"""How many entries are read at once. This keeps the disk busy while checksums are computed."""

log = logging.getLogger(__name__)


class Store:
    """Puts, gets and deletes entries in memory and in the `tiers` below it, fastest first."""

    def __init__(self, pools: EntryPools, tiers: Sequence[Tier]) -> None:
        self.pools, self._tiers, self._memory = pools, tiers, MemoryTier(len(pools.bytes))
        self.counters = {"memory": self._memory.stats} | {tier.name: tier.stats for tier in tiers}
        self._loaders = ThreadPoolExecutor(_LOADERS, "kvtransfer-load")
        # All start now: a load whose thread failed to start would run late, into a freed slot.
        started = threading.Barrier(_LOADERS, timeout=60)
        list(self._loaders.map(lambda _: started.wait(), range(_LOADERS)))
        self.misses, self._deletes, self._lock = 0, 0, threading.Lock()

    def lookup(self, keys: Sequence[bytes]) -> int:
        """Count the leading keys that some tier holds."""
        count = self._memory.count(keys)
        for tier in self._tiers:
            count = tier.lookup(keys, count)
        return count

    def put(
        self, form: bytes, prompt: Prompt, ticket: Ticket, on_pull: Callable[[Pull], object]
    ) -> int:
        """Pull and store what is missing. Return the tokens stored, which may be fewer than all."""
        with self.pools.use(form) as pool, ExitStack() as afterwards:
            # Even where nothing is pulled, a wrong ticket is the caller's mistake.
            ticket.check_matches(pool.form.layout.model, prompt.digest)
            keys = pool.form.keys(prompt)
            if self._memory.count(keys) < len(keys):
                pool.connector.renew(ticket)  # A dead ticket must evict nothing.
            slots, held = self._memory.claim(keys, pool.form.entry_bytes)
            afterwards.callback(self._memory.release, slots)
            if held == len(slots):
                pool.connector.release(ticket)
                if keys and not slots:
                    raise OverloadedError("all of the store's memory is being read; retry")
            else:
                blocks = [slot.block for slot in slots]
                start, stop = held * ENTRY_TOKENS, len(slots) * ENTRY_TOKENS
                pull = pool.connector.pull(ticket, prompt, blocks, start=start, stop=stop)
                claimed = afterwards.pop_all()  # A pull that failed may still write to the slots.
                afterwards.callback(pull.add_done_callback, lambda _: claimed.close())
                on_pull(pull)
                pull.result()
                self._memory.publish(keys, slots, held)
            for tier in self._tiers:
                self._write(tier, keys[: len(slots)], slots)
        return len(slots) * ENTRY_TOKENS

    def get(self, form: bytes, prompt: Prompt, start: int) -> Ticket | None:
        """Offer the longest stored prefix, or return None if it ends at or before `start`."""
        ticket = self._offer(form, prompt, start)
        with self._lock:
            self.misses += ticket is None
        return ticket

    def _offer(self, form: bytes, prompt: Prompt, start: int) -> Ticket | None:
        with self.pools.use(form) as pool, ExitStack() as unless_offered:
            keys, deletes = pool.form.keys(prompt), self._deletes
            if (stored := self.lookup(keys)) * ENTRY_TOKENS <= start:
                return None
            slots, held = self._memory.claim(keys[:stored], pool.form.entry_bytes)
            unless_offered.callback(self._memory.release, slots)
            loads = self._loaders.map(partial(self._load, keys, slots), range(held, len(slots)))
            found = slots[: held + [*loads, False].index(False)]
            with self._lock:
                if len(found) > held and deletes == self._deletes:
                    self._memory.publish(keys, found, held)
            if len(found) * ENTRY_TOKENS <= start:
                return None
            prefix = prompt.prefix(len(found) * ENTRY_TOKENS)
            offer = pool.connector.offer(prefix, [slot.block for slot in found])
            leased = unless_offered.pop_all()
            offer.add_done_callback(lambda _: leased.close())
        with self._lock:
            self._memory.stats.hits += held
        return offer.ticket

    def delete(self, keys: Sequence[bytes]) -> None:
        """Delete from every tier, memory last. A get that began earlier lists nothing it loaded."""
        try:
            with ExitStack() as every_tier:  # One that fails does not keep the others from it.
                for tier in self._tiers:
                    every_tier.callback(tier.delete, keys)
        finally:
            with self._lock:
                self._deletes += 1
            self._memory.delete(keys)

    def _payload(self, slot: Slot) -> memoryview:
        return self.pools.bytes[slot.offset : slot.offset + slot.size]

    def _load(self, keys: Sequence[bytes], slots: Sequence[Slot], index: int) -> bool:
        """Read an entry into its slot. If this raised, its get would free slots still in use."""
        for tier in self._tiers:
            try:
                found = tier.read(keys[index], parent_of(keys, index), self._payload(slots[index]))
            except Exception:
                log.exception("could not read an entry from the %s", tier.name)
                continue
            if found:
                with self._lock:
                    tier.stats.hits += 1
                return True
        return False

    def _write(self, tier: Tier, keys: Sequence[bytes], slots: Sequence[Slot]) -> None:
        for index in range(tier.lookup(keys, 0), len(keys)):
            if not tier.write(keys[index], parent_of(keys, index), self._payload(slots[index])):
                break
