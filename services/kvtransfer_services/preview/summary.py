"""Reads a deployment's shape, and sums up from the real plans which rank reads what from whom."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer.layout import KVLayout, Sharding
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.plan import Move, Planner

_DEFAULTS = {
    "tp": "1",
    "pp": "1",
    "dcp": "1",
    "interleave": "1",
    "block": "16",
    "order": "nhd",
    "dtype": "auto",
}
_MAX_RANKS = 1024


def layouts_of(checkpoint: Checkpoint, spec: str, flag: str) -> list[KVLayout]:
    """Return each rank's layout for a `spec` such as `tp=8,dcp=8,block=64` or `pp=20+21+20`."""
    try:
        values = _DEFAULTS | _pairs(spec)
        tp, dcp, interleave, block = (
            _number(key, values[key]) for key in ("tp", "dcp", "interleave", "block")
        )
        stages = tuple(_number("pp", size) for size in values["pp"].split("+"))
        sharding = Sharding(
            tp=tp, pp=stages if len(stages) > 1 else stages[0], dcp=dcp, interleave=interleave
        )
        if sharding.ranks > _MAX_RANKS:
            raise ConfigError(f"it has {sharding.ranks} ranks, and the limit is {_MAX_RANKS}")
        return [
            KVLayout.from_model(
                checkpoint,
                dtype=None if values["dtype"] == "auto" else values["dtype"],
                block_size=block,
                order=values["order"],
                sharding=sharding,
                rank=rank,
            )
            for rank in range(sharding.ranks)
        ]
    except UnsupportedModelError:
        raise
    except ConfigError as error:
        raise ConfigError(f"{flag} {spec}: {error}") from None


def _pairs(spec: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in filter(str.strip, spec.lower().split(",")):
        key, equals, value = (text.strip() for text in item.partition("="))
        if not (equals and value) or key not in _DEFAULTS:
            raise ConfigError(f"{item!r} is not key=value with a key from {', '.join(_DEFAULTS)}")
        if key in pairs:
            raise ConfigError(f"{key} is given twice")
        pairs[key] = value
    return pairs


def _number(key: str, text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 9 or not int(text):
        raise ConfigError(f"{key} is {text}; it must be a whole number, 1 or more")
    return int(text)


@dataclass(frozen=True)
class RankRead:
    """All that one destination rank takes from one source rank."""

    destination: int
    source: int
    layers: list[int]
    heads: list[int]
    tokens: int
    bytes: int
    """The size at the destination."""
    bytes_read: int
    """The size at the source, which is what crosses the link."""


def summarise(
    sources: Sequence[KVLayout], destinations: Sequence[KVLayout], tokens: int, allow_lossy: bool
) -> list[RankRead]:
    reads = []
    for rank, destination in enumerate(destinations):
        by_source = defaultdict[int, list[Move]](list)
        for move in Planner(sources, destination, allow_lossy=allow_lossy).plan(0, tokens):
            by_source[move.source].append(move)
        reads += [
            RankRead(
                rank,
                source,
                layers=sorted({layer for move in moves for layer in move.dst.layers.tolist()}),
                heads=sorted({head for move in moves for head in move.dst.heads}),
                tokens=max(move.runs.rows for move in moves),
                bytes=sum(move.dst.nbytes(move.runs) for move in moves),
                bytes_read=sum(move.nbytes for move in moves),
            )
            for source, moves in sorted(by_source.items())
        ]
    return reads


def traffic(reads: Sequence[RankRead], side: str) -> Counter[int]:
    """Return the bytes on the link of each "source" rank, or of each "destination" rank."""
    total = Counter[int]()
    for read in reads:
        total[getattr(read, side)] += read.bytes_read
    return total


def seconds(reads: Sequence[RankRead], gbit_per_s: float) -> float:
    """Return the transfer's time. Each rank has a link of its own, so the busiest one sets it."""
    loads = [*traffic(reads, "source").values(), *traffic(reads, "destination").values()]
    return max(loads, default=0) * 8 / (gbit_per_s * 1e9)
