"""The contract of a tier below memory."""

from collections.abc import Sequence
from typing import Protocol

from kvtransfer.client import TierStats


class Tier(Protocol):
    """Safe to share among threads. A failure is a miss, which it logs and counts.

    No method writes to `payload` after it has returned.
    """

    name: str
    stats: TierStats

    def extend(self, keys: Sequence[bytes], known: int) -> int:
        """How many of the keys can be had in a row, given that faster tiers have `known`."""

    def read(self, key: bytes, parent: bytes, payload: memoryview) -> bool:
        """Whether `payload` now holds the entry, checked."""

    def write(self, key: bytes, parent: bytes, payload: memoryview) -> bool: ...

    def delete(self, keys: Sequence[bytes]) -> None:
        """Raises if they may still be there."""

    def close(self) -> None: ...
