"""The one form in which a store keeps a model's KV, whatever layout it came from."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property

from kvtransfer.errors import LayoutError
from kvtransfer.keys import Prompt, PromptLike, block_keys, root_key
from kvtransfer.layout.geometry import Group, KVLayout, Plane, Strides

ENTRY_TOKENS = 256


@dataclass(frozen=True)
class EntryFormat:
    """The format of a stored entry: a block of `layout`, [layer][part][token][head][channel]."""

    layout: KVLayout

    @classmethod
    def of(cls, *ranks: KVLayout) -> "EntryFormat":
        """Derive it from layouts that cover the model. An entry has every token, so no window."""
        whole: dict[tuple[int, str], Plane] = {}
        for layout in ranks:
            for plane in layout.planes:
                if layout.groups[plane.group].state:
                    raise LayoutError(
                        f"{plane} is recurrent state, which no run of tokens determines"
                    )
                if layout.groups[plane.group].compression > 1:
                    raise LayoutError(f"{plane} is compressed, and a store keeps a row per token")
                ours, seen = plane.heads, whole.get(plane.key, plane).heads
                heads = range(min(ours.start, seen.start), max(ours.stop, seen.stop))
                whole[plane.key] = plane if heads == ours else replace(plane, heads=heads)
        size = ENTRY_TOKENS * sum(plane.row_bytes for plane in whole.values())
        planes, offset = [], 0
        for _, plane in sorted(whole.items()):
            strides = Strides(
                size, plane.row_bytes, plane.channels * plane.itemsize, plane.itemsize
            )
            what = plane.layer, plane.part, plane.dtype, plane.heads, plane.channels
            planes.append(Plane(*what, 0, offset, strides, scale=plane.scale))
            offset += ENTRY_TOKENS * plane.row_bytes
        return cls(KVLayout(ranks[0].model, (Group(ENTRY_TOKENS),), tuple(planes)))

    @cached_property
    def entry_bytes(self) -> int:
        return self.layout.bytes_per_block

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

    def keys(self, prompt: PromptLike) -> list[bytes]:
        """Return a key for each whole entry. It covers the format, so it fixes the bytes."""
        prompt = Prompt.of(prompt)
        root = root_key(self.layout.model, self._digest, prompt)
        return block_keys(root, prompt.tokens, ENTRY_TOKENS)
