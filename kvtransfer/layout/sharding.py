"""Which layers, heads and tokens each rank of a parallel engine holds."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from kvtransfer.errors import LayoutError

_HEAD_COUNTS = re.compile(r'(?:key_value_heads|kv_heads?)\w*": (\d+|\[)')


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """How an engine is split over ranks, which count stage by stage: `stage * tp + tp_rank`."""

    tp: int = 1
    pp: int | tuple[int, ...] = 1
    """The number of pipeline stages, or the number of layers in each."""
    dcp: int = 1
    """Each run of this many TP ranks holds the same heads and shares out their tokens."""
    interleave: int = 1

    def __post_init__(self) -> None:
        stages = (self.pp,) if isinstance(self.pp, int) else self.pp
        if min(self.tp, self.dcp, self.interleave, min(stages, default=0)) < 1:
            raise LayoutError(f"tp, pp, dcp and interleave must be 1 or more; got {self}")
        if self.tp % self.dcp:
            raise LayoutError(
                f"tp {self.tp} is not a multiple of dcp {self.dcp}; "
                "dcp subdivides the tp ranks, so choose a dcp that divides tp"
            )

    @property
    def ranks(self) -> int:
        return self.tp * (self.pp if isinstance(self.pp, int) else len(self.pp))

    def layers(self, rank: int, total: int) -> range:
        if not 0 <= rank < self.ranks:
            raise LayoutError(f"rank {rank} is not among the {self.ranks} ranks of {self}")
        if isinstance(self.pp, int):
            # As in vLLM, left-over layers go to the stages before the last, which has the LM head.
            even, extra = divmod(total, self.pp)
            sizes = [even + (1 <= self.pp - 1 - stage <= extra) for stage in range(self.pp)]
        else:
            sizes = list(self.pp)
        if sum(sizes) != total or 0 in sizes:
            raise LayoutError(
                f"pp {self.pp} does not fit {total} layers; "
                "every stage needs a layer, and every layer a stage"
            )
        bounds, stage = [0, *accumulate(sizes)], rank // self.tp
        return range(bounds[stage], bounds[stage + 1])

    def heads(self, rank: int, total: int, dcp: int) -> range:
        """Return a rank's heads. With more ranks than heads, neighbours hold the same head."""
        share, shares = rank % self.tp // dcp, self.tp // dcp
        start = share * total // shares
        return range(start, max(start + 1, (share + 1) * total // shares))

    def replica(self, rank: int, heads: int) -> tuple[int, int]:
        """A rank's place among those that hold the same heads and tokens, and their number."""
        mine = self.heads(rank, heads, self.dcp)
        peers = range(rank % self.dcp, self.tp, self.dcp)
        twins = [peer for peer in peers if self.heads(peer, heads, self.dcp) == mine]
        return twins.index(rank % self.tp), len(twins)


def local_heads(sharding: Sharding, rank: int, count: int, total: int | None) -> range | None:
    """Return which heads a rank's `count` are, or None if it has one and no `total` says whose."""
    if count > 1 or sharding.tp == 1:
        return range(rank * count, (rank + 1) * count)
    return sharding.heads(rank, total, dcp=1) if total and total <= sharding.tp else None


def has_only_kv_heads(config: Mapping[str, object], total: int) -> bool:
    """Whether nothing in a config hints that a layer has another number of KV heads."""
    return set(_HEAD_COUNTS.findall(json.dumps(config, default=str))) <= {str(total)}
