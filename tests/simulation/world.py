"""Workers whose model is a hash, and the invariants that are checked as they run.

1. Unconfirmed KV is never used, and no step reads KV that is not its own prompt's.
2. A block that may still be written is never reused.
3. Nothing is freed twice.
4. Everything is freed in the end, and nothing hangs.
"""

import logging
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from greenlet import getcurrent
from kvtransfer.kernels.cpu import CpuKernel

from kvtransfer import KVLayout, PagedCache, Part
from kvtransfer_services.engine.request import Limits
from kvtransfer_services.engine.runner import Output
from kvtransfer_services.engine.scheduler import BlockPool
from tests.simulation import clock, network, product
from tests.simulation.clock import Violation

LAYERS, VOCABULARY, MAX_LENGTH = 2, 50, 24
PARTS = [Part(layer, "latent", 1, 8, "uint8") for layer in range(LAYERS)]
TRANSPORTS = ("local", "ucx", "ucx packed", "zmq")


def kv_of(tokens, layer):
    """Like a model's, it depends on every token so far."""
    return zlib.crc32(bytes(tokens), layer + 1)


def next_token(tokens):
    return kv_of(tokens, LAYERS) % VOCABULARY


class Pool:
    """A cache, with a count for each block of the times that it was freed."""

    def __init__(self, layout, blocks):
        self.memory = torch.zeros(
            LAYERS, blocks, layout.bytes_per_block // LAYERS, dtype=torch.uint8
        )
        self.cache = PagedCache(layout, list(self.memory))
        self.cells, self.frees = self.memory.numpy().view(np.int64), [0] * blocks
        self.cache.pool = self
        _pools.append(self)

    def free(self, block, cached=False):
        self.frees[block] += 1
        if not cached:  # Its next user may come at any time.
            self.cells[:, block] = -1


_pools = []
"""Also keeps a dead worker's memory, which a late read may still touch."""


def check_write(address):
    """The writer's pull must have held the block ever since it began."""
    if getcurrent().target is not None:
        pool, frees = getcurrent().target
        if 0 <= (offset := address - pool.memory.data_ptr()) < pool.memory.numel():
            block = offset // pool.memory.shape[2] % len(frees)
            if pool.frees[block] != frees[block]:
                raise Violation(f"a late write: block {block} was freed while a pull wrote to it")


class Kernel(CpuKernel):
    def run(self, copies):
        for copy in copies:
            if clock.current:
                network.current.travel()
                network.current.point(
                    "a copy lands" if getcurrent().target else "a chunk is packed"
                )
                for address in np.add.outer(copy.dst.planes, copy.dst.runs).flat:
                    check_write(address)
            super().run([copy])


class Model:
    """In the runner's place. It checks all the KV that a step would attend to."""

    def __init__(self, pool):
        self.cells = pool.cells

    def step(self, spans):
        size = self.cells.shape[2]
        for layer in range(LAYERS):
            clock.current.sleep(clock.current.random.uniform(0, 0.02))
            for span in spans:
                request = span.request
                for position in range(span.stop):
                    cell = layer, request.blocks[position // size], position % size
                    right = kv_of(request.tokens[: position + 1], layer)
                    if position >= span.start:
                        self.cells[cell] = right
                    elif self.cells[cell] != right:
                        raise Violation(f"wrong KV: a step read it at token {position}")
                if request.on_layer:
                    request.on_layer(span.stop, layer + 1)
                    network.current.point(f"layer {layer} is computed to token {span.stop}")
        return {span.request: Output(token=next_token(span.request.tokens)) for span in spans}


class Blocks(BlockPool):
    def release(self, table):
        blocks = list(table)
        if any(self._users[block] < 1 for block in blocks):
            raise Violation("a block was freed twice")
        super().release(table)
        for block in blocks:
            if not self._users[block]:
                self.memory.free(block, cached=block in self._key_of)


class Connector(product.connector.HostedConnector):
    def pull(self, ticket, prompt, blocks, *, rank=0, **options):
        def check(pull):
            confirmed = {(source.lease, rank) for source in ticket.sources}
            if not isinstance(pull._state.outcome, Exception):
                if not confirmed <= network.current.confirmed:
                    raise Violation("unconfirmed KV: a pull succeeded without its source's yes")
                network.current.seen["receipts"] += 1
            else:
                network.current.seen[pull._state.outcome.reason] += 1

        getcurrent().target = self.cache.pool, list(self.cache.pool.frees)
        pull = super().pull(ticket, prompt, blocks, rank=rank, **options)
        getcurrent().target = None
        pull.add_done_callback(check)
        return pull

    def check_idle(self):
        client = self._transports.context.chunks
        held = {
            "leases": self.leases,
            "pulls": len(self._pull_manager._deadlines),
            "credit": product.lanes._IN_ALL - client.credit._free,
        }
        if any(held.values()):
            raise Violation(f"a leak: {held}")


def choose(transport):
    """The connector's options for one of TRANSPORTS."""
    product.ucx.DIRECT_BYTES = 1 << 30 if transport == "ucx packed" else 0
    timeouts = {"peer_timeout": network.TIMEOUT, "lease_ttl": network.TIMEOUT}
    return {"transport": transport.split()[0], **timeouts}


def on(host, make):
    """Build something there, so that its threads die with that host."""
    made = []
    task = clock.current.spawn(lambda: made.append(make()), host)
    clock.current.wait(lambda: task.dead)
    return made[0]


class Node:
    """An address, at which one worker after another may run."""

    def __init__(self, role, number, **settings):
        self.name, port = f"{role} {number}", 1000 * (1 + (role == "decode")) + 2 * number
        self.settings = product.worker.WorkerSettings(
            role=role, model="m", port=port, data_port=port + 1, stall_timeout=6, **settings
        )
        self.start()

    def start(self):
        host = clock.Host(self.name)
        self.worker, self.host = on(host, lambda: product.worker.Worker(self.settings)), host

    def kill(self):
        clock.current.note(f"{self.name} is killed")
        self.host.dead = True
        self.worker.connector._transports._by_name["local"].close()
        self.worker.engine.cache.pool.cells[:] = -1

    def check_idle(self):
        self.worker.connector.check_idle()
        blocks, calls = self.worker.engine.pool.in_use, len(self.worker.active.calls)
        if blocks or calls:
            raise Violation(f"a leak: {self.name} has {blocks} blocks in use, and {calls} calls")


class Loader:
    limits = Limits(VOCABULARY, MAX_LENGTH, (), "")
    model = SimpleNamespace(num_hidden_layers=LAYERS)

    def __init__(self, settings):
        self.layout = KVLayout.from_parts("m", PARTS, block_size=settings.block_size)
        self.num_blocks = settings.num_blocks

    def load(self):
        pool = getcurrent().pool = Pool(self.layout, self.num_blocks)
        return Model(pool), pool.cache


def _blocks(*size):
    blocks = Blocks(*size)
    blocks.memory = getcurrent().pool
    return blocks


class _Errors(logging.Handler):
    def emit(self, record):
        if record.levelno >= logging.ERROR and not clock.current.over:
            raise Violation(f"an unexpected error was logged: {self.format(record)}")


def reset():
    _pools.clear()
    product.module("local.transport")._served.clear()


_kernel = Kernel(1)
logging.basicConfig(handlers=[_Errors()])
network.Agent.check_write = staticmethod(check_write)
product.connector.kernel_for = lambda *_: _kernel
product.worker.HostedConnector = Connector
product.engine.EngineLoader, product.engine.BlockPool = Loader, _blocks
