"""Replays a trace in Mooncake's format on a fleet without models, in simulated time.

The caches are the engine's block pools, and the routing is the router's own. Only time is made up,
by the rules in `Scenario.cost_model`.
"""

import gzip
import hashlib
import json
import re
import sched
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kvtransfer.client.values import short_key
from kvtransfer.errors import ConfigError
from kvtransfer.layout.canonical import ROOT, Entry
from kvtransfer.store.tier import Index, Shares, TierCounters
from kvtransfer_services.engine.scheduler import BlockPool
from kvtransfer_services.router.fleet.index import Chain, KeySpace
from kvtransfer_services.router.fleet.worker import WorkerState
from kvtransfer_services.router.scheduling.policy import Balancer, Policy

DECODE_RATE = 30
"""The tokens a second of one stream."""
_GZIP = b"\x1f\x8b"
# Lines, an array and indented objects differ only in what stands between the objects.
_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x1a]*")


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


_Whole = Annotated[int, BeforeValidator(_number)]


class Arrival(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    timestamp: Annotated[float, BeforeValidator(_number)]
    """In milliseconds."""
    input_length: Annotated[_Whole, Field(ge=1, lt=1 << 32)]
    output_length: Annotated[_Whole, Field(ge=0, lt=1 << 32)]
    hash_ids: list[_Whole]
    """One for each block of the prompt. The last block may be partial, or left out if it is."""


def read_trace(path: Path, block_size: int) -> list[Arrival]:
    """Read a trace's requests, in order of time."""
    arrivals = []
    for line, fields in _objects(path):
        try:
            arrival = Arrival.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"])) or "the request"
            found = "" if problem["type"] == "missing" else f" is {problem['input']!r:.40}"
            raise ConfigError(
                f"{path}, line {line}: {name}{found}: {problem['msg']}; a request is a JSON "
                f"object with {', '.join(Arrival.model_fields)}"
            ) from None
        if abs(len(arrival.hash_ids) * block_size - arrival.input_length) >= block_size:
            raise ConfigError(
                f"{path}, line {line}: {len(arrival.hash_ids)} hash_ids of {block_size} tokens do "
                f"not make an input_length of {arrival.input_length}; set --hash-tokens"
            )
        arrivals.append(arrival)
    if not arrivals:
        raise ConfigError(f"{path} holds no request")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the file, with the line on which it starts."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {path}: {cause}") from error
    # The fields that we read are ASCII, so the encoding of any other does not matter.
    text = data.decode(json.detect_encoding(data), errors="replace")
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
        line, start = line + text.count("\n", start, between.end()), between.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, line {line}: not valid JSON: {error}") from None
        yield line, value


@dataclass(frozen=True)
class Scenario:
    """The size and speed of a simulated fleet."""

    prefill: int
    decode: int
    cache_tokens: int
    prefill_rate: float
    block_size: int
    store_tokens: int = 0
    store_rate: float = 1.0

    @property
    def cost_model(self) -> str:
        store = (
            f" A store of {self.store_tokens:,} tokens has each prompt once it is computed, and "
            f"evicts as the real one does. Prefill loads it at {self.store_rate:,.0f} tokens/s."
        )
        return (
            f"Each worker has an LRU cache of {self.cache_tokens:,} tokens in blocks of "
            f"{self.block_size}. A prefill worker computes one prompt at a time, in order of "
            f"arrival, at {self.prefill_rate:,.0f} uncached tokens/s; the time to first token is "
            f"that wait and that computing. A stream decodes at {DECODE_RATE} tokens/s whatever "
            "the load. Transfers and cache events take no time. Every request goes to a prefill "
            "worker, which fetches nothing from decode."
        ) + (store if self.store_tokens else "")


class _SimulatedStore:
    """The store's index, with no KV. Its sizes count tokens."""

    def __init__(self, scenario: Scenario) -> None:
        self._size, self.hits = scenario.block_size, 0
        self._stats = TierCounters(limit_bytes=scenario.store_tokens)
        self._index = Index(self._stats, Shares(1, 0))

    def lookup(self, keys: list[bytes]) -> int:
        found = [*takewhile(self._index.entries.__contains__, keys)]
        self._index.use(found)
        return len(found) * self._size

    def put(self, keys: list[bytes]) -> None:
        index, room = self._index, self._stats.limit_bytes // self._size
        for parent, key in pairwise([ROOT, *keys[:room]]):
            if key not in index.entries:
                index.add(Entry(key, parent, self._size))
        index.use(keys)
        while len(index.entries) > room and (victim := index.victim(index.is_leaf)):
            index.remove(victim)


