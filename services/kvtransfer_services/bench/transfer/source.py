"""The benchmark's source process. It answers each line of JSON on standard input with another."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import Any

import torch

from kvtransfer import Connector, PagedCache, Prompt, Ticket
from kvtransfer.errors import PeerUnavailableError
from kvtransfer_services.bench.transfer import pattern
from kvtransfer_services.bench.transfer.limits import serve_stream
from kvtransfer_services.bench.transfer.peers import PEERS
from kvtransfer_services.bench.transfer.shapes import SHAPES, Tables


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

    def offer(self, tables: Tables, salt: str = "") -> Ticket:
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
    pattern.fill(cache)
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
