import pytest

from kvtransfer import Connector, KVLayout, PagedCache
from tests.cells import gqa
from tests.ranks import write


@pytest.fixture
def make_source(opened):
    """Its blocks 3, 1 and 2 hold 40 tokens."""

    def make(device="cpu", **options):
        cache = PagedCache.allocate(KVLayout.from_parts("m", gqa()), 4, device)
        write(cache, [[3, 1, 2]], range(40))
        return opened(Connector(cache, **{"listen": "127.0.0.1:0", **options}))

    return make


@pytest.fixture
def make_reader(opened):
    def make(device="cpu", model="m", **options):
        cache = PagedCache.allocate(KVLayout.from_parts(model, gqa()), 4, device)
        return opened(Connector(cache, **options))

    return make
