"""The client of a vLLM worker: HTTP for its requests, and gRPC for what our connector reports."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from ssl import SSLContext
from typing import NamedTuple, TypeVar

import aiohttp

from kvtransfer.client import AsyncWorkerClient, Handoff, Report
from kvtransfer.client.worker import REQUEST_TIMEOUT
from kvtransfer.errors import KVTransferError, PeerUnavailableError
from kvtransfer.rpc.status import typed_errors
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.rpc.v1.vllm_pb2 import VllmCall
from kvtransfer.rpc.v1.vllm_pb2_grpc import VllmCallsStub
from kvtransfer_services.router.fleet.discovery import Target

_KEEP_ALIVE_SECONDS = 2
"""vLLM closes an idle connection after 5, and we must not send just as it does."""
_Value = TypeVar("_Value")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    pieces: AsyncIterator[bytes]

    async def read(self) -> bytes:
        return b"".join([piece async for piece in self.pieces])


class Account(NamedTuple):
    """How a call's KV arrived. The seconds are from the call's start."""

    handoffs: tuple[Handoff, ...] = ()
    kv_seconds: float = 0.0
    first_token_seconds: float = 0.0


class VllmClient(AsyncWorkerClient):
    """A long prefill is as quiet as a frozen one, so a call is given up by what `watch` finds."""

    def __init__(
        self, target: Target, trust: Trust, peer_timeout: float, tls: SSLContext | None
    ) -> None:
        super().__init__(str(target.watched), trust=trust, peer_timeout=peer_timeout)
        self._vllm = VllmCallsStub(self._channel)
        self._target, self._patience, self._caller = target, peer_timeout, secrets.token_hex(8)
        tls = tls if target.scheme == "https" else None
        self._tls_name = (trust.tls_name or target.name) if tls else None
        self._http = aiohttp.ClientSession(
            f"{target.scheme}://{target.address}",
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=tls or True
            ),
            headers={"Host": str(Address(target.name, target.address.port))},
            timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT, sock_connect=peer_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        self._waits: dict[asyncio.Timeout, float] = {}
        """Each with the time at which it began."""
        self._is_silent = False

    async def watch(self) -> AsyncGenerator[Report, None]:
        """The API and the engine are separate processes, and either can stop without the other."""
        reports = self._reports()
        async with aclosing(reports):
            report: Report | None = await anext(reports)
            await self._probe()
            self._is_silent = False
            probing = asyncio.create_task(self._keep_probing())
            hearing: asyncio.Future[Report | None] = asyncio.Future()
            try:
                while report:
                    yield report
                    hearing = asyncio.ensure_future(anext(reports, None))
                    await asyncio.wait([hearing, probing], return_when=asyncio.FIRST_COMPLETED)
                    report = (hearing if hearing.done() else probing).result()
            finally:
                hearing.cancel()
                probing.cancel()
                await asyncio.gather(hearing, probing, return_exceptions=True)

    def name_call(self) -> str:
        """A name by which this worker's reports leave the call out of the others' load."""
        return f"{self._caller}/{secrets.token_hex(16)}"

    @asynccontextmanager
    async def send(
        self, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> AsyncIterator[Reply]:
        """Leaving the block before the reply's end closes the connection, and so vLLM aborts."""

        async def pieces() -> AsyncIterator[bytes]:
            while piece := await self._heard(response.content.readany()):
                yield piece

        response = await self._heard(
            self._http.request(
                "GET" if body is None else "POST",
                path,
                data=body and aiohttp.BytesPayload(body, content_type="application/json"),
                headers=headers,
                allow_redirects=False,
                server_hostname=self._tls_name,
            )
        )
        async with response:
            yield Reply(response.status, response.headers, pieces())

    async def recount(self, name: str) -> Account:
        """Empty if the worker cannot be asked."""
        with suppress(KVTransferError), typed_errors(self._address):
            told = await self._start(self._vllm.GetHandoffs, VllmCall(name=name), self._timeout)
            handoffs = tuple(map(Handoff.from_proto, told.handoffs))
            return Account(handoffs, told.kv_seconds, told.first_token_seconds)
        return Account()

    def abandon(self, name: str) -> None:
        """Have a call's offer freed, in the background. Failing that, its lease expires."""

        async def abandon() -> None:
            with suppress(KVTransferError), typed_errors(self._address):
                await self._start(self._vllm.Abandon, VllmCall(name=name), self._timeout)

        self._release_later(abandon())

    async def close(self) -> None:
        await self._http.close()
        await super().close()

    async def _reports(self) -> AsyncGenerator[Report, None]:
        try:
            async with aclosing(self._watch(self._caller)) as reports:
                async for report in reports:
                    yield report
            raise PeerUnavailableError("it ended its reports")
        except PeerUnavailableError as error:
            self._fall_silent()
            hint = f"once vLLM has started with our connector, kv_port {self._address.port} answers"
            raise PeerUnavailableError(f"{error}; {hint}") from None

    async def _keep_probing(self) -> None:
        while True:
            await asyncio.sleep(self._patience / 4)
            await self._probe()

    async def _probe(self) -> None:
        try:
            async with (
                asyncio.timeout(self._patience * 3 / 4),
                self.send("/health", None, {}) as reply,
            ):
                await reply.read()
        except (TimeoutError, PeerUnavailableError) as error:
            self._fall_silent()
            raise PeerUnavailableError(str(error) or "its API did not answer in time") from None
        if reply.status != 200:
            raise PeerUnavailableError(f"its /health gives status {reply.status}")

    def _fall_silent(self) -> None:
        """Calls that still bring bytes go on."""
        self._is_silent = True
        for wait, began in self._waits.items():
            if not wait.expired():
                wait.reschedule(began + self._patience)

    async def _heard(self, coming: Awaitable[_Value]) -> _Value:
        try:
            async with asyncio.timeout(self._patience if self._is_silent else None) as wait:
                self._waits[wait] = asyncio.get_running_loop().time()
                try:
                    return await coming
                finally:
                    del self._waits[wait]
        except TimeoutError:
            raise PeerUnavailableError(f"{self._target} did not answer in time") from None
        except aiohttp.ClientResponseError:  # Its message would quote the bytes.
            raise PeerUnavailableError(f"{self._target} does not speak HTTP") from None
        except (aiohttp.ClientError, OSError) as error:
            raise PeerUnavailableError(f"{self._target} is unavailable: {error}") from None
