"""The caches that the transfer benchmark moves."""

from dataclasses import dataclass, field

from kvtransfer.layout import KVLayout, Part, Sharding

_MIN_POOL_TOKENS = 8192


@dataclass(frozen=True)
class Shape:
    """The source holds the whole cache, and the destination is one rank of `sharding`."""

    parts: tuple[Part, ...]
    block_size: int
    tokens: int = 4096
    sharding: Sharding = field(default_factory=Sharding)
    rank: int = 0

    @property
    def source(self) -> KVLayout:
        return KVLayout.from_parts("bench", self.parts, block_size=self.block_size)

    @property
    def destination(self) -> KVLayout:
        return KVLayout.from_parts(
            "bench", self.parts, block_size=self.block_size, sharding=self.sharding, rank=self.rank
        )

    def pool_blocks(self, layout: KVLayout) -> int:
        """Twice the request or more, so that neither pool stays in the processor's cache."""
        return layout.groups[0].blocks(max(2 * self.tokens, _MIN_POOL_TOKENS))


def _gqa(layers: int, heads: int) -> tuple[Part, ...]:
    return tuple(Part(i, name, heads, 128, "bfloat16") for i in range(layers) for name in "kv")


_MLA = tuple(Part(layer, "latent", 1, 576, "bfloat16") for layer in range(61))

SHAPES = {
    "mla64": Shape(_MLA, 64),
    "mla16": Shape(_MLA, 16),
    "gqa": Shape(_gqa(80, 2), 16),
    "reshard": Shape(_gqa(32, 8), 16, sharding=Sharding(tp=4), rank=1),
    "short": Shape(_MLA, 64, tokens=128),
    "dcp": Shape(_MLA, 64, tokens=16384, sharding=Sharding(tp=4, dcp=4), rank=1),
}
