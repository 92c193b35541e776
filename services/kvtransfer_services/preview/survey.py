"""Who reads what from whom, summed up from the real plans."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvtransfer.layout import KVLayout
from kvtransfer.plan import Move, Planner


@dataclass(frozen=True)
class Read:
    """All that one destination rank takes from one source rank."""

    destination: int
    source: int
    layers: list[int]
    heads: list[int]
    tokens: int
    bytes: int
    """As the destination stores them."""
    bytes_read: int
    """As the source stores them, which is what crosses the link."""


def survey(
    sources: Sequence[KVLayout], destinations: Sequence[KVLayout], tokens: int, allow_lossy: bool
) -> list[Read]:
    reads = []
    for rank, destination in enumerate(destinations):
        by_source = defaultdict[int, list[Move]](list)
        for move in Planner(sources, destination, allow_lossy=allow_lossy).plan(0, tokens):
            by_source[move.source].append(move)
        reads += [_sum_up(rank, source, by_source[source]) for source in sorted(by_source)]
    return reads


def _sum_up(destination: int, source: int, moves: list[Move]) -> Read:
    return Read(
        destination,
        source,
        layers=sorted({layer for move in moves for layer in move.dst.layers.tolist()}),
        heads=sorted({head for move in moves for head in move.dst.heads}),
        tokens=max(move.runs.rows for move in moves),
        bytes=sum(move.dst.nbytes(move.runs) for move in moves),
        bytes_read=sum(move.nbytes for move in moves),
    )


def traffic(reads: Sequence[Read], side: str) -> Counter[int]:
    """Bytes on the link of each "source" rank, or of each "destination" rank."""
    total = Counter[int]()
    for read in reads:
        total[getattr(read, side)] += read.bytes_read
    return total


def seconds(reads: Sequence[Read], gbit_per_s: float) -> float:
    """With a link for each rank, the busiest one sets the time."""
    loads = [*traffic(reads, "source").values(), *traffic(reads, "destination").values()]
    return max(loads, default=0) * 8 / (gbit_per_s * 1e9)
