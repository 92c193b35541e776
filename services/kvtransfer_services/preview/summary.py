"""Reads a deployment's shape, and sums up from the real plans which rank reads what from whom."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from kvtransfer import ConfigError, KVLayout, Sharding, UnsupportedModelError
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.model.quantisation import served_dtype
from kvtransfer.plan import Move, Planner
from kvtransfer_services.preview.caches import uneven_heads

Read = dict[str, Any]
"""All that one destination rank takes from one source rank."""

_KEYS = "tp", "pp", "dcp", "interleave", "block", "order", "dtype"
_MAX_RANKS = 1024


class Deployment(NamedTuple):
    ranks: list[KVLayout]
    warnings: list[str]


def deployment_of(checkpoint: Checkpoint, spec: str, flag: str) -> Deployment:
    """Return each rank's layout for a `spec` such as `tp=8,dcp=8,block=64` or `pp=20+21+20`."""
    warnings = []
    try:
        given = _parse(spec)
        options = {"block_size": given.pop("block", 16), "order": given.pop("order", "nhd")}
        if (dtype := given.pop("dtype", "auto")) == "auto":
            try:
                dtype = served_dtype(checkpoint)
            except UnsupportedModelError as error:
                dtype = checkpoint.dtype
                warnings.append(f"{flag} is counted in {dtype}, since {error}")
        options |= {"dtype": dtype, "served": True}
        options["sharding"] = sharding = Sharding(**given)
        if (ranks := sharding.ranks) > _MAX_RANKS:
            raise ConfigError(f"it has {ranks} ranks, and the limit is {_MAX_RANKS}")
        layouts = [KVLayout.from_model(checkpoint, rank=rank, **options) for rank in range(ranks)]
    except UnsupportedModelError:
        raise
    except ConfigError as error:
        raise ConfigError(f"{flag} {spec}: {error}") from None
    if heads := " or its ".join(dict.fromkeys(uneven_heads(checkpoint, sharding))):
        why = f"tp {sharding.tp} does not divide the model's {heads}"
        warnings.append(f"no engine runs {flag} {spec}, since {why}")
    return Deployment(layouts, warnings)


def _parse(spec: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for item in filter(str.strip, spec.lower().split(",")):
        key, _, value = (text.strip() for text in item.partition("="))
        if not value or key not in _KEYS:
            raise ConfigError(f"{item!r} is not key=value with a key from {', '.join(_KEYS)}")
        if key in given:
            raise ConfigError(f"{key} is given twice")
        if key == "pp" and "+" in value:
            given[key] = tuple(_number(key, size) for size in value.split("+"))
        else:
            given[key] = value if key in ("order", "dtype") else _number(key, value)
    return given


def _number(key: str, text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 9 or not int(text):
        raise ConfigError(f"{key} is {text}; it must be a whole number, 1 or more")
    return int(text)


def summarise(
    sources: Sequence[KVLayout], destinations: Sequence[KVLayout], tokens: int, allow_lossy: bool
) -> list[Read]:
    reads = []
    for rank, destination in enumerate(destinations):
        by_source = defaultdict[int, list[Move]](list)
        for move in Planner(sources, destination, allow_lossy=allow_lossy).plan(0, tokens):
            by_source[move.source].append(move)
        reads += [
            {
                "destination": rank,
                "source": source,
                "layers": sorted({layer for move in moves for layer in move.dst.layers.tolist()}),
                "heads": _heads(moves),
                "tokens": max(move.runs.rows for move in moves),
                "bytes": sum(move.dst.nbytes(move.runs) for move in moves),  # At the destination.
                "bytes_read": sum(move.nbytes for move in moves),  # At the source, and on the link.
            }
            for source, moves in sorted(by_source.items())
        ]
    return reads


def _heads(moves: Sequence[Move]) -> list[int]:
    """Return the KV heads. Those of recurrent state count only where nothing else is read."""
    attention = [move for move in moves if not move.dst.group.state]
    return sorted({head for move in attention or moves for head in move.dst.heads})


def totals(reads: Sequence[Read], gbit_per_s: float) -> dict[str, float]:
    """Add up bytes and time. Each rank has a link of its own, so the busiest one sets the time."""
    loads = [*_traffic(reads, "source").values(), *_traffic(reads, "destination").values()]
    sizes = {key: sum(read[key] for read in reads) for key in ("bytes", "bytes_read")}
    return sizes | {"seconds": max(loads, default=0) * 8 / (gbit_per_s * 1e9)}


def _traffic(reads: Sequence[Read], side: str) -> Counter[int]:
    """Return the bytes on the link of each "source" rank, or of each "destination" rank."""
    total = Counter[int]()
    for read in reads:
        total[read[side]] += read["bytes_read"]
    return total


def show(caches: Sequence[dict[str, Any]], reads: Sequence[Read]) -> None:
    kinds = Table("Cache", "Layers", "Dtype", "Rows moved", box=box.SIMPLE_HEAD, show_edge=False)
    for cache in caches:
        dtypes = ", ".join(cache["dtypes"])
        kinds.add_row(cache["kind"], str(len(cache["layers"])), dtypes, f"{cache['rows']:,}")
    headings = "Decode", "Reads prefill", "Layers", "Heads", "Tokens", "Bytes", "In all"
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    received = _traffic(reads, "destination")
    for rank, own in groupby(reads, lambda read: read["destination"]):
        first = [str(rank), decimal(received[rank])]
        for (_, heads, tokens), group in groupby(own, _likeness):
            alike = list(group)
            layers = sorted({layer for read in alike for layer in read["layers"]})
            how = " in turn" if layers != alike[0]["layers"] else ""
            ranks = _ranges([read["source"] for read in alike]) + how
            size = decimal(sum(read["bytes_read"] for read in alike))
            count = tokens if how else sum(read["tokens"] for read in alike)
            cells = ranks, _ranges(layers), _ranges(heads), f"{count:,}", size
            table.add_row(first[0], *cells, first[1])
            first = ["", ""]
    senders = Table("Prefill", "Each sends", box=box.SIMPLE_HEAD, show_edge=False)
    sent = _traffic(reads, "source")
    for size, alike_ranks in groupby(sorted(sent), lambda rank: decimal(sent[rank])):
        senders.add_row(_ranges(list(alike_ranks)), size)
    Console().print(kinds, "", table, "", senders, "")


def _likeness(read: Read) -> tuple[list[int], list[int], int]:
    """Return what the reads of one row share. Replicas, which take layers in turn, share a row."""
    spread = any(b - a > 1 for a, b in pairwise(read["layers"]))
    return [] if spread else read["layers"], read["heads"], read["tokens"]


def _ranges(numbers: list[int]) -> str:
    """Abbreviate sorted numbers, as in "0-7" or "1, 5, ... 57"."""
    steps = {b - a for a, b in pairwise(numbers)}
    if len(steps) == 1 and steps != {1} and len(numbers) > 3:
        return f"{numbers[0]}, {numbers[1]}, ... {numbers[-1]}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{texts[0]}, {texts[1]}, ... {texts[-1]}" if len(texts) > 4 else ", ".join(texts)
