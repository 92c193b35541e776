"""The gRPC client of a worker, blocking and asyncio. Needs no torch."""

from kvtransfer.client.aio import AsyncWorkerClient
from kvtransfer.client.blocking import WorkerClient
from kvtransfer.client.values import Handoff, Logprobs, Report, Sampling, Step, WorkerInfo

__all__ = [
    "AsyncWorkerClient",
    "Handoff",
    "Logprobs",
    "Report",
    "Sampling",
    "Step",
    "WorkerClient",
    "WorkerInfo",
]
