"""The one form in which a store keeps a model's KV, whatever layout it came from.

A prompt is cut into spans of 256 tokens. A group that keeps every token has an entry for each span.
A window, a chunk or a state has entries only at the boundaries where an engine may resume, and all
those of one boundary are its checkpoint.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kvtransfer.errors import LayoutError
from kvtransfer.keys import Prompt, PromptLike, block_keys, root_key
from kvtransfer.layout.geometry import Group, KVLayout, Plane, Strides

ENTRY_TOKENS = 256
ROOT = bytes(32)
"""The parent of an entry that continues no other."""
_CHECKPOINT = b"KVTC" + bytes(4)
"""How the key of a checkpoint's entry begins, so that a tier can tell one by its name."""


class Entry(NamedTuple):
    """What a store keeps under one key: one group's KV for one span."""

    key: bytes
    parent: bytes = ROOT
    size: int = 0
    """In bytes. It is 0 if the caller gave only the key."""
    model: str = ""
    """The fingerprint, if it is known."""
    span: int = 0
    group: int = 0
    blocks: range = range(1)
    """Its places in the group's block table."""


def is_checkpoint(key: bytes) -> bool:
    return key.startswith(_CHECKPOINT)


def drops_tokens(group: Group) -> bool:
    """Whether an engine keeps only what its next token needs. Resuming then takes a checkpoint."""
    return bool(group.window or group.chunk or group.state)


