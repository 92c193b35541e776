"""Ranks as real processes, which a test can have offer and pull, and can freeze and kill."""

import ctypes
import hashlib
import multiprocessing
import os
import random
import signal
import threading

import psutil
import torch

from kvtransfer import Connector, PagedCache, Ticket, Trust
from tests.waiting import wait_until

# Children fork from a server that has done the slow imports, and has started no thread.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.ranks"])


RDMA_PORT = os.environ.get("TEST_RDMA_PORT")
"""Set in the guest of `make test-rdma`, whose only network is its own."""


def connect(cache, **options):
    fabric = {"ucx_devices": RDMA_PORT, "trust": Trust(insecure=True)} if RDMA_PORT else {}
    return Connector(cache, **fabric | options)


def shuffled_tables(layout, tokens, seed):
    """Returns the size of a pool with a few blocks to spare, and tables drawn from it."""
    blocks = max(group.blocks(tokens) for group in layout.groups) + 3
    rng = random.Random(seed)
    return blocks, [rng.sample(range(blocks), group.blocks(tokens)) for group in layout.groups]


def _held(cache, tables, plane, tokens):
    """Which of `tokens` a rank holds, and the index of their rows in a plane's view."""
    group = cache.layout.groups[plane.group]
    every = torch.arange(tokens.start, tokens.stop, device=cache.device)
    mine = every[every // group.interleave % group.ranks == group.rank]
    rows = mine // (group.interleave * group.ranks) * group.interleave + mine % group.interleave
    table = torch.tensor(tables[plane.group], dtype=torch.int64, device=cache.device)
    return mine, (table[rows // group.block_size], rows % group.block_size)


def _values(plane, tokens, salt):
    """Bits that depend on the layer, part, token, head and channel, and on no layout."""
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32}[plane.itemsize]
    seed = hashlib.sha256(repr((plane.key, salt)).encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(seed[:4]))
    shape = plane.heads.stop, plane.channels
    columns = torch.randint(1 << 31, shape, generator=generator)[plane.heads.start :]
    columns, mixed = columns.to(tokens.device, kind), (tokens * 2654435761 >> 7).to(kind)
    return mixed[:, None, None] * (columns | 1) + (tokens >> 8).to(kind)[:, None, None] + columns


def write(cache, tables, tokens, salt=0):
    for plane in cache.layout.planes:
        mine, rows = _held(cache, tables, plane, tokens)
        values = _values(plane, mine, salt)
        cache.view(*plane.key).view(values.dtype)[rows] = values


def holds(cache, tables, tokens, salt=0):
    for plane in cache.layout.planes:
        mine, rows = _held(cache, tables, plane, tokens)
        values = _values(plane, mine, salt)
        if not torch.equal(cache.view(*plane.key).view(values.dtype)[rows], values):
            return False
    return True


def private_pool(layout, blocks, device):
    """As an engine would allocate it: a tensor at a time, and not to be shared."""
    if device == "cuda":
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    pages = [planes[0].strides.block for planes in layout.tensors.values()]
    tensors = [torch.zeros(blocks, page, dtype=torch.uint8, device=device) for page in pages]
    return PagedCache(layout, tensors)


class _Served:
    def __init__(self, layout, tokens, device, options):
        torch.set_num_threads(1)
        blocks, self.tables = shuffled_tables(layout, tokens, os.getpid())
        self.cache = options.pop("allocate", PagedCache.allocate)(layout, blocks, device)
        self.connector = connect(self.cache, **{"listen": "127.0.0.1:0", **options})
        self.filled = 0

    def address(self):
        return self.connector.address

    def leases(self):
        return self.connector.leases

    def offer(self, tokens, filled=None):
        self.current = self.connector.offer(range(tokens), self.tables, filled=0)
        self.filled = 0
        self.advance(tokens if filled is None else filled)
        return bytes(self.current.ticket)

    def advance(self, filled):
        write(self.cache, self.tables, range(self.filled, filled))
        self.current.advance(filled)
        self.filled = filled

    def pull(self, ticket, tokens, readers, rank):
        """Starts it. `receipt` waits for it."""
        for tensor in self.cache.tensors:
            tensor.zero_()
        arguments = Ticket.from_bytes(ticket), range(tokens), self.tables
        self.pulling = self.connector.pull(*arguments, readers=readers, rank=rank)

    def receipt(self):
        return self.pulling.result(120)

    def is_done(self):
        return self.pulling.done()

    def holds(self, tokens):
        return holds(self.cache, self.tables, range(tokens))

    def offer_as_is(self, tokens):
        self.current = self.connector.offer(range(tokens), self.tables)
        return bytes(self.current.ticket)

    def offer_many(self, tokens, count):
        """None is filled until `fill_many`."""
        write(self.cache, self.tables, range(tokens))
        self.many = [
            self.connector.offer(range(tokens), self.tables, filled=0) for _ in range(count)
        ]
        return [bytes(offer.ticket) for offer in self.many]

    def claimed(self):
        return sum(self.connector._lease_service._table._is_claimed(o._lease) for o in self.many)

    def fill_many(self):
        for offer in self.many:
            offer.advance(offer.ticket.tokens)

    def await_filled(self):
        """On a GPU, the watermark rises only once the device has done the writes."""
        wait_until(lambda: self.current._lease.filled.tokens == self.filled)

    def hold_python(self, fifo):
        """Keep Python's lock from the moment that the FIFO is opened until it is closed."""
        library = ctypes.PyDLL(None)
        fd = library.open(os.fsencode(fifo), os.O_RDONLY)
        library.read(fd, ctypes.create_string_buffer(1), 1)
        os.close(fd)

    def ending(self):
        return self.current.wait(30)


def _serve(pipe, *arguments):
    served = _Served(*arguments)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(served, name)(*arguments))


class RankProcess:
    """Offers tokens `range(n)`, filled as `write` does."""

    def __init__(self, layout, tokens, device="cpu", **options):
        self._pipe, theirs = PROCESSES.Pipe()
        arguments = theirs, layout, tokens, device, options
        self.process = PROCESSES.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self._lock = threading.Lock()

    def call(self, name, *arguments):
        with self._lock:
            self._pipe.send((name, arguments))
            return self._pipe.recv()

    def offer(self, tokens, filled=None):
        return Ticket.from_bytes(self.call("offer", tokens, filled))

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
