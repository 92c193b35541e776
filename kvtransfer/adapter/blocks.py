"""Which of a scheduler's blocks hold which tokens, and which may be offered or cached."""

import math
import sys
from collections.abc import Mapping
from functools import partial

from kvtransfer.adapter.base import Request, SchedulerBlocks, Tables
from kvtransfer.layout import Group
from kvtransfer.plan.selection import ABSENT


class BlockTracker:
    """Reads block tables by the layout's groups, and keeps the engine's prefix cache exact."""

    def __init__(self, blocks: SchedulerBlocks, groups: Mapping[int, Group]) -> None:
        self._blocks, self._groups = blocks, groups
        self.states = [number for number, each in groups.items() if each.state]
        spans = {n: each.block_size * each.ranks for n, each in groups.items() if not each.state}
        self._grain = math.lcm(*spans.values())
        self._spans = spans or dict.fromkeys(self.states, sys.maxsize)
        """The tokens in a block of each group, over all the ranks that share its sequence. State
        goes with the attention beside it. Where there is none, any hit may be of converted KV."""
        self._converted: set[int] = set()
        """The blocks whose KV came in another dtype, or was computed from such KV."""

    def tables(self, request: Request, tokens: int) -> Tables:
        """Return the request's tables, for the pull or the step that ends at so many tokens."""
        blocks = self._blocks
        return [
            [blocks.state(request, n, tokens)] if n in self.states else blocks.table(request, n)
            for n in range(max(self._groups) + 1)
        ]

    def whole(self, tokens: int) -> int:
        """Return how many of so many tokens fill whole blocks in every group."""
        return tokens - tokens % self._grain

    def needed(self, tokens: int, tables: Tables) -> Tables:
        """Return the tables without the blocks that have left the window of the last token."""
        needed = list(tables)
        for number, passed in self._passed(tokens).items():
            needed[number] = [ABSENT] * passed + list(tables[number][passed:])
        return needed

    def can_offer(self, tokens: int, tables: Tables) -> bool:
        """Whether a cache hit is exact and whole. It has only the window of the token after it."""
        return self.is_whole(tokens, tables) and all(map(self._converted.isdisjoint, tables))

    def is_whole(self, tokens: int, tables: Tables) -> bool:
        """Whether the tables have every block that the last of so many tokens attends to."""
        return all(ABSENT not in tables[n][passed:] for n, passed in self._passed(tokens).items())

    def _passed(self, tokens: int) -> dict[int, int]:
        """Count each group's blocks before the first that the last token attends to."""
        first = {number: each.live(0, tokens - 1).start for number, each in self._groups.items()}
        return {number: first[number] // span for number, span in self._spans.items()}

    def hit_converted(self, request: Request, hit: int) -> bool:
        """Whether any of the request's first `hit` tokens may have converted KV."""
        table = partial(self._blocks.table, request)
        # A hit that ends inside a block is a copy, of a block that the table does not show.
        return bool(self._converted) and any(
            hit % span or not self._converted.isdisjoint(table(group, slice(hit // span)))
            for group, span in self._spans.items()
        )

    def mark_written(self, request: Request, start: int, converted: bool) -> None:
        """Note that a step or a pull writes the request's KV from token `start` on."""
        if converted or self._converted:
            mark = self._converted.update if converted else self._converted.difference_update
            for group, span in self._spans.items():
                mark(set(self._blocks.table(request, group, slice(start // span, None))) - {ABSENT})

    def uncache_partial_blocks(self, request: Request, pulled: range) -> None:
        """Keep the blocks before a pulled window out of the prefix cache.

        Only a window's live tokens move. The engine would cache the blocks before them as whole,
        and a shorter prompt's window would read the gap.
        """
        unfilled = set[int]()
        for number, span in self._spans.items():
            first = self._groups[number].live(pulled.start, pulled.stop).start
            part = slice(pulled.start // span, -(-first // span))
            unfilled.update(self._blocks.table(request, number, part))
        if unfilled := unfilled - {ABSENT}:
            self._blocks.uncache(request, pulled.stop, unfilled)
