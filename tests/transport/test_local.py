"""`local` for memory that we did not allocate."""

import ctypes
import errno
from types import SimpleNamespace

import pytest

from kvtransfer import Connector, KVLayout, PagedCache, Sharding
from kvtransfer.errors import TransportUnavailableError
from kvtransfer.transport import Sink, local
from tests.cells import gqa
from tests.ranks import RankProcess, holds, private_pool, shuffled_tables

TOKENS = 700
PARTS = gqa(layers=3, heads=4, channels=64, dtype="bfloat16")
SOURCE = KVLayout.from_parts("m", PARTS, block_size=16)


@pytest.fixture(scope="module")
def source():
    with RankProcess(SOURCE, TOKENS, allocate=private_pool) as process:
        yield process


@pytest.fixture
def read_from(monkeypatch):
    """The process and the copies of each step."""
    copy, steps = Sink.copy, []
    monkeypatch.setattr(Sink, "copy", lambda *given: steps.append(given[:0:-1]) or copy(*given))
    return steps


def pull(opened, source, layout=SOURCE, device="cpu", **options):
    blocks, tables = shuffled_tables(layout, TOKENS, seed=1)
    reader = opened(Connector(PagedCache.allocate(layout, blocks, device), **options))
    receipt = reader.pull(source.offer(TOKENS), range(TOKENS), tables, start=5).result()
    assert holds(reader.cache, tables, range(5, TOKENS))
    return receipt, reader


@pytest.mark.parametrize(
    "arrangement",
    [
        {},
        {"block_size": 24, "order": "hnd", "sharding": Sharding(tp=2), "rank": 1},
        {"transpose_k": True, "sharding": Sharding(tp=4, dcp=2), "rank": 3},
    ],
)
def test_private_memory_is_read_by_the_kernel(opened, source, read_from, arrangement):
    receipt, _ = pull(opened, source, KVLayout.from_parts("m", PARTS, **arrangement))
    assert receipt.transport == "local"
    assert {pid for pid, _ in read_from} == {source.process.pid}
    assert sum(copy.nbytes for _, copies in read_from for copy in copies) == receipt.bytes


def test_more_scattered_private_pages_than_one_call_takes_land_in_their_places(opened):
    layout = KVLayout.from_parts("m", PARTS, block_size=1)
    pull(opened, opened(RankProcess(layout, TOKENS, allocate=private_pool)), layout)


def test_private_k_beside_v_is_read_once(opened, read_from):
    layout = KVLayout.from_parts("m", PARTS, order="lbnhpd")
    pull(opened, opened(RankProcess(layout, TOKENS, allocate=private_pool)), layout)
    # A run's whole span is read, and here each span has only wanted bytes.
    assert all(
        copy.src.token_stride in (0, copy.row.nbytes) for _, its in read_from for copy in its
    )
    assert read_from


def test_private_memory_is_converted(opened, source):
    layout = KVLayout.from_parts("m", gqa(layers=3, heads=4, channels=64, dtype="float32"))
    blocks, tables = shuffled_tables(layout, TOKENS, seed=1)
    reader = opened(Connector(PagedCache.allocate(layout, blocks), verify_checksums=True))
    receipt = reader.pull(source.offer(TOKENS), range(TOKENS), tables).result()
    assert (receipt.transport, receipt.converted) == ("local", True)


def test_where_the_kernel_forbids_it_auto_falls_back_and_says_why(
    opened, source, monkeypatch, caplog
):
    def refused(*_):
        ctypes.set_errno(errno.EPERM)
        return -1

    library = SimpleNamespace(process_vm_readv=refused)
    monkeypatch.setattr(
        local, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda *_, **__: library})
    )
    with pytest.raises(TransportUnavailableError, match="ptrace_scope"):
        pull(opened, source, transport="local")
    receipt, reader = pull(opened, source)
    assert (receipt.transport, reader.fallbacks["local"]) == ("zmq", 1)
    assert "process_vm_readv is refused (Operation not permitted)" in caplog.text


@pytest.mark.gpu
def test_gpu_memory_that_cannot_be_exported_falls_back_and_says_why(opened, caplog):
    source = opened(RankProcess(SOURCE, TOKENS, "cuda", allocate=private_pool))
    receipt, reader = pull(opened, source, device="cuda")
    assert (receipt.transport, reader.fallbacks["local"]) == ("zmq", 1)
    assert "expandable_segments" in caplog.text
