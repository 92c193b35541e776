"""The two pools of a transfer benchmark, each in its own process.

The source's contents are a formula, so the destination can verify every byte.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvtransfer import Connector, KVLayout, PagedCache, Prompt, Ticket
from kvtransfer_services.bench.harness import ChildObject, timed
from kvtransfer_services.bench.transfer.baselines import PEERS, Fragments, serve_stream
from kvtransfer_services.bench.transfer.load import Kind, Load
from kvtransfer_services.bench.transfer.shapes import SHAPES, BlockTables

Pace = tuple[int, float, int, float]
"""The steps of other work and their seconds, in the source and then in the reader."""

_ODD = -0x61C8864680B583EB
"""Multiplying by an odd number keeps 64-bit words distinct, and spreads them over all bytes."""


def _words(source: KVLayout, plane: int, rows: Tensor, heads: range) -> Tensor:
    """Return what those rows of the source hold, as `[rows, heads, words]`. No word is zero."""
    held = source.planes[plane]
    per_head = held.channels * held.itemsize // 8
    columns = torch.arange(heads.start * per_head, heads.stop * per_head, device=rows.device)
    places = ((plane << 48) + (rows << 16) + 1)[:, None] + columns
    return places.mul_(_ODD).view(len(rows), len(heads), per_head)


def _rows(cache: PagedCache, plane: int) -> Tensor:
    return cache.view(*cache.layout.planes[plane].key).flatten(0, 1).view(torch.int64)


class SourcePool:
    """The filled pool in the child process. It serves us and every baseline."""

    def __init__(
        self, name: str, tokens: int, device: str, options: dict[str, Any], load: Kind
    ) -> None:
        torch.set_num_threads(1)
        other_work = Load(load)
        self.start_load, self.stop_load = other_work.start, other_work.stop
        shape = self._shape = replace(SHAPES[name], tokens=tokens)
        cache = PagedCache.allocate(shape.source, shape.pool_blocks(shape.source), device)
        for index, plane in enumerate(cache.layout.planes):
            rows = _rows(cache, index)
            every = torch.arange(len(rows), device=rows.device)
            rows.copy_(_words(cache.layout, index, every, plane.heads))
        self._cache, self._peers = cache, list[object]()
        self.serve_stream = serve_stream
        self._ours = Connector(cache, listen="127.0.0.1:0", **options)

    def serve_peer(self, name: str) -> tuple[str, list[int]]:
        self._peers.append(peer := PEERS[name](self._cache, reader=False))
        return peer.endpoint, self._cache.addresses.tolist()

    def ready(self) -> None:
        """Do nothing. Its answer shows that the pool is filled."""

    def offer(self, blocks: list[int], salt: str) -> str:
        prompt = Prompt(range(self._shape.tokens), salt=salt)
        return bytes(self._ours.offer(prompt, blocks).ticket).hex()


class PoolPair:
    """A filled pool in a child process and an empty one here, whose connectors take `options`."""

    def __init__(
        self,
        stack: ExitStack,
        name: str,
        tokens: int | None,
        device: str,
        options: dict[str, Any],
        load: Kind = "idle",
    ) -> None:
        torch.set_num_threads(1)  # torch's idle threads spin, and would slow the timed copy.
        shape = self.shape = replace(SHAPES[name], tokens=tokens or SHAPES[name].tokens)
        self.source = ChildObject(stack, SourcePool, name, shape.tokens, device, options, load)
        self._load, self._busy = Load(load), load != "idle"
        blocks = shape.pool_blocks(shape.destination)
        self.cache = PagedCache.allocate(shape.destination, blocks, device)
        self.connector = stack.enter_context(Connector(self.cache, **options))
        self.source.call("ready")

    def offer(self, tables: BlockTables, salt: str = "") -> Ticket:
        ticket = self.source.call("offer", tables.theirs.tolist(), salt)
        return Ticket.from_bytes(bytes.fromhex(ticket))

    def beside_load(self, work: Callable[[], object], paces: list[Pace] | None = None) -> float:
        """Time some work while both processes do their other work, and add its pace to `paces`."""
        if not self._busy:
            return timed(work)
        self.source.call("start_load")
        self._load.start()
        seconds, ours = timed(work), self._load.stop()
        steps, span = self.source.call("stop_load")
        if paces is not None:
            paces.append((steps, span, *ours))
        return seconds

    def connect_peer(self, name: str) -> Callable[[BlockTables], None]:
        endpoint, addresses = self.source.call("serve_peer", name)
        fragments = Fragments(self.shape, addresses, self.cache.addresses)
        return PEERS[name](self.cache, reader=True).connect(endpoint, fragments)

    def check_and_clear(self, tables: BlockTables) -> bool:
        """Return whether the tokens arrived intact, and zero them for the next transfer."""
        device, intact = self.cache.device, True
        read, written = (torch.from_numpy(rows).to(device) for rows in self.shape.rows(tables))
        for index, plane in enumerate(self.cache.layout.planes):
            rows = _rows(self.cache, index)
            intact &= rows[written].equal(_words(self.shape.source, index, read, plane.heads))
            rows[written] = 0
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return intact