class _SimulatedWorker(WorkerState):
    """A worker of either role, with a real block pool and no KV."""

    def __init__(self, scenario: Scenario, space: KeySpace) -> None:
        super().__init__(space=space, uses_store=scenario.store_tokens > 0)
        self._pool = BlockPool(scenario.cache_tokens // space.block_size, space.block_size)
        self._pool.listener = self._on_cache_event
        self.queue: deque[Callable[[], None]] = deque()
        self.hits = self.work = 0
        self.busy_since = 0.0
        self.credited = 0
        """How much of the prompt in progress has been taken off the backlog."""

    def _on_cache_event(self, key: bytes, stored: bool) -> None:
        self.index.update(**{"stored" if stored else "evicted": [short_key(key)]})

    def cache(self, keys: list[bytes], tokens: int) -> int:
        """Put a prompt in the cache, as far as it fits. Returns how many tokens were there."""
        pool, table = self._pool, list[int]()
        keys = keys[: pool.total]
        hits = pool.lookup(keys)
        pool.extend(table, len(keys) * pool.block_size, shared=hits)
        for key, block in zip(keys, table, strict=True):
            pool.publish(key, block)
        pool.release(table)
        self.hits += (cached := min(len(hits) * pool.block_size, tokens))
        return cached


class _Simulation:
    """Routes requests, and runs the events that follow in order of simulated time."""

    def __init__(self, scenario: Scenario, policy: Policy) -> None:
        self._rate, self._space = scenario.prefill_rate, KeySpace("", "", scenario.block_size)
        self.prefills = [_SimulatedWorker(scenario, self._space) for _ in range(scenario.prefill)]
        self.decodes = [_SimulatedWorker(scenario, self._space) for _ in range(scenario.decode)]
        self._to_prefill, self._to_decode = Balancer(policy), Balancer(policy)
        self.store, self._load_cost = _SimulatedStore(scenario), self._rate / scenario.store_rate
        self._now, self.waits = 0.0, list[float]()
        self.events = sched.scheduler(lambda: self._now, self._sleep)

    def _sleep(self, seconds: float) -> None:
        self._now += seconds

    def arrive(self, request: Arrival) -> None:
        keys, tokens, output = _keys(request.hash_ids), request.input_length, request.output_length
        arrived, chain = self._now, Chain(list(map(short_key, keys)), self._space.block_size)
        for worker in self.prefills:
            if worker.queue:  # As a router hears of progress from watermarks.
                done = int((self._now - worker.busy_since) * self._rate)
                worker.backlog, worker.credited = worker.backlog + worker.credited - done, done
        chains = {self._space: chain}
        decode = self._to_decode.pick(self.decodes, chains, tokens).worker
        whole = keys[: tokens // self._space.block_size]
        stored = {self._space: self.store.lookup(whole)}
        prefill, cached, *_ = self._to_prefill.pick(self.prefills, chains, tokens, stored)
        guess = max(tokens - cached, 0)
        decode.add_load(1, tokens)
        prefill.add_load(1, guess)
        prefill.computed += guess
        forget = prefill.index.expect(chain)

        def start() -> None:
            hit = prefill.cache(keys, tokens)
            loaded = max(self.store.lookup(whole) - hit, 0)
            work = tokens - hit - loaded + round(loaded * self._load_cost)
            self.store.hits += loaded
            prefill.work += work
            prefill.backlog += work - guess
            prefill.busy_since, prefill.credited = self._now, 0
            self.events.enter(work / self._rate, 0, finish, (work,))

        def finish(work: int) -> None:
            forget()
            self.store.put(whole)
            prefill.add_load(-1, prefill.credited - work)
            prefill.queue.popleft()
            if prefill.queue:
                prefill.queue[0]()
            self.waits.append(self._now - arrived)
            decode.cache(keys, tokens)
            decode.work += output
            self.events.enter(output / DECODE_RATE, 0, decode.add_load, (-1, -tokens))

        prefill.queue.append(start)
        if len(prefill.queue) == 1:
            start()


def simulate(trace: Sequence[Arrival], scenario: Scenario, policy: Policy) -> dict[str, float]:
    """A hit rate is the share of the prompts' tokens that were not computed, or not pulled."""
    simulation = _Simulation(scenario, policy)
    for request in trace:
        seconds = (request.timestamp - trace[0].timestamp) / 1000
        simulation.events.enterabs(seconds, 1, simulation.arrive, (request,))
    simulation.events.run()
    tokens, waits = sum(request.input_length for request in trace), sorted(simulation.waits)
    stored = simulation.store.hits / tokens
    return {
        "requests": len(waits),
        "hit_rate": sum(each.hits for each in simulation.prefills) / tokens + stored,
        "store_hit_rate": stored,
        "load_skew": _skew(simulation.prefills),
        "ttft_mean_s": fmean(waits),
        "ttft_p99_s": waits[len(waits) * 99 // 100],
        "decode_hit_rate": sum(worker.hits for worker in simulation.decodes) / tokens,
        "decode_load_skew": _skew(simulation.decodes),
    }


def _keys(hash_ids: Sequence[int]) -> list[bytes]:
    """Chain the ids like real keys, since a block helps only behind the same prefix."""
    parent, keys = b"", []
    for each in hash_ids:
        keys.append(parent := hashlib.sha256(b"%b%d" % (parent, each)).digest())
    return keys


def _skew(workers: Sequence[_SimulatedWorker]) -> float:
    """Return the tokens that the busiest worker computed or generated, over the mean."""
    work = [worker.work for worker in workers]
    return max(work) / fmean(work) if any(work) else 1.0
