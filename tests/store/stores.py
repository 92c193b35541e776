"""Stores in this process or their own, reached as a user reaches them."""

import random
from contextlib import ExitStack, contextmanager

from kvtransfer import Connector, KVLayout, PagedCache, Prompt, StoreClient
from kvtransfer_services.store.daemon import StoreDaemon
from kvtransfer_services.store.settings import StoreSettings
from tests.cells import Rank, gqa, rank_layouts
from tests.cluster import Program
from tests.ranks import holds, shuffled_tables, write

LAYOUT = KVLayout.from_parts("m", gqa(layers=2, heads=2, channels=8))
ENTRY_BYTES = 256 * 2 * 2 * 2 * 8 * 4


def tokens(length, first=0):
    """Prompts with one `first` are prefixes of one another, and their KV is salted by it."""
    return [first, *range(1, length)]


class User:
    """One rank that puts and gets."""

    def __init__(self, stack, address, layout=LAYOUT, device="cpu", longest=2048, **options):
        blocks, self.tables = shuffled_tables(layout, longest, seed=0)
        cache = PagedCache.allocate(layout, blocks, device)
        self.connector = stack.enter_context(Connector(cache, listen="127.0.0.1:0", **options))
        self.client = stack.enter_context(StoreClient(address, layout))

    def put(self, prompt):
        write(self.connector.cache, self.tables, range(len(prompt)), Prompt.of(prompt).tokens[0])
        offer = self.connector.offer(prompt, self.tables)
        stored = self.client.put(prompt, offer.ticket)
        assert offer.wait(10) == "released"
        return stored

    def get(self, prompt):
        """How many tokens came, once they have proved to be the right ones."""
        ticket = self.client.get(prompt)
        return self.pull(prompt, ticket) if ticket else 0

    def pull(self, prompt, ticket):
        for tensor in self.connector.cache.tensors:
            tensor.zero_()
        self.receipt = self.connector.pull(ticket, prompt[: ticket.tokens], self.tables).result()
        assert holds(self.connector.cache, self.tables, range(ticket.tokens), prompt[0])
        return ticket.tokens

    def tier(self, name):
        return self.client.stats().tiers[name]


@contextmanager
def store(entries=64, longest=2048, **settings):
    """A store in this process with room for that many entries, and a user of it."""
    settings = StoreSettings(**{"port": 0, "memory": entries * ENTRY_BYTES} | settings)
    with StoreDaemon(settings) as daemon, ExitStack() as stack:
        user = User(stack, daemon.address, longest=longest)
        user.address, user.stack = daemon.address, stack
        yield user


def deployment(opened, parts, length, sharding, **arrangement):
    """Ranks whose caches are checked cell by cell, each with its connector."""
    return connected(opened, rank_layouts(parts, sharding, **arrangement), length)


def connected(opened, layouts, length):
    ranks = [Rank(random.Random(number), at, length) for number, at in enumerate(layouts)]
    return [(rank, opened(Connector(rank.cache, listen="127.0.0.1:0"))) for rank in ranks]


def start(opened, *options, env=None):
    """A store as a process, and its address."""
    program = opened(Program("store", "--port", 0, *options, env=env))
    return program, program.wait_for(r"store ready on (\S+)")[1]
