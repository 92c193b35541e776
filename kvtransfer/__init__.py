"""Move paged KV caches between processes, from any layout to any layout.

docs/python.md says what is public. Each name is imported on first use, so that a program which
needs no tensors never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvtransfer import errors as errors

if TYPE_CHECKING:
    from kvtransfer.cache import *
    from kvtransfer.client.store import *
    from kvtransfer.client.values import *
    from kvtransfer.client.worker import *
    from kvtransfer.connector import *
    from kvtransfer.errors import *
    from kvtransfer.keys import Prompt as Prompt
    from kvtransfer.layout import *
    from kvtransfer.rpc.ticket import Ticket as Ticket
    from kvtransfer.rpc.trust import Trust as Trust

_PUBLIC = {
    "cache": ["PagedCache"],
    "client.store": ["AsyncStoreClient", "StoreClient", "StoreStats", "TierStats"],
    "client.values": ["Handoff", "Logprobs", "Report", "Sampling", "Step", "WorkerInfo"],
    "client.worker": ["AsyncPrefill", "AsyncWorkerClient", "Prefill", "WorkerClient"],
    "connector": ["Connector", "Offer", "Pull", "Readers", "Receipt"],
    "errors": [name for name in dir(errors) if name.endswith("Error")],
    "keys": ["Prompt"],
    "layout": ["Group", "KVLayout", "Part", "Plane", "Sharding", "Strides"],
    "rpc.ticket": ["Ticket"],
    "rpc.trust": ["Trust"],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(["errors", *_MODULES])


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'kvtransfer' has no attribute {name!r}")
    return getattr(import_module(f"kvtransfer.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
