"""The gRPC clients of a worker and of a store, blocking and asyncio. Needs no torch."""

from kvtransfer.client.store import AsyncStoreClient, StoreClient, StoreStats, TierStats
from kvtransfer.client.values import Handoff, Logprobs, Report, Sampling, Step, WorkerInfo
from kvtransfer.client.worker import AsyncPrefill, AsyncWorkerClient, Prefill, WorkerClient
