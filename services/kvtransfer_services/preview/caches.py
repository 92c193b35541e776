"""Says what a deployment caches, and whether an engine can run its shape."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from kvtransfer import Group, KVLayout, Plane, Sharding
from kvtransfer.model.checkpoint import Checkpoint
from kvtransfer.model.families import parts_of, size_of


def caches_of(ranks: Sequence[KVLayout], tokens: int) -> list[dict[str, Any]]:
    """Return each kind of cache, with the rows of it that a prompt of `tokens` tokens moves."""
    planes = defaultdict[int, list[Plane]](list)
    for layout in ranks:
        for plane in layout.planes:
            planes[plane.group].append(plane)
    return [
        {
            "kind": _kind(group),
            "layers": sorted({plane.layer for plane in planes[number]}),
            "dtypes": list(dict.fromkeys(plane.dtype for plane in planes[number])),
            "rows": len(group.live(0, tokens)) // group.compression,
        }
        for number, group in enumerate(ranks[0].groups)
    ]


def _kind(group: Group) -> str:
    if group.window:
        return f"window of {group.window:,}"
    if group.chunk:
        return f"chunks of {group.chunk:,}"
    if group.compression > 1:
        return f"compressed by {group.compression:,}"
    return "recurrent state" if group.state else "full"


def uneven_heads(checkpoint: Checkpoint, sharding: Sharding) -> Iterator[str]:
    """Name the heads that no engine can share out so. A layout can, so this only warns."""
    tp, queries = sharding.tp, size_of(checkpoint.config)[1]
    if queries and queries % tp:
        yield f"{queries} attention heads"
    for part in parts_of(checkpoint.config, "float32"):
        copied = tp % part.heads == 0 and part.name != "recurrent"  # Few heads, on several ranks.
        if part.heads % tp and not copied:
            yield f"{part.heads} {'heads of recurrent state' if part.state else 'KV heads'}"
