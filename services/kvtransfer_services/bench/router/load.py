"""The measurements: three loads on a running router, and the time of one routing decision."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import accumulate, pairwise
from statistics import median

import grpc

from kvtransfer.keys import Prompt
from kvtransfer.rpc.v1 import worker_pb2 as pb
from kvtransfer.rpc.v1 import worker_pb2_grpc
from kvtransfer_services.bench.router.client import completion, connect
from kvtransfer_services.bench.router.mock import INTERVAL
from kvtransfer_services.bench.router.rig import HOST, RouterProcess
from kvtransfer_services.router.fleet.index import CAPACITY, Chains, KeySpace
from kvtransfer_services.router.fleet.worker import WorkerState
from kvtransfer_services.router.openai.tokenizer import Tokenizer
from kvtransfer_services.router.scheduling.policy import Balancer, cache_aware

Figures = dict[str, float]
_Timed = Callable[[], Awaitable[object]]

_ROUND = 50
"""The requests of one kind in a row. The first round warms up."""
_STREAM_TOKENS = 40
_CONNECTIONS = 32
_SPACE = KeySpace("model", "bfloat16", 16)
_DECISIONS = 500


def _prompt(tokenizer: Tokenizer, tokens: int) -> list[int]:
    return random.choices(range(tokenizer.vocab_size), k=tokens)


def _words(tokenizer: Tokenizer) -> list[str]:
    """List words of one token each, so that a text's length is known."""
    spelled = (tokenizer.decode([token]) for token in range(min(tokenizer.vocab_size, 8192)))
    words = [word for word in spelled if word.isascii() and word[:1] == " " and word[1:].isalpha()]
    return words or list("abcdefghijklmnopqrstuvwxyz")


async def latency(target: RouterProcess, tokenizer: Tokenizer, tokens: int, count: int) -> Figures:
    """Time one request at a time, in turn through the router and straight to both workers."""
    times: dict[str, list[float]] = {"direct": [], "ids": [], "anew": [], "text": []}
    words, direct = _words(tokenizer), _over_grpc if target.over_grpc else _over_http
    async with connect(target.port, target.tls) as router, direct(target.workers) as both_legs:

        def asking(prompt: object) -> bytes:
            return completion({"prompt": prompt, "max_tokens": 1})

        def routed(prompt: object) -> _Timed:
            return partial(router.ask, asking(prompt))

        async def connected_anew(request: bytes) -> None:
            async with connect(target.port, target.tls) as once:
                await once.ask(request)

        ways: dict[str, Callable[[], _Timed]] = {
            "direct": lambda: both_legs(_prompt(tokenizer, tokens)),
            "ids": lambda: routed(_prompt(tokenizer, tokens)),
            "anew": lambda: partial(connected_anew, asking(_prompt(tokenizer, tokens))),
            "text": lambda: routed("".join(random.choices(words, k=tokens))),
        }
        while len(times["text"]) < _ROUND + count:
            for name, prepare in ways.items():
                for _ in range(_ROUND):
                    way, began = prepare(), time.perf_counter()
                    await way()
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
async def _over_http(ports: Sequence[int]) -> AsyncIterator[Callable[[list[int]], _Timed]]:
    async def call(request: bytes) -> None:
        await prefill.ask(request, b"local")
        await decode.ask(request, b"local")

    async with connect(ports[0]) as prefill, connect(ports[1]) as decode:
        yield lambda ids: partial(call, completion({"prompt": ids, "max_tokens": 1}))


@asynccontextmanager
async def _over_grpc(ports: Sequence[int]) -> AsyncIterator[Callable[[list[int]], _Timed]]:
    """Call both legs on blocking stubs without threads: gRPC's fastest, so it flatters us least."""
    ended: list[Iterator[object]] = []

    async def call(prompt: pb.Prompt) -> None:
        ticket = next(events := prefill.Prefill(pb.PrefillRequest(prompt=prompt))).ticket
        request = pb.DecodeRequest(prompt=prompt, ticket=ticket, sampling=sampling)
        next(steps := decode.Decode(request))
        ended.extend((events, steps))

    def prepare(ids: list[int]) -> _Timed:
        while ended:
            list(ended.pop())
        return partial(call, pb.Prompt(tokens=ids))

    sampling, options = pb.Sampling(max_tokens=1), [("SingleThreadedUnaryStream", 1)]
    with ExitStack() as stack:
        targets = (f"{HOST}:{port}" for port in ports)
        channels = (stack.enter_context(grpc.insecure_channel(each, options)) for each in targets)
        prefill, decode = map(worker_pb2_grpc.WorkerStub, channels)
        yield prepare


async def streams(target: RouterProcess, tokenizer: Tokenizer, tokens: int, count: int) -> Figures:
    """Open all streams at once, and time their tokens. Each lasts ten seconds."""

    async def stream(request: bytes) -> list[float]:
        async with connect(target.port, target.tls) as router:
            await router.ask(request)
            return [at for at, piece in router.pieces for _ in range(piece.count(b'"choices"'))]

    fields = {"max_tokens": _STREAM_TOKENS, "stream": True}
    requests = [completion({"prompt": _prompt(tokenizer, tokens)} | fields) for _ in range(count)]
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
        async with connect(target.port, target.tls) as router:
            while sent < until:
                sent += 1
                text = "".join(random.choices(words, k=tokens))
                await router.ask(completion({"prompt": text, "max_tokens": 1, "cache_salt": "a"}))

    began = time.perf_counter()
    for until in (count // 10, count // 2, count):
        await asyncio.gather(*(send(until) for _ in range(_CONNECTIONS)))
        figures[f"mib_after_{until}"] = target.resident_mib
    return figures | {"requests_per_s": count / (time.perf_counter() - began)}


def decision(tokens: int, count: int) -> Figures:
    """Time hashing a prompt and choosing among `count` workers, whose full indexes hold parts."""
    prompt = Prompt(random.choices(range(1 << 16), k=tokens))
    keys, workers = Chains(prompt)[_SPACE].keys[:CAPACITY], []
    for _ in range(count):
        workers.append(worker := WorkerState(space=_SPACE, backlog=random.randrange(10_000)))
        worker.index.update(random.getrandbits(64) for _ in range(CAPACITY - len(keys)))
        worker.index.update(keys[: random.randint(0, len(keys))])
    balancer, times = Balancer(cache_aware), []
    for _ in range(_DECISIONS):
        began = time.perf_counter()
        balancer.pick(workers, Chains(prompt), tokens)
        times.append((time.perf_counter() - began) * 1e3)
    return {"median_ms": median(times), "p99_ms": sorted(times)[_DECISIONS * 99 // 100]}
