"""Sends a request that needs no hand-off to one worker, and finds a stored response's worker."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from fastapi.responses import Response

from kvtransfer import KVTransferError, PeerUnavailableError
from kvtransfer_services.router.backends.base import Attempt, EngineBackend, WorkerRequest
from kvtransfer_services.router.backends.servers.client import client_of
from kvtransfer_services.router.backends.servers.request import without_peers
from kvtransfer_services.router.fleet.fleet import Fleet
from kvtransfer_services.router.fleet.worker import RemoteWorker, Reservation
from kvtransfer_services.router.http.paths import RESPONSES
from kvtransfer_services.router.http.responses import Emit, WorkerRefusedError, dump_json

_TAG_LENGTH = 12


class PlainRequest(NamedTuple):
    """A request that goes to a worker as it is. Without a body it is a GET."""

    path: str
    body: bytes | None
    headers: Mapping[str, str]


async def forward(worker: RemoteWorker, request: PlainRequest, emit: Emit) -> None:
    async with client_of(worker).send(*request) as reply:
        if reply.is_stream:
            async for blocks in reply.events():
                await emit(b"\n".join(map(_line_without_peers, blocks.split(b"\n"))))
        else:
            body, kind = _without_peers(await reply.checked()), reply.headers.get("content-type")
            await emit(Response(body, media_type=kind))


async def forward_to_any(
    workers: Iterable[RemoteWorker], request: PlainRequest, emit: Emit
) -> None:
    """Try workers until one answers. The request must be safe to repeat, and its answer whole."""
    failure: KVTransferError = PeerUnavailableError("no decode worker is ready")
    for worker in (each for each in workers if each.state != "gone"):
        try:
            with Reservation(worker, requests=0):
                return await forward(worker, request, emit)
        except KVTransferError as error:
            failure = error
    raise failure


@dataclass
class ForwardBackend(EngineBackend[None]):
    """Takes a request through the queue to one decode worker, which computes all of it."""

    request: WorkerRequest
    plain: PlainRequest
    emit: Emit

    def can_split(self, attempt: Attempt) -> bool:
        return False

    def can_prefill(self, attempt: Attempt, worker: RemoteWorker) -> bool:
        return False

    async def prefill(self, attempt: Attempt, load: Reservation, cached: int) -> None:
        raise AssertionError("no worker can prefill it")

    async def decode(self, attempt: Attempt, offer: None) -> None:
        async def emit(part: Response | bytes) -> None:
            attempt.has_output = True
            await self.emit(part)

        await forward(attempt.decode.worker, self.plain, emit)

    def remainder(self) -> None:
        """Return None, since an answer that has begun cannot move to another worker."""


def _without_peers(data: bytes) -> bytes:
    def cleaned(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(cleaned, value)]
        if isinstance(value, dict):
            return {name: cleaned(each) for name, each in without_peers(value).items()}
        return value

    with suppress(ValueError):  # It may be text, or an embedding's bytes.
        if b'_transfer_params"' in data:
            return dump_json(cleaned(json.loads(data)))
    return data


def _line_without_peers(line: bytes) -> bytes:
    return b"data: " + _without_peers(line[5:].strip()) if line.startswith(b"data:") else line


# A stored response lives in the memory of one worker's API. Its id names that worker, so every
# router finds it, and none has to remember it.


def _tag(worker: RemoteWorker) -> str:
    assert worker.info
    return hashlib.sha256(worker.info.incarnation.encode()).hexdigest()[:_TAG_LENGTH]


def new_response_id(worker: RemoteWorker) -> str:
    return f"resp_{_tag(worker)}{secrets.token_hex(16)}"


def response_path(response_id: str) -> str:
    """Return a response's path. A client chose the id, so it is kept to one segment."""
    return f"{RESPONSES}/{quote(response_id, safe='', errors='replace').replace('.', '%2E')}"


async def holder_of(
    response_id: str, fleet: Fleet, headers: Mapping[str, str], timeout: float
) -> RemoteWorker | None:
    """Find a response's worker, whatever its state. If the id names none, ask them all."""

    async def has(worker: RemoteWorker) -> bool:
        with suppress(KVTransferError, WorkerRefusedError, TimeoutError):
            async with asyncio.timeout(timeout):
                with Reservation(worker, requests=0):
                    async with client_of(worker).send(path, None, headers) as reply:
                        return bool(await reply.checked())
        return False

    path, known = response_path(response_id), [worker for worker in fleet.workers if worker.info]
    for worker in known:
        if response_id.startswith(f"resp_{_tag(worker)}"):
            return worker
    apis = [*{worker.target.address: worker for worker in known if not worker.watch_error}.values()]
    found = await asyncio.gather(*map(has, apis))
    return apis[found.index(True)] if any(found) else None
