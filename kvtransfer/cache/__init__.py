"""The memory that a layout describes."""

from kvtransfer.cache.paged import PagedCache

__all__ = ["PagedCache"]
