"""Decides who holds blocks and which tokens each step computes. Pure.

Nothing deadlocks, provided that each request fits the pool alone and that pauses and offers end:
the oldest request may take the blocks of any younger one, so it always gets to finish.
"""

from collections import deque
from itertools import takewhile

from kvtransfer_services.engine.blocks import BlockPool
from kvtransfer_services.engine.request import Request, Span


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
