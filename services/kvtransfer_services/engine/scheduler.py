"""Decides who holds blocks and which tokens each step computes. Pure.

Nothing deadlocks, provided that each request fits the pool alone and that pauses and offers end:
the oldest request may take the blocks of any younger one, so it always gets to finish.
"""

from collections import deque

from kvtransfer_services.engine.blocks import BlockPool
from kvtransfer_services.engine.request import Request, Span


class Scheduler:
    def __init__(self, pool: BlockPool, max_num_seqs: int, max_num_batched_tokens: int) -> None:
        self._pool = pool
        self._seats, self._budget = max_num_seqs, max_num_batched_tokens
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
        admitted = []
        while self._waiting and len(self._active) < self._seats:
            request = self._waiting[0]
            # Without room for the others to grow, a newcomer would be preempted straight away.
            spare = sum(other.sampling is not None for other in self._active)
            size = self._pool.block_size
            hits = self._pool.lookup(request.keys(size)[: request.reusable // size])
            if not self._pool.extend(request.blocks, len(request.tokens), spare, hits):
                break
            request.computed = request.cached = len(hits) * size
            request.published = len(hits)
            self._active.append(self._waiting.popleft())
            admitted.append(request)
        return admitted

    def schedule(self) -> list[Span]:
        """The next step. Decode tokens come first, so that a long prompt stalls no stream."""
        # Preemption only removes requests that this loop has yet to reach.
        ready = [request for request in self._active if not request.paused and self._grow(request)]
        spans, budget = [], self._budget
        for request in sorted(ready, key=lambda request: request.pending > 1):
            if count := min(request.pending, budget):
                spans.append(Span(request, request.computed, request.computed + count))
                budget -= count
        return spans

    def advance(self, span: Span) -> None:
        """A span was computed. Its success also vouches for any KV that was pulled before it."""
        request, size = span.request, self._pool.block_size
        request.computed, request.layers_announced = span.stop, 0
        if (full := span.stop // size) > request.published:
            keys = request.keys(size)
            for index in range(request.published, full):
                self._pool.publish(keys[index], request.blocks[index])
            request.published = full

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
