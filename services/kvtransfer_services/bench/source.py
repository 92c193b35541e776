"""The benchmark's source process: for each block table on standard input, it prints a ticket."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from kvtransfer import Connector, PagedCache, Ticket
from kvtransfer.errors import PeerUnavailableError
from kvtransfer_services.bench import pattern
from kvtransfer_services.bench.shapes import SHAPES


@contextmanager
def source_process(
    shape: str, device: str, threads: int
) -> Iterator[Callable[[list[int]], Ticket]]:
    """Yields a function that has the source offer some blocks."""
    command = [sys.executable, "-m", __name__, shape, device, str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def offer(blocks: list[int]) -> Ticket:
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(blocks).encode() + b"\n")
            process.stdin.flush()
            if not (line := process.stdout.readline()):
                raise PeerUnavailableError("the benchmark's source process has ended")
            return Ticket.from_bytes(bytes.fromhex(line.decode()))

        try:
            yield offer
        finally:
            process.kill()


def _serve(name: str, device: str, threads: str) -> None:
    torch.set_num_threads(1)
    shape = SHAPES[name]
    cache = PagedCache.allocate(shape.source, shape.pool_blocks(shape.source), device)
    pattern.fill(cache)
    with Connector(cache, listen="127.0.0.1:0", threads=int(threads)) as connector:
        for line in sys.stdin:
            ticket = connector.offer(range(shape.tokens), json.loads(line)).ticket
            print(bytes(ticket).hex(), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
