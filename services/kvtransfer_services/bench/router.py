"""What the router itself costs, against workers that answer at once, and beside `vllm-router`."""

import asyncio
import json
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from itertools import accumulate, pairwise
from ssl import SSLContext
from statistics import median
from subprocess import PIPE
from tempfile import TemporaryFile
from urllib.parse import urlsplit

import grpc
import httptools
import httpx

from kvtransfer import ConfigError, KVTransferError, Prompt
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer.rpc.v1 import worker_pb2_grpc
from kvtransfer_services.bench.harness import Figures, memory_bytes, start, timed
from kvtransfer_services.bench.mock import INTERVAL, TORRENT
from kvtransfer_services.cli.local.cluster import free_port
from kvtransfer_services.daemon.process import allow_many_files
from kvtransfer_services.router.fleet.index import CAPACITY, Chains, KeySpace
from kvtransfer_services.router.fleet.worker import WorkerState
from kvtransfer_services.router.http.tls import pinned_context
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.scheduling.policy import Balancer, cache_aware

_BothLegs = Callable[[list[int]], Awaitable[None]]
"""Prepares a prompt's calls to both workers, which are made when the result is awaited."""

SEATS = 256
"""The requests that a worker takes at once in `fairness`."""
_MODEST_CLIENTS, _UNREAD_SECONDS = 20, 5
_HOST = "127.0.0.1"
_ROUND = 50
"""The requests of one kind in a row. The first round warms up."""
_STREAM_TOKENS = 40
_CONNECTIONS = 32
_SPACE = KeySpace("model", "bfloat16", 16)
_DECISIONS = 500
_TIMEOUT = 120
"""The seconds for a router to start, and for an answer."""


class RouterProcess:
    """A router in front of a prefill and a decode worker. It serves until `stack` closes."""

    def __init__(
        self,
        stack: ExitStack,
        command: list[str],
        workers: list[str],
        tls: SSLContext | None,
    ) -> None:
        self.port, self.workers, self.tls = stack.enter_context(free_port(_HOST)), workers, tls
        command = [*command, "--prefill", workers[0], "--decode", workers[1]]
        command += ["--host", _HOST, "--port", str(self.port)]
        env = {key: text for key, text in os.environ.items() if not key.startswith("KVTRANSFER_")}
        log = stack.enter_context(TemporaryFile("w+"))  # noqa: SIM115
        try:
            self._process = start(stack, *command, env=env, stdout=log, stderr=log)
        except OSError as error:
            raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None
        deadline = time.monotonic() + _TIMEOUT
        probe = "/ready" if "kvtransfer_services" in command else "/health"  # Ours, or the peer's.
        while not self._answers(probe):
            if self._process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                raise KVTransferError(f"{' '.join(command)} did not start:\n{log.read()}")
            time.sleep(0.1)

    def _answers(self, path: str) -> bool:
        url = f"{'https' if self.tls else 'http'}://{_HOST}:{self.port}{path}"
        with suppress(httpx.TransportError):
            return httpx.get(url, verify=self.tls or False, trust_env=False).status_code == 200
        return False

    @property
    def resident_mib(self) -> float:
        return memory_bytes(self._process.pid)["VmRSS"] / 2**20


