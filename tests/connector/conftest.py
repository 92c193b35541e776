import pytest

from kvtransfer import Connector, KVLayout, PagedCache
from tests.cells import gqa
from tests.ranks import write

TOKENS, TABLES = list(range(40)), [[3, 1, 2]]


@pytest.fixture
def make_source(opened):
    """The blocks of TABLES hold the KV of TOKENS."""

    def make(device="cpu", kind=Connector, **options):
        cache = PagedCache.allocate(KVLayout.from_parts("m", gqa()), 4, device)
        write(cache, TABLES, range(len(TOKENS)))
        return opened(kind(cache, **{"listen": "127.0.0.1:0", **options}))

    return make


@pytest.fixture
def make_reader(opened):
    def make(device="cpu", model="m", **options):
        cache = PagedCache.allocate(KVLayout.from_parts(model, gqa()), 4, device)
        return opened(Connector(cache, **options))

    return make
