"""The contract of a tier below memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass
class Tally:
    """A tier's running counts, which a client sees as TierStats."""

    entries: int = 0
    bytes: int = 0
    limit_bytes: int = 0
    hits: int = 0
    errors: int = 0


class Tier(Protocol):
    """Safe to share among threads. A failure is a miss, which it logs and counts.

    No method writes to `payload` after it has returned.
    """

    name: str
    stats: Tally

    def extend(self, keys: Sequence[bytes], known: int) -> int:
        """How many of the keys can be had in a row, given that faster tiers have `known`."""

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        """Whether `payload` now holds the entry, checked."""

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool: ...

    def delete(self, keys: Sequence[bytes]) -> None:
        """Raises if they may still be there."""

    def close(self) -> None: ...