@contextmanager
def subjects(
    model: str, peer: str | None, certificate: tuple[str, str] | None = None, seats: int = 1 << 20
) -> Iterator[dict[str, RouterProcess]]:
    """Start our router. With a self-signed certificate and its key, also start it under TLS. If
    `peer` names the `vllm-router` program, also start that and ours in front of vLLM workers."""
    allow_many_files()
    with ExitStack() as stack:
        program = sys.executable, "-m", f"{__package__}.mock"
        mock = start(stack, *program, model, str(seats), stdout=PIPE)
        if not (ports := list(map(int, mock.stdout.readline().split() if mock.stdout else ()))):
            raise KVTransferError("the mock workers did not start")
        embedded = [f"{_HOST}:{port}" for port in ports[:2]]
        ours = [sys.executable, "-m", "kvtransfer_services", "router", "--model", model]
        found = {"kvtransfer": RouterProcess(stack, ours, embedded, tls=None)}
        if certificate:
            cert, key = certificate
            secure = [*ours, "--ssl-certfile", cert, "--ssl-keyfile", key]
            found["tls"] = RouterProcess(stack, secure, embedded, pinned_context(cert))
            (member := pinned_context(cert)).load_cert_chain(cert, key)
            mutual = [*secure, "--ssl-ca-certs", cert]
            found["mutual tls"] = RouterProcess(stack, mutual, embedded, member)
        if peer:
            urls = [f"http://{_HOST}:{port}" for port in ports[2:]]
            described = [f"{url}?kv_port={port}" for url, port in zip(urls, ports, strict=False)]
            found["for vLLM"] = RouterProcess(stack, ours, described, tls=None)
            options = f"--vllm-pd-disaggregation --log-level error --prometheus-host {_HOST}"
            options += f" --prometheus-port {stack.enter_context(free_port(_HOST))}"
            options += " --policy cache_aware --worker-startup-check-interval 1"
            found["vllm-router"] = RouterProcess(stack, [peer, *options.split()], urls, tls=None)
        yield found


class _Connection(asyncio.Protocol):
    """An HTTP client that costs little enough to time a router with. It notes when pieces come."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()
        self.pieces: list[tuple[float, bytes]] = []

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.pieces.append((time.perf_counter(), body))

    def on_message_complete(self) -> None:
        self._ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    async def ask(self, request: bytes, route: bytes = b"disaggregated") -> None:
        """Send a request and wait for its answer, which must show that it took this route."""
        self.pieces = []
        self._ended.clear()
        self.transport.write(request)
        async with asyncio.timeout(_TIMEOUT):
            await self._ended.wait()
        if route not in (answer := b"".join(piece for _, piece in self.pieces)):
            raise KVTransferError(f"a request was not served as {route.decode()}: {answer[:200]!r}")


@asynccontextmanager
async def _connect(
    port: int, tls: SSLContext | None = None, source: str | None = None
) -> AsyncIterator[_Connection]:
    connect, local = asyncio.get_running_loop().create_connection, (source, 0) if source else None
    transport, connection = await connect(_Connection, _HOST, port, ssl=tls, local_addr=local)
    connection.transport = transport
    with closing(transport):
        yield connection


def _completion(prompt: object, max_tokens: int = 1, **more: object) -> bytes:
    body = json.dumps({"prompt": prompt, "max_tokens": max_tokens} | more, separators=(",", ":"))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {_HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def _prompt(tokenizer: Tokenizer, tokens: int) -> list[int]:
    return random.choices(range(tokenizer.vocab_size), k=tokens)


def _words(tokenizer: Tokenizer) -> list[str]:
    """List words of one token each, so that a text's length is known."""
    spelled = (tokenizer.decode([token]) for token in range(min(tokenizer.vocab_size, 8192)))
    words = [word for word in spelled if word.isascii() and word[:1] == " " and word[1:].isalpha()]
    return words or list("abcdefghijklmnopqrstuvwxyz")


