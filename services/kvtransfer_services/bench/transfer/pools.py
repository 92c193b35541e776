"""The source pool's contents as a formula, so that another process can verify every byte."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvtransfer import Connector, KVLayout, PagedCache, Prompt, Ticket
from kvtransfer.errors import PeerUnavailableError
from kvtransfer_services.bench.transfer.baselines import PEERS, serve_stream
from kvtransfer_services.bench.transfer.shapes import SHAPES, BlockTables, Shape

_ODD = -0x61C8864680B583EB
"""Multiplying by an odd number keeps 64-bit words distinct, and spreads them over all bytes."""


def _words(source: KVLayout, plane: int, rows: Tensor, heads: range) -> Tensor:
    """What those rows of the source pool hold, as `[rows, heads, words]`. No word is zero."""
    held = source.planes[plane]
    per_head = held.channels * held.itemsize // 8
    columns = torch.arange(heads.start * per_head, heads.stop * per_head, device=rows.device)
    places = ((plane << 48) + (rows << 16) + 1)[:, None] + columns
    return places.mul_(_ODD).view(len(rows), len(heads), per_head)


def _rows(cache: PagedCache, plane: int) -> Tensor:
    return cache.view(*cache.layout.planes[plane].key).flatten(0, 1).view(torch.int64)


def fill(source: PagedCache) -> None:
    for index, plane in enumerate(source.layout.planes):
        rows = _rows(source, index)
        every = torch.arange(len(rows), device=rows.device)
        rows.copy_(_words(source.layout, index, every, plane.heads))


def check_and_clear(destination: PagedCache, shape: Shape, tables: BlockTables) -> bool:
    """Whether the tokens arrived intact. It zeroes them, so the whole pool should be zero again."""
    read, written = (torch.from_numpy(rows).to(destination.device) for rows in shape.rows(tables))
    intact = True
    for index, plane in enumerate(destination.layout.planes):
        rows = _rows(destination, index)
        intact &= torch.equal(rows[written], _words(shape.source, index, read, plane.heads))
        rows[written] = 0
    return intact


def is_clear(cache: PagedCache) -> bool:
    return not any(tensor.view(torch.int64).count_nonzero() for tensor in cache.tensors)


class SourceProcess:
    def __init__(self, shape: str, tokens: int, transport: str, device: str, threads: int) -> None:
        arguments = map(str, (shape, tokens, transport, device, threads))
        command = [sys.executable, "-m", __name__, *arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self._process.pid

    def ask(self, what: str, *arguments: object) -> Any:
        """Call one of `_serve`'s services."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps([what, *arguments]).encode() + b"\n")
        self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            raise PeerUnavailableError("the benchmark's source process has ended")
        return json.loads(line)

    def offer(self, tables: BlockTables, salt: str = "") -> Ticket:
        return Ticket.from_bytes(bytes.fromhex(self.ask("offer", tables.theirs.tolist(), salt)))

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _serve(name: str, tokens: str, transport: str, device: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The peers log to standard output.
    torch.set_num_threads(1)
    shape = replace(SHAPES[name], tokens=int(tokens))
    cache = PagedCache.allocate(shape.source, shape.pool_blocks(shape.source), device)
    fill(cache)
    peers = {name: kind(cache) for name, kind in PEERS.items()}
    connector = Connector(cache, listen="127.0.0.1:0", transport=transport, threads=int(threads))

    def offer(blocks: list[int], salt: str) -> str:
        return bytes(connector.offer(Prompt(range(shape.tokens), salt=salt), blocks).ticket).hex()

    with connector:
        services: dict[str, Any] = {
            "offer": offer,
            "peer": lambda name: peers[name].serve(),
            "stream": serve_stream,
            "ready": lambda: True,
        }
        for line in sys.stdin:
            what, *arguments = json.loads(line)
            print(json.dumps(services[what](*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
