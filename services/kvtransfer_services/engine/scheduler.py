"""Decides who holds blocks and which tokens each step computes. Pure.

Nothing deadlocks, provided that each request fits the pool alone and that pauses and offers end:
the oldest request may take the blocks of any younger one, so it always gets to finish.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from kvtransfer_services.engine.request import Request, Span


class BlockPool:
    """Reference counts, a free list in LRU order, and the prefix cache.

    A full block is published under the key of its prefix. From then on nobody writes to it, so any
    number of requests may share it, and it outlives them until its space is needed.
    """

    def __init__(self, total: int, block_size: int) -> None:
        self.total, self.block_size = total, block_size
        self._users = [0] * total
        # The first is the next to be taken.
        self._idle: OrderedDict[int, None] = OrderedDict.fromkeys(range(total))
        # The prefix cache. Only `publish` adds to it, and only `_evict` takes from it.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.converted: set[int] = set()
        """Published blocks whose KV came in another dtype, or was computed from such KV."""
        self.listener: Callable[[bytes, bool], None] = lambda key, stored: None
        """Is told each key that enters the prefix cache, or leaves it."""

    @property
    def in_use(self) -> int:
        return self.total - len(self._idle)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def extend(
        self, table: list[int], tokens: int, spare: int = 0, shared: Sequence[int] = ()
    ) -> bool:
        """Grow a block table to hold `tokens` and leave `spare` blocks idle, or change nothing.

        It takes the `shared` blocks first, and then new ones.
        """
        needed = -(-tokens // self.block_size) - len(table) - len(shared)
        woken = sum(block in self._idle for block in shared)
        if needed + woken > 0 and needed + woken + spare > len(self._idle):
            return False
        table.extend(map(self._use, shared))
        table.extend(self._use(self._evict()) for _ in range(needed))
        return True

    def publish(self, key: bytes, block: int, converted: bool = False) -> None:
        """Enter a block in the prefix cache, unless another block has that key already."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key
            if converted:
                self.converted.add(block)
            self.listener(key, True)

    def release(self, table: list[int]) -> None:
        """Take back a table's blocks, and empty it so that they cannot be released twice."""
        # From the end, so that a prefix is evicted after the blocks that continue it.
        while table:
            block = table.pop()
            self._users[block] -= 1
            if not self._users[block]:
                self._idle[block] = None
                self._idle.move_to_end(block, last=block in self._key_of)

    def _use(self, block: int) -> int:
        self._idle.pop(block, None)
        self._users[block] += 1
        return block

    def _evict(self) -> int:
        """Return an empty block, or else the one that was used least recently."""
        block = next(iter(self._idle))
        if (key := self._key_of.pop(block, None)) is not None:
            del self._block_of[key]
            self.converted.discard(block)
            self.listener(key, False)
        return block


class Scheduler:
    """Continuous batching with chunked prefill, and preemption by recompute."""

    def __init__(self, pool: BlockPool, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self._pool = pool
        self._max_seqs, self._budget = max_num_seqs, max_num_batched_tokens
        self._waiting: deque[Request] = deque()
        self._active: list[Request] = []  # Oldest first.
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def retire(self, request: Request) -> None:
        """Compute no more of a request. It keeps its blocks, which a peer may be reading."""
        for queue in (self._active, self._waiting):
            if request in queue:
                queue.remove(request)

    def remove(self, request: Request) -> None:
        self.retire(request)
        self._pool.release(request.blocks)

    def admit(self) -> list[Request]:
        """Give waiting requests blocks for all their tokens, cached or new, in order of arrival."""
        admitted, size = [], self._pool.block_size
        while self._waiting:
            request = self._waiting[0]
            hits = self._pool.lookup(request.keys(size)[: request.reusable // size])
            if not self._allocate(request, hits):
                break
            request.cached = min(request.cached, request.computed)
            admitted.append(self._waiting.popleft())
        return admitted

    def fork(self, parent: Request, sibling: Request) -> tuple[int, int] | None:
        """Start a sibling on its parent's full blocks. Gives a partial block to copy, and where to.

        With no room it waits as if preempted, and will find those blocks in the prefix cache.
        """
        full, partial = divmod(parent.computed, self._pool.block_size)
        if not self._allocate(sibling, parent.blocks[:full]):
            self._waiting.appendleft(sibling)
            return None
        sibling.computed, sibling.converted = parent.computed, parent.converted
        return (parent.blocks[full], sibling.blocks[full]) if partial else None

    def hold(self, request: Request) -> None:
        """Give a request what is cached of its tokens, for an offer. It is never run.

        Converted KV is left out, since a reader would take it for this dtype's own.
        """
        cached = self._pool.lookup(request.keys(self._pool.block_size))
        hits = list(takewhile(lambda block: block not in self._pool.converted, cached))
        request.computed = len(hits) * self._pool.block_size
        self._pool.extend(request.blocks, request.computed, shared=hits)

    def schedule(self) -> list[Span]:
        """Return the next step. Decode tokens come first, so a long prompt stalls no stream."""
        # Preemption only removes requests that this loop has yet to reach.
        ready = [request for request in self._active if not request.paused and self._grow(request)]
        spans, budget = [], self._budget
        for request in sorted(ready, key=lambda request: request.pending > 1):
            if count := min(request.pending, budget):
                spans.append(Span(request, request.computed, request.computed + count))
                budget -= count
        return spans

    def advance(self, span: Span) -> None:
        """Record a computed span, and publish its full blocks and any pulled ones before them."""
        request, size = span.request, self._pool.block_size
        request.computed, request.layers_announced = span.stop, 0
        if (full := span.stop // size) > request.published:
            keys = request.keys(size)
            for index in range(request.published, full):
                self._pool.publish(keys[index], request.blocks[index], request.converted)
            request.published = full

    def _allocate(self, request: Request, shared: list[int]) -> bool:
        # Without room for the others to grow, a newcomer would be preempted straight away.
        spare = sum(other.sampling is not None for other in self._active)
        vacant = len(self._active) < self._max_seqs
        if not (vacant and self._pool.extend(request.blocks, len(request.tokens), spare, shared)):
            return False
        request.computed, request.published = len(shared) * self._pool.block_size, len(shared)
        request.converted = not self._pool.converted.isdisjoint(shared)
        self._active.append(request)
        return True

    def _grow(self, request: Request) -> bool:
        """Make room for the request's newest token, at the cost of younger requests if need be."""
        while not self._pool.extend(request.blocks, len(request.tokens)):
            younger = self._active[self._active.index(request) + 1 :]
            # A request that generates nothing is being offered: its blocks must not change.
            victims = [other for other in younger if other.sampling and not other.paused]
            if not victims:
                return False
            self._preempt(victims[-1])
        return True

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self._waiting.appendleft(request)
        self.preemptions += 1