async def latency(target: RouterProcess, tokenizer: Tokenizer, tokens: int, count: int) -> Figures:
    """Time one request at a time, in turn through the router and straight to both workers."""

    async def connected_anew(request: bytes) -> None:
        async with _connect(target.port, target.tls) as once:
            await once.ask(request)

    # Each prepares its request at once, and sends it only when it is awaited.
    ways: dict[str, Callable[[], Awaitable[object]]] = {
        "direct": lambda: both_legs(_prompt(tokenizer, tokens)),
        "ids": lambda: router.ask(_completion(_prompt(tokenizer, tokens))),
        "anew": lambda: connected_anew(_completion(_prompt(tokenizer, tokens))),
        "text": lambda: router.ask(_completion("".join(random.choices(words, k=tokens)))),
    }
    words, times = _words(tokenizer), {name: list[float]() for name in ways}
    direct = _over_http if target.workers[0].startswith("http") else _over_grpc
    async with _connect(target.port, target.tls) as router, direct(target.workers) as both_legs:
        while len(times["text"]) < _ROUND + count:
            for name, prepare in ways.items():
                for _ in range(_ROUND):
                    answer, began = prepare(), time.perf_counter()
                    await answer
                    times[name].append((time.perf_counter() - began) * 1e3)
    base, ids_ms, anew_ms, text_ms = (median(each[_ROUND:]) for each in times.values())
    return {
        "direct_ms": base,
        "routed_ms": ids_ms,
        "added_ms": ids_ms - base,
        "added_for_text_ms": text_ms - base,
        "connecting_ms": anew_ms - ids_ms,
    }


@asynccontextmanager
async def _over_http(urls: list[str]) -> AsyncIterator[_BothLegs]:
    async def call(request: bytes) -> None:
        await prefill.ask(request, b"local")
        await decode.ask(request, b"local")

    ports = [urlsplit(url).port or 80 for url in urls]
    async with _connect(ports[0]) as prefill, _connect(ports[1]) as decode:
        yield lambda ids: call(_completion(ids))


@asynccontextmanager
async def _over_grpc(addresses: list[str]) -> AsyncIterator[_BothLegs]:
    """Call both legs on blocking stubs without threads: gRPC's fastest, so it flatters us least."""
    ended: list[Iterator[object]] = []

    async def call(prompt: pb.Prompt) -> None:
        ticket = next(events := prefill.Prefill(pb.PrefillRequest(prompt=prompt))).ticket
        request = pb.DecodeRequest(prompt=prompt, ticket=ticket, sampling=sampling)
        next(steps := decode.Decode(request))
        ended.extend((events, steps))

    def prepare(ids: list[int]) -> Awaitable[None]:
        while ended:
            list(ended.pop())
        return call(pb.Prompt(tokens=ids))

    sampling, options = pb.Sampling(max_tokens=1), [("SingleThreadedUnaryStream", 1)]
    with ExitStack() as stack:
        channels = (stack.enter_context(grpc.insecure_channel(each, options)) for each in addresses)
        prefill, decode = map(worker_pb2_grpc.WorkerStub, channels)
        yield prepare


