"""The gRPC clients of a worker and of a store, blocking and asyncio. Needs no torch."""

from kvtransfer.client.aio import AsyncPrefill, AsyncWorkerClient
from kvtransfer.client.blocking import Prefill, WorkerClient
from kvtransfer.client.store import AsyncStoreClient, StoreClient, StoreStats, TierStats
from kvtransfer.client.values import Handoff, Logprobs, Report, Sampling, Step, WorkerInfo

__all__ = [
    "AsyncPrefill",
    "AsyncStoreClient",
    "AsyncWorkerClient",
    "Handoff",
    "Logprobs",
    "Prefill",
    "Report",
    "Sampling",
    "Step",
    "StoreClient",
    "StoreStats",
    "TierStats",
    "WorkerClient",
    "WorkerInfo",
]
