"""From the source ranks' layouts and one destination rank's, derive what to copy.

The destination's wants are cut into disjoint pieces, by plane, then by heads, then by the source
rank that a token falls to. Each piece is given exactly one source, or the pair is refused. That
is the proof that every wanted cell is written exactly once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import NamedTuple

from kvtransfer.errors import IncompatibleLayoutsError
from kvtransfer.layout import Group, KVLayout, Plane
from kvtransfer.model.dtypes import DS_MLA_BYTES, DS_MLA_LATENT, DS_MLA_ROPE
from kvtransfer.model.fingerprint import DRAFTER, mismatch
from kvtransfer.plan.runs import Runs, cut, whole_pages
from kvtransfer.plan.selection import Selection, likeness
from kvtransfer.plan.watermark import EVERY_LAYER

_PLANES_PER_CHUNK = 8
MAX_PLANES, MAX_RUNS = 1 << 12, 1 << 14
"""The most in one chunk or tile, so that a request for it stays small."""
# The dtypes that each dtype converts to without loss.
_LOSSLESS = {
    "bfloat16": {"float32"},
    "float16": {"float32"},
    "float8_e4m3fn": {"bfloat16", "float32"},
    "float8_e5m2": {"bfloat16", "float32"},
    "fp8_ds_mla": {"bfloat16", "float32"},
}


@dataclass(frozen=True, eq=False)
class Move:
    """Some runs of tokens, from a selection on one source rank to one on the destination."""

    source: int
    src: Selection
    dst: Selection
    converts: bool
    runs: Runs

    @property
    def nbytes(self) -> int:
        """The bytes read from the source."""
        return self.src.nbytes(self.runs)

    def chunks(self, limit: int) -> Iterator["Move"]:
        """Split the move into parts of at most `limit` bytes on either side, or of one row."""
        rows = max(limit // max(self.src.row.nbytes, self.dst.row.nbytes), 1)
        few = len(self.src) <= MAX_PLANES and len(self.runs) <= MAX_RUNS
        if few and len(self.src) * self.runs.rows <= rows:
            yield self
            return
        # Several planes to a chunk fill it evenly, and share one short list of runs.
        share = max(rows // min(len(self.src), _PLANES_PER_CHUNK), 1)
        if len(self.runs) > MAX_RUNS:
            share = min(share, MAX_RUNS)
        parts = self.runs.split(share, self.dst.group)
        step = min(rows // parts[0].rows, MAX_PLANES)
        for first in range(0, len(self.src), step):
            src, dst = self.src[first : first + step], self.dst[first : first + step]
            for runs in parts:
                yield Move(self.source, src, dst, self.converts, runs)


class _Holder(NamedTuple):
    """A source rank's plane, which may supply one of the destination's."""

    source: int
    position: int
    plane: Plane
    group: Group


class _Route(NamedTuple):
    """A move without its tokens."""

    source: int
    src: Selection
    dst: Selection
    converts: bool

    def within(self, layers: range) -> "_Route":
        if layers == EVERY_LAYER:
            return self
        keep = ((self.src.layers >= layers.start) & (self.src.layers < layers.stop)).nonzero()[0]
        return self._replace(src=self.src[keep], dst=self.dst[keep])


class Planner:
    """Plans the pulls from some source ranks. It matches the layouts once, so a plan is cheap."""

    def __init__(
        self, sources: Sequence[KVLayout], destination: KVLayout, *, allow_lossy: bool = False
    ) -> None:
        holders: dict[tuple[int, str], list[_Holder]] = defaultdict(list)
        for source, layout in enumerate(sources):
            if layout.model != destination.model:
                raise mismatch(layout.model, destination.model, layout.config, destination.config)
            for position, plane in enumerate(layout.planes):
                group = layout.groups[plane.group]
                holders[plane.key].append(_Holder(source, position, plane, group))

        # Replicas take turns by these, since a hybrid may have a part in only every fourth layer.
        counters: dict[str, Iterator[int]] = defaultdict(count)
        turns = {key: next(counters[key[1]]) for key in sorted(holders)}

        pairs: dict[tuple[int, range, bool, Hashable], list[tuple[int, int]]] = defaultdict(list)
        for position, plane in enumerate(destination.planes):
            if not holders[plane.key]:
                raise _missing(plane, sources, destination)
            for heads, holder in _cover(destination, plane, holders[plane.key], turns[plane.key]):
                converts = needs_conversion(holder.plane, plane, allow_lossy)
                alike = likeness(holder.plane), likeness(plane)
                pairs[holder.source, heads, converts, alike].append((holder.position, position))

        self.converts = any(converts for _, _, converts, _ in pairs)
        # Routes between the same kinds of group share their runs.
        self._routes: dict[tuple[Group, Group, bool], list[_Route]] = defaultdict(list)
        for (source, heads, converts, _), members in pairs.items():
            src = Selection.of(sources[source], [theirs for theirs, _ in members], heads)
            dst = Selection.of(destination, [ours for _, ours in members], heads)
            kinds = replace(src.group, rank=0), dst.group, bool(dst.like.opaque)
            self._routes[kinds].append(_Route(source, src, dst, converts))

    def plan(
        self, start: int, stop: int, part: range | None = None, layers: range = EVERY_LAYER
    ) -> list[Move]:
        """The moves for tokens [start, stop), or for the part of them and the layers now ready."""
        part = range(start, stop) if part is None else part
        moves = []
        for (src, dst, opaque), routes in self._routes.items():
            tokens = dst.live(start, stop)
            if not dst.state:
                tokens = range(max(tokens.start, part.start), min(tokens.stop, part.stop))
            elif part.stop < stop:
                continue
            by_rank = whole_pages(tokens, dst) if opaque else cut(tokens, src, dst)
            for route in routes:
                runs = by_rank.get(route.src.group.rank)
                if runs and (ready := route.within(layers)).src:
                    moves.append(Move(*ready, runs))
        return moves


def _missing(
    plane: Plane, sources: Sequence[KVLayout], destination: KVLayout
) -> IncompatibleLayoutsError:
    for held in (each for source in sources for each in source.planes):
        if held.layer == plane.layer and held.opaque != plane.opaque:
            theirs, ours = (each.opaque or each.dtype for each in (held, plane))
            return IncompatibleLayoutsError(
                f"layer {plane.layer} is {theirs} at the source and {ours} at the destination, and "
                "opaque pages move only to their like; use one backend and dtype on both sides"
            )
    fix, drafter = "the ticket must cover every pipeline stage", destination.config.get(DRAFTER)
    if drafter and all(source.config.get(DRAFTER) != drafter for source in sources):
        fix = f"the destination has the drafter {drafter}, so give the source the same one"
    return IncompatibleLayoutsError(f"no source rank holds {plane}; {fix}")


def _cover(
    destination: KVLayout, plane: Plane, holders: list[_Holder], turn: int
) -> Iterator[tuple[range, _Holder]]:
    """One holder for each run of the plane's heads and each rank of the source's interleave."""
    group, theirs, wanted = destination.groups[plane.group], holders[0].group, plane.heads
    for holder in holders:
        _check_pair(holder, theirs, plane, group)
    edges = {edge for h in holders for edge in (h.plane.heads.start, h.plane.heads.stop)}
    inside = sorted(edge for edge in edges if wanted.start < edge < wanted.stop)
    for first, last in pairwise([wanted.start, *inside, wanted.stop]):
        heads = range(first, last)
        for rank in _needed_ranks(theirs, group):
            replicas = [h for h in holders if first in h.plane.heads and h.group.rank == rank]
            if not replicas:
                share = f" for DCP rank {rank}" if theirs.ranks > 1 else ""
                raise IncompatibleLayoutsError(
                    f"no source rank holds head {first} of {plane}{share}; "
                    "the ticket must cover every rank"
                )
            # Share n replicas evenly among m readers, layer by layer; one to one where n == m.
            place = destination.replica * len(replicas) + turn % len(replicas)
            holder = replicas[place // destination.replicas]
            if plane.opaque and not heads == wanted == holder.plane.heads:
                raise IncompatibleLayoutsError(
                    f"{plane} is opaque, so heads {holder.plane.heads} cannot be cut to {wanted}; "
                    "use the same tp on both sides"
                )
            yield heads, holder


def _needed_ranks(src: Group, dst: Group) -> Sequence[int]:
    same = (src.ranks, src.interleave) == (dst.ranks, dst.interleave)
    return [dst.rank] if same else range(src.ranks)


def _check_pair(holder: _Holder, first: Group, plane: Plane, dst: Group) -> None:
    src = holder.group
    if replace(src, rank=0) != replace(first, rank=0):
        raise IncompatibleLayoutsError(
            f"the source ranks disagree on how {plane} is paged: {first} and {src}"
        )
    if src.state != dst.state:
        raise IncompatibleLayoutsError(f"{plane} is recurrent state on one side only")
    if src.window is not None and (dst.window is None or dst.window > src.window):
        raise IncompatibleLayoutsError(
            f"the source keeps a window of {src.window} tokens of {plane}, "
            f"but the destination needs {dst.window or 'all'}; declare the same window"
        )
    if src.chunk is not None and (dst.chunk is None or src.chunk % dst.chunk):
        raise IncompatibleLayoutsError(
            f"the source keeps the last chunk of {src.chunk} tokens of {plane}, "
            f"but the destination has {dst.chunk or 'no chunks'}; declare the same chunk"
        )
    if src.compression != dst.compression:
        raise IncompatibleLayoutsError(
            f"a row of {plane} sums up {src.compression} tokens at the source and "
            f"{dst.compression} at the destination; declare the same compression"
        )
    if not (holder.plane.opaque or plane.opaque):
        return
    for name, theirs, ours in [
        ("page order", holder.plane.opaque or "plain", plane.opaque or "plain"),
        ("block_size", src.block_size, dst.block_size),
        ("dcp", src.ranks, dst.ranks),
        ("interleave", src.interleave, dst.interleave),
    ]:
        if theirs != ours:
            raise IncompatibleLayoutsError(
                f"{plane} is opaque and moves only between equal geometries, but its {name} is "
                f"{theirs} at the source and {ours} at the destination"
            )


def values_per_head(plane: Plane) -> int:
    """Real values per head and token."""
    packed = (plane.dtype, plane.channels) == ("fp8_ds_mla", DS_MLA_BYTES)
    return DS_MLA_LATENT + DS_MLA_ROPE if packed else plane.channels


def needs_conversion(src: Plane, dst: Plane, allow_lossy: bool) -> bool:
    """Whether the encodings differ. Raise if that is impossible, or a loss that is not allowed."""
    raw = _is_raw(src) or _is_raw(dst)
    theirs, ours = values_per_head(src), values_per_head(dst)
    if theirs != ours and not (raw and src.dtype != dst.dtype):
        raise IncompatibleLayoutsError(
            f"{dst} has {theirs} values per head at the source and {ours} at the "
            "destination; describe the same model on both sides"
        )
    if (src.dtype, src.scale, src.channels) == (dst.dtype, dst.scale, dst.channels):
        return False
    change = f"{dst} is {_describe(src)} at the source and {_describe(dst)} at the destination"
    if raw:
        raise IncompatibleLayoutsError(f"{change}, and its bytes cannot be converted")
    if not allow_lossy and not (dst.dtype in _LOSSLESS.get(src.dtype, ()) and dst.scale == 1):
        raise IncompatibleLayoutsError(
            f"{change}, and converting loses precision; use one dtype on both sides, "
            "or accept the loss with --allow-lossy (allow_lossy=True in Python)"
        )
    return True


def _is_raw(plane: Plane) -> bool:
    misshapen = plane.dtype == "fp8_ds_mla" and plane.channels != DS_MLA_BYTES
    return bool(plane.opaque) or plane.dtype == "uint8" or misshapen


def _describe(plane: Plane) -> str:
    return plane.dtype if plane.scale == 1 else f"{plane.dtype} with scale {plane.scale:g}"
