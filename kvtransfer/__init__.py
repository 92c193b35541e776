"""Move paged KV caches between processes, from any layout to any layout.

docs/python.md says what is public. Each name is imported on first use, so that a program which
needs no tensors never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvtransfer import errors

if TYPE_CHECKING:
    from kvtransfer.cache import PagedCache
    from kvtransfer.client import (
        AsyncPrefill,
        AsyncStoreClient,
        AsyncWorkerClient,
        Handoff,
        Logprobs,
        Prefill,
        Report,
        Sampling,
        Step,
        StoreClient,
        StoreStats,
        TierStats,
        WorkerClient,
        WorkerInfo,
    )
    from kvtransfer.connector import Connector, Offer, Pull, Readers, Receipt
    from kvtransfer.keys import Prompt
    from kvtransfer.layout import Group, KVLayout, Part, Plane, Sharding, Strides
    from kvtransfer.rpc.ticket import Ticket
    from kvtransfer.rpc.trust import Trust

__all__ = [
    "AsyncPrefill",
    "AsyncStoreClient",
    "AsyncWorkerClient",
    "Connector",
    "Group",
    "Handoff",
    "KVLayout",
    "Logprobs",
    "Offer",
    "PagedCache",
    "Part",
    "Plane",
    "Prefill",
    "Prompt",
    "Pull",
    "Readers",
    "Receipt",
    "Report",
    "Sampling",
    "Sharding",
    "Step",
    "StoreClient",
    "StoreStats",
    "Strides",
    "Ticket",
    "TierStats",
    "Trust",
    "WorkerClient",
    "WorkerInfo",
    "errors",
]

_LIGHTEST_FIRST = ("keys", "rpc.trust", "layout", "rpc.ticket", "client", "cache", "connector")


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in _LIGHTEST_FIRST:
            module = import_module(f"kvtransfer.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'kvtransfer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