async def streams(target: RouterProcess, tokenizer: Tokenizer, tokens: int, count: int) -> Figures:
    """Open all streams at once, and time their tokens. Each lasts ten seconds."""

    async def stream(request: bytes) -> list[float]:
        async with _connect(target.port, target.tls) as router:
            await router.ask(request)
            return [at for at, piece in router.pieces for _ in range(piece.count(b'"choices"'))]

    prompts = (_prompt(tokenizer, tokens) for _ in range(count))
    requests = [_completion(prompt, _STREAM_TOKENS, stream=True) for prompt in prompts]
    began = time.perf_counter()
    arrivals = await asyncio.gather(*map(stream, requests))
    edges = sorted(edge for times in arrivals for edge in ((times[0], 1), (times[-1], -1)))
    gaps = sorted(later - earlier for times in arrivals for earlier, later in pairwise(times))
    return {
        "complete": sum(len(times) == _STREAM_TOKENS for times in arrivals),
        "most_at_once": max(accumulate(change for _, change in edges)),
        "all_begun_s": max(times[0] for times in arrivals) - began,
        "token_delay_p50_ms": (median(gaps) - INTERVAL) * 1e3,
        "token_delay_p99_ms": (gaps[len(gaps) * 99 // 100] - INTERVAL) * 1e3,
        "resident_mib": target.resident_mib,
    }


async def memory(target: RouterProcess, tokenizer: Tokenizer, tokens: int, count: int) -> Figures:
    """Measure resident memory as unique prompts go by. The first tenth of them fills the index."""
    words, sent, figures = _words(tokenizer), 0, {}

    async def send(until: int) -> None:
        nonlocal sent
        async with _connect(target.port, target.tls) as router:
            while sent < until:
                sent += 1
                text = "".join(random.choices(words, k=tokens))
                await router.ask(_completion(text, cache_salt="a"))

    began = time.perf_counter()
    for until in (count // 10, count // 2, count):
        await asyncio.gather(*(send(until) for _ in range(_CONNECTIONS)))
        figures[f"mib_after_{until}"] = target.resident_mib
    return figures | {"requests_per_s": count / (time.perf_counter() - began)}


async def fairness(target: RouterProcess, tokenizer: Tokenizer, tokens: int, count: int) -> Figures:
    """Time `count` answers of two tokens, alone and beside each kind of greedy client.

    The workers must have `SEATS`. Only the flood comes from another address.
    """

    async def batches() -> None:
        request = _completion([_prompt(tokenizer, 8) for _ in range(2000)], 2)
        async with _connect(target.port, target.tls) as router:
            while True:
                await router.ask(request, b"choices")

    async def flood() -> None:
        async with _connect(target.port, target.tls, "127.0.0.2") as router:
            while True:
                await router.ask(_completion(_prompt(tokenizer, 64), 5), b"")

    async def no_reading() -> None:
        request = _completion(_prompt(tokenizer, 64), TORRENT, stream=True, n=32, logprobs=20)
        while True:
            async with _connect(target.port, target.tls) as router:
                router.transport.write(request)
                router.transport.pause_reading()
                await asyncio.sleep(_UNREAD_SECONDS)

    async def modest(times: list[tuple[float, float]]) -> None:
        await asyncio.sleep(1 + random.random() * INTERVAL)
        async with _connect(target.port, target.tls) as router:
            while len(times) < count:
                request = _completion(_prompt(tokenizer, tokens), 2, stream=True)
                began = time.perf_counter()
                await router.ask(request, b"[DONE]")  # A refusal ends the benchmark.
                times.append((router.pieces[0][0] - began, router.pieces[-1][0] - began))
                await asyncio.sleep(random.random() * INTERVAL / 4)

    figures = {}
    loads = {"alone": [], "batch": [batches], "unread": [no_reading], "flood": [flood] * 2 * SEATS}
    for name, greedy in loads.items():
        async with asyncio.TaskGroup() as group:
            tasks, times = (
                [group.create_task(each()) for each in greedy],
                list[tuple[float, float]](),
            )
            await asyncio.gather(*(modest(times) for _ in range(_MODEST_CLIENTS)))
            for task in tasks:
                task.cancel()
        for part, each in zip(("first", "last"), zip(*times, strict=True), strict=True):
            figures[f"{name}_{part}_p99_ms"] = sorted(each)[len(each) * 99 // 100] * 1e3
    return figures | {"resident_mib": target.resident_mib}


def decision(tokens: int, count: int) -> Figures:
    """Time hashing a prompt and choosing among `count` workers, whose full indexes hold parts."""
    prompt = Prompt(random.choices(range(1 << 16), k=tokens))
    keys, workers = Chains(prompt)[_SPACE].keys[:CAPACITY], []
    for _ in range(count):
        workers.append(worker := WorkerState(space=_SPACE, backlog=random.randrange(10_000)))
        worker.index.update(random.getrandbits(64) for _ in range(CAPACITY - len(keys)))
        worker.index.update(keys[: random.randint(0, len(keys))])
    pick = Balancer(cache_aware).pick
    times = [timed(lambda: pick(workers, Chains(prompt), tokens)) * 1e3 for _ in range(_DECISIONS)]
    return {"median_ms": median(times), "p99_ms": sorted(times)[_DECISIONS * 99 // 100]}