@dataclass(frozen=True)
class EntryFormat:
    """The format of a model's entries. A block of `layout` is [layer][part][row][head][channel]."""

    layout: KVLayout
    """Each group has a tensor of its own, with the group's number."""

    @classmethod
    def of(cls, *ranks: KVLayout) -> "EntryFormat":
        """Derive it from layouts that cover the model."""
        whole: dict[tuple[int, str], tuple[Plane, Group]] = {}
        for layout in ranks:
            for plane in layout.planes:
                group = _stored_group(plane, layout.groups[plane.group])
                seen = whole.get(plane.key, (plane, group))[0].heads
                if plane.opaque and plane.heads != seen:
                    raise LayoutError(f"{plane} is opaque ({plane.opaque}), and TP divides it")
                heads = range(min(plane.heads.start, seen.start), max(plane.heads.stop, seen.stop))
                whole[plane.key] = replace(plane, heads=heads), group
        members: dict[Group, list[Plane]] = {}
        for _, (plane, group) in sorted(whole.items()):
            members.setdefault(group, []).append(plane)
        planes = []
        for number, (group, alike) in enumerate(members.items()):
            size, offset = group.block_size * sum(plane.row_bytes for plane in alike), 0
            for plane in alike:
                item = plane.itemsize
                strides = Strides(size, plane.row_bytes, plane.channels * item, item)
                place = {"tensor": number, "group": number, "offset": offset, "strides": strides}
                planes.append(replace(plane, **place))  # type: ignore[arg-type]
                offset += group.block_size * plane.row_bytes
        planes.sort(key=lambda plane: plane.key)
        return cls(KVLayout(ranks[0].model, tuple(members), tuple(planes)))

    @cached_property
    def has_checkpoints(self) -> bool:
        return any(map(drops_tokens, self.layout.groups))

    @cached_property
    def unwindowed(self) -> "EntryFormat | None":
        """The format of an engine that keeps the tokens which this one's windows and chunks drop.

        It has the same `keys`, and its entries serve this format's readers too.
        """
        layout = self.layout
        is_plain = all(group.compression == 1 and not group.state for group in layout.groups)
        if not (self.has_checkpoints and is_plain) or any(plane.opaque for plane in layout.planes):
            return None
        kept = (replace(group, window=None, chunk=None) for group in layout.groups)
        return EntryFormat.of(replace(layout, groups=tuple(kept)))

    @cached_property
    def block_bytes(self) -> list[int]:
        """The size of a block in each group."""
        return [planes[0].strides.block for planes in self.layout.tensors.values()]

    @cached_property
    def span_bytes(self) -> int:
        """The memory that the entries of one span may need, with the gaps that align them."""
        groups = zip(self.layout.groups, self.block_bytes, strict=True)
        gaps = sum(self.block_bytes) if len(self.block_bytes) > 1 else 0
        return gaps + sum(group.blocks(ENTRY_TOKENS) * size for group, size in groups)

    def keys(self, prompt: PromptLike) -> list[bytes]:
        """Return a key for each whole span. It covers the planes, so it fixes the bytes."""
        prompt = Prompt.of(prompt)
        root = root_key(self.layout.model, self._digest, prompt)
        return block_keys(root, prompt.tokens, ENTRY_TOKENS)

    def entries(self, keys: Sequence[bytes]) -> list[Entry]:
        """Return the entries of the groups that keep every token. Each continues the one before."""
        entries, parent = [], ROOT
        for span, key in enumerate(keys):
            for group in self._whole_groups:
                entries.append(self._entry(key, parent, span, group, span * ENTRY_TOKENS))
                parent = entries[-1].key
        return entries

    def checkpoint(self, keys: Sequence[bytes], spans: int) -> Iterator[Entry]:
        """Yield the other entries that an engine needs to resume after so many spans.

        Those that the fewest other boundaries share come first.
        """
        for number, group in enumerate(self.layout.groups):
            live = group.live(0, spans * ENTRY_TOKENS)
            if not (drops_tokens(group) and live):
                continue
            for span in range(spans - 1 if group.state else live.start // ENTRY_TOKENS, spans):
                key, first = keys[span], max(live.start, span * ENTRY_TOKENS)
                whole = self._whole_groups[-1:]
                parent = self._key(key, whole[0], span * ENTRY_TOKENS) if whole else ROOT
                yield self._entry(key, parent, span, number, first)

    def _entry(self, key: bytes, parent: bytes, span: int, number: int, first: int) -> Entry:
        """Describe a group's entry for the tokens of a span from `first` on."""
        group, stop = self.layout.groups[number], (span + 1) * ENTRY_TOKENS
        start = 0 if group.state else group.rows(first) // group.block_size
        blocks, key = range(start, group.blocks(stop)), self._key(key, number, first)
        size = len(blocks) * self.block_bytes[number]
        return Entry(key, parent, size, self.layout.model, span, number, blocks)

    def _key(self, key: bytes, group: int, first: int) -> bytes:
        if not self._paging:
            return key
        key = hashlib.sha256(b"%b%b %d %d" % (key, self._paging, group, first)).digest()
        return (_CHECKPOINT + key)[:32] if drops_tokens(self.layout.groups[group]) else key

    @cached_property
    def _whole_groups(self) -> list[int]:
        return [n for n, group in enumerate(self.layout.groups) if not drops_tokens(group)]

    @cached_property
    def _digest(self) -> str:
        planes = [
            [
                p.layer,
                p.part,
                p.dtype,
                p.heads.start,
                p.heads.stop,
                p.channels,
                float(p.scale).hex(),
            ]
            for p in self.layout.planes
        ]
        return hashlib.sha256(json.dumps(planes).encode()).hexdigest()

    @cached_property
    def _paging(self) -> bytes:
        """Hash what `_digest` leaves out. It is empty if each plane has a row for every token."""
        planes = self.layout.planes
        if self.layout.groups == (Group(ENTRY_TOKENS),) and not any(p.opaque for p in planes):
            return b""
        groups = ((self.layout.groups[plane.group], plane.opaque) for plane in planes)
        paging = [[g.block_size, g.window, g.chunk, g.state, g.compression, o] for g, o in groups]
        return hashlib.sha256(json.dumps(paging).encode()).digest()


def _stored_group(plane: Plane, group: Group) -> Group:
    """Return how entries page a plane.

    A window's block is one token, so that a block table says exactly which tokens an entry has.
    Opaque pages keep their size, since they move whole.
    """
    tokens = group.compression * (group.block_size if plane.opaque else 1)
    if plane.opaque and group.ranks > 1:
        raise LayoutError(f"{plane} is opaque ({plane.opaque}), and DCP divides it")
    if ENTRY_TOKENS % tokens:
        raise LayoutError(
            f"{plane} moves in pieces of {tokens} tokens, which do not divide an entry's "
            f"{ENTRY_TOKENS}"
        )
    rows = 1 if drops_tokens(group) else ENTRY_TOKENS // group.compression
    size = group.block_size if plane.opaque else rows
    return replace(group, block_size=size, interleave=1, ranks=1, rank=0)
