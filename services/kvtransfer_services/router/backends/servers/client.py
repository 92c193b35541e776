"""The client of a vLLM or SGLang worker: HTTP for its requests, and gRPC for our connector."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from ssl import SSLContext
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from kvtransfer import (
    AsyncWorkerClient,
    Handoff,
    KVTransferError,
    PeerUnavailableError,
    Report,
)
from kvtransfer.client.values import SGLANG
from kvtransfer.client.worker import REQUEST_TIMEOUT
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1.rooms_pb2 import RoomEvent
from kvtransfer.rpc.v1.rooms_pb2_grpc import RoomsStub
from kvtransfer.rpc.v1.vllm_pb2 import EarlyOffer, VllmCall
from kvtransfer.rpc.v1.vllm_pb2_grpc import VllmCallsStub
from kvtransfer.rpc.v1.worker_pb2 import WatchRequest
from kvtransfer_services.router.backends.servers.links import Links
from kvtransfer_services.router.backends.servers.reply import ServerReply
from kvtransfer_services.router.fleet.discovery import Target
from kvtransfer_services.router.fleet.worker import RemoteWorker
from kvtransfer_services.router.http.responses import Json

_KEEP_ALIVE_SECONDS = 2
"""vLLM closes an idle connection after 5, and we must not send just as it does."""
_Value = TypeVar("_Value")


class ServerClient(AsyncWorkerClient):
    """Calls one worker. A long prefill is as quiet as a frozen one, so a call times out only
    once `watch` has found the worker silent."""

    def __init__(
        self, target: Target, trust: Trust, peer_timeout: float, tls: SSLContext | None
    ) -> None:
        super().__init__(str(target.watched), trust=trust, peer_timeout=peer_timeout)
        self._vllm, self._rooms = VllmCallsStub(self._channel), RoomsStub(self._channel)
        self._health = "/health"
        self._target, self._caller = target, secrets.token_hex(8)
        tls = tls if target.scheme == "https" else None
        self._tls_name = (trust.tls_name or target.name) if tls else None
        headers = {"Host": str(Address(target.name, target.address.port))}
        if target.rank is not None:
            headers["X-data-parallel-rank"] = str(target.rank)
        self._http = aiohttp.ClientSession(
            f"{target.scheme}://{target.address}",
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=tls or True
            ),
            headers=headers,
            timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT, sock_connect=peer_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        self._waits: dict[asyncio.Timeout, tuple[float, str]] = {}
        """The timeout of each read in progress, when that read began, and its call's name."""
        self._reads = 0
        """How many reads have succeeded."""
        self._is_silent = False
        self.overlaps = False
        """Whether the worker gives and takes tickets before their prompts are computed."""
        self.links = Links()
        self._early: dict[str, asyncio.Future[EarlyOffer]] = {}

    async def watch(self) -> AsyncGenerator[Report, None]:
        """Yield the engine's reports while the API, a separate process, passes its health check."""
        reports = self._reports()
        start = partial(
            self._start, self._vllm.WatchOffers, WatchRequest(caller=self._caller), None
        )
        async with aclosing(reports), aclosing(self._stream(start, lambda sent: sent)) as offers:
            report: Report | None = await anext(reports)
            # SGLang's /health generates a token, and so waits behind a long prefill.
            is_sglang = report and report.info and report.info.engine == SGLANG
            self._health = "/ready" if is_sglang else "/health"
            await self._probe()
            self.overlaps = False
            with suppress(KVTransferError):  # The first release has no such call.
                self.overlaps = await anext(offers, None) is not None
            receiving = asyncio.create_task(self._receive(offers))
            self._is_silent = False
            probing = asyncio.create_task(self._keep_probing())
            reading: asyncio.Future[Report | None] = asyncio.Future()
            try:
                while report:
                    yield report
                    reading = asyncio.ensure_future(anext(reports, None))
                    await asyncio.wait([reading, probing], return_when=asyncio.FIRST_COMPLETED)
                    report = (reading if reading.done() else probing).result()
            finally:
                for task in (tasks := (reading, probing, receiving)):
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _receive(self, offers: AsyncIterator[EarlyOffer]) -> None:
        """Hand each early ticket to the call that waits for it. Without them, replies have them."""
        try:
            async for offer in offers:
                if waiting := self._early.pop(offer.call, None):
                    waiting.set_result(offer)
        finally:
            self.overlaps = False

    @contextmanager
    def early_offer(self, call: str) -> Iterator[asyncio.Future[EarlyOffer]]:
        """Wait for a call's early ticket, should one come while the block lasts."""
        waiting = self._early[call] = asyncio.Future[EarlyOffer]()
        try:
            yield waiting
        finally:
            self._early.pop(call, None)

    def name_call(self, is_ours: bool = True) -> str:
        """Make a name for a call, by which the worker's reports tell our load from others'.

        Work that outlives its call must count as others', since only the worker knows of its end.
        """
        return f"{self._caller if is_ours else 'unattended'}/{secrets.token_hex(16)}"

    @asynccontextmanager
    async def send(
        self, path: str, body: bytes | None, headers: Mapping[str, str], call: str = ""
    ) -> AsyncIterator[ServerReply]:
        """Send a request. Leaving the block early closes the connection, and so aborts it."""
        response = await self._guarded(
            self._http.request(
                "GET" if body is None else "POST",
                URL(path, encoded=True),
                data=body and aiohttp.BytesPayload(body, content_type="application/json"),
                headers=headers,
                allow_redirects=False,
                server_hostname=self._tls_name,
            ),
            call,
        )
        async with response:
            read = response.content.readany
            yield ServerReply(
                response.status, response.headers, lambda: self._guarded(read(), call)
            )

    async def fetch(
        self, path: str, body: bytes | None, headers: Mapping[str, str], call: str = ""
    ) -> Json:
        async with self.send(path, body, headers, call) as reply:
            return await reply.json()

    async def get(self, path: str, seconds: float) -> tuple[int, bytes]:
        """Return a page's status and body, or raise TimeoutError."""
        async with asyncio.timeout(seconds), self.send(path, None, {}) as reply:
            return reply.status, await reply.read()

    async def metrics(self) -> str | None:
        """Return the server's /metrics, or None if it does not answer."""
        with suppress(TimeoutError, PeerUnavailableError):
            status, body = await self.get("/metrics", self._timeout / 4)
            if status < 500:
                return body.decode(errors="replace") if status == 200 else ""
        return None

    async def handoffs(self, name: str) -> tuple[list[Handoff], float, float]:
        """Ask how a call's KV arrived, and after how many seconds it and the first token did."""
        if (told := await self._ask(self._vllm.GetHandoffs, name)) is None:
            return [], 0.0, 0.0
        handoffs = list(map(Handoff.from_proto, told.handoffs))
        return handoffs, told.kv_seconds, told.first_token_seconds

    def abandon(self, name: str) -> None:
        """Have a call's offer freed, in the background. Failing that, its lease expires."""
        self._release_later(self._ask(self._vllm.Abandon, name))

    async def post(self, event: RoomEvent) -> None:
        """Add an event to one of the rooms that an SGLang worker serves."""
        with typed_errors(self._address):
            await self._start(self._rooms.Post, event, self._timeout)

    async def close(self) -> None:
        await self._http.close()
        await super().close()

    async def _ask(self, rpc: Any, name: str) -> Any:
        """Ask the connector about a call. A failure gives None."""
        with suppress(KVTransferError), typed_errors(self._address):
            return await self._start(rpc, VllmCall(name=name), self._timeout)

    async def _reports(self) -> AsyncGenerator[Report, None]:
        try:
            async with aclosing(self._watch(self._caller)) as reports:
                async for report in reports:
                    yield report
            raise PeerUnavailableError("it ended its reports")
        except PeerUnavailableError as error:
            self._mark_silent()
            hint = (
                f"once vLLM has started with our connector, kv_port {self._address.port} answers; "
                "for SGLang, give its bootstrap port as kv_port"
            )
            raise PeerUnavailableError(f"{error}; {hint}") from None

    async def _keep_probing(self) -> None:
        while True:
            await asyncio.sleep(self._timeout / 4)
            await self._probe()

    async def _probe(self) -> None:
        try:
            status, _ = await self.get(self._health, self._timeout / 4)
        except TimeoutError:
            if await self._answers_otherwise():
                return
            raise PeerUnavailableError("its API did not answer in time") from None
        except PeerUnavailableError:
            self._mark_silent()
            raise
        if status != 200:
            raise PeerUnavailableError(f"its {self._health} gives status {status}")

    async def _answers_otherwise(self) -> bool:
        """Say whether an API whose health check is slow gives another page, or any answer's bytes.

        If not, its calls go on only while the engine says that it is computing them.
        """
        calls, reads = {call for _, call in self._waits.values() if call}, self._reads
        before = await self._progress(calls)
        with suppress(TimeoutError, PeerUnavailableError):
            await self.get("/version", self._timeout / 2)
        after = await self._progress(calls)
        if self._reads == reads and after == before:
            self._mark_silent()
        return self._reads > reads

    async def _progress(self, calls: set[str]) -> int:
        answers = await asyncio.gather(*(self._ask(self._vllm.GetHandoffs, each) for each in calls))
        return sum(answer.progress for answer in answers if answer)

    def _mark_silent(self) -> None:
        """Start the timeout of every read. Calls that still bring bytes go on."""
        self._is_silent = True
        for wait, (began, _) in self._waits.items():
            if not wait.expired():
                wait.reschedule(began + self._timeout)

    async def _guarded(self, read: Awaitable[_Value], call: str) -> _Value:
        """Await a read, and turn its failures into `PeerUnavailableError`."""
        try:
            async with asyncio.timeout(self._timeout if self._is_silent else None) as wait:
                self._waits[wait] = asyncio.get_running_loop().time(), call
                try:
                    value = await read
                    self._reads += 1
                    return value
                finally:
                    del self._waits[wait]
        except TimeoutError:
            raise PeerUnavailableError(f"{self._target} did not answer in time") from None
        except aiohttp.ClientResponseError:  # Its message would quote the bytes.
            raise PeerUnavailableError(f"{self._target} does not speak HTTP") from None
        except (aiohttp.ClientError, OSError) as error:
            raise PeerUnavailableError(f"{self._target} is unavailable: {error}") from None


def client_of(worker: RemoteWorker) -> ServerClient:
    assert isinstance(worker.client, ServerClient)
    return worker.client
