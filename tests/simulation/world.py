"""Workers whose model is a hash, and the invariants that are checked as they run.

1. Unconfirmed KV is never used, and no step reads KV that is not its own prompt's.
2. A block that may still be written is never reused.
3. Nothing is freed twice, and no ticket is granted to two pulls.
4. Everything is freed in the end, and nothing hangs.
"""

import logging
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from greenlet import getcurrent

from kvtransfer import KVLayout, PagedCache, Part
from kvtransfer.native.tiles import Tile
from kvtransfer_services.engine.request import Limits
from kvtransfer_services.engine.runner import Output
from kvtransfer_services.engine.scheduler import BlockPool
from tests.simulation import clock, machine, network, product
from tests.simulation.clock import Violation

LAYERS, VOCABULARY, MAX_LENGTH = 2, 50, 24
PARTS = [Part(layer, "latent", 1, 8, "uint8") for layer in range(LAYERS)]
TRANSPORTS = ("local", "ucx", "ucx packed", "zmq", "zmq of the release")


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


def check_write(target, address):
    """The writer's pull must have held the block ever since it began."""
    if target is not None:
        pool, frees = target
        if 0 <= (offset := address - pool.memory.data_ptr()) < pool.memory.numel():
            block = offset // pool.memory.shape[2] % len(frees)
            if pool.frees[block] != frees[block]:
                raise Violation(f"a late write: block {block} was freed while a pull wrote to it")


def around(owner, name):
    """Replace a function of the product's by one that is given it first."""

    def replace(wrapper):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(real, *arguments))

    return replace


_targets = {}
"""By the address of a job's copies, the `network.target` of its pull."""


@around(product.module("transport.workers").Workers, "submit")
def _submit(submit, workers, job):
    _targets[job.fields.copies] = network.target.get()
    return submit(workers, job)


@around(product.jobs, "cut")
def _cut(cut, copies, index, into):
    getcurrent().target = _targets.get(copies)
    cut(copies, index, into)


@around(product.device, "run")
def _run_tile(run, stream, pid, address):
    tile = Tile(address)
    lands = tile.mode == product.jobs.STREAMING
    network.current.travel()
    network.current.point("a copy lands" if lands else "a chunk is packed")
    for plane in machine.words(tile.dst_planes, tile.planes) if lands else ():
        for run_offset in machine.words(tile.dst_runs, tile.runs):
            check_write(getcurrent().target, plane + run_offset)
    return run(stream, pid, address)


@around(product.leases, "operate")
def _operate(operate, table, bell, operation, address):
    leases, wires = product.leases, network.current
    name = {leases.CLAIM: "Claim", leases.CONFIRM: "Confirm"}.get(operation)
    if name:
        wires.point(f"{name} arrives")
    result, reader = operate(table, bell, operation, address), leases.Reader(address)
    if result >= 0 and operation == leases.CONFIRM:
        wires.confirmed.add((reader.key_0, reader.rank))
    granted = result >= 0 and operation == leases.CLAIM
    if granted and wires.claims.setdefault(reader.key_0, reader.pull) != reader.pull:
        raise Violation("a replay: one ticket was granted to two pulls")
    return result


@around(product.module("transport.table").SharedTable, "__init__")
def _map_table(init, table, *arguments):
    init(table, *arguments)
    machine.shared.append(range(table.address, table.address + product.leases.BYTES))
    _pools.append(table)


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
    native = True
    """If not, readers take it for a source of the first release."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._lease_service.description.data.native, self.host = self.native, getcurrent().host

    def pull(self, ticket, prompt, blocks, *, rank=0, **options):
        def check(pull):
            readers = (
                product.module("transport.table").pack_reader(s.lease) for s in ticket.sources
            )
            confirmed = {(int.from_bytes(key[:8], "little", signed=True), rank) for key in readers}
            if not isinstance(pull._state.outcome, Exception):
                if not confirmed <= network.current.confirmed:
                    raise Violation("unconfirmed KV: a pull succeeded without its source's yes")
                network.current.seen["receipts"] += 1
            else:
                network.current.seen[pull._state.outcome.reason] += 1

        before = network.target.set((self.cache.pool, list(self.cache.pool.frees)))
        pull = super().pull(ticket, prompt, blocks, rank=rank, **options)
        network.target.reset(before)
        pull.add_done_callback(check)
        return pull

    def die(self):
        """Its lease table stays as it is, while its memory, like a GPU's, is soon another's."""
        self.host.dead = True
        self._transports._by_name["local"].close()
        self.cache.pool.cells[:] = -1
        if clock.current.random.random() < 0.5:
            network.current.ports[self._transports._port.endpoint.port].hang_up()

    def check_idle(self):
        port, peers = self._transports._port, self._pull_manager._connections
        held = {
            "leases": len(self._lease_service._endings),
            "pulls": len(self._pull_manager._deadlines),
            "tasks": self._loop._tasks,
            "jobs": len(self._transports.context.workers._jobs),
            "connections": sum(peer.users for peer in [*peers._known.values(), *peers._retired]),
            "watchers": port._port.watching,
            "send buffers": port._buffers.view(3, -1)[:, :8].count_nonzero(),
        }
        if any(held.values()) and not self.host.dead:
            raise Violation(f"a leak: {held}")


def choose(transport):
    """The connector's options for one of TRANSPORTS."""
    product.ucx.DIRECT_BYTES = 1 << 30 if transport == "ucx packed" else 0
    product.ucx.FEW_FRAGMENTS = 0
    Connector.native = not transport.endswith("release")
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
        self.worker.connector.die()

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
    _targets.clear()
    product.module("transport.local")._served.clear()


logging.basicConfig(handlers=[_Errors()])
network.Agent.check_write = staticmethod(check_write)
product.worker.HostedConnector = Connector
product.engine.EngineLoader, product.engine.BlockPool = Loader, _blocks
