"""The gRPC clients of a worker and of a store, blocking and asyncio. Needs no torch."""

from kvtransfer.client.aio import AsyncWorkerClient
from kvtransfer.client.blocking import WorkerClient
from kvtransfer.client.store import AsyncStoreClient, StoreClient, StoreStats, TierStats
from kvtransfer.client.values import Handoff, Logprobs, Report, Sampling, Step, WorkerInfo

__all__ = [
    "AsyncStoreClient",
    "AsyncWorkerClient",
    "Handoff",
    "Logprobs",
    "Report",
    "Sampling",
    "Step",
    "StoreClient",
    "StoreStats",
    "TierStats",
    "WorkerClient",
    "WorkerInfo",
]
