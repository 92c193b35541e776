"""`local` for memory that we did not allocate."""

import ctypes
import errno

import pytest

from kvtransfer import Connector, KVLayout, PagedCache, Sharding
from kvtransfer.errors import TransportUnavailableError
from kvtransfer.transport.local import process_vm
from tests.cells import gqa
from tests.ranks import RankProcess, holds, private_pool, shuffled_tables

TOKENS = 700
PARTS = gqa(layers=3, heads=4, channels=64, dtype="bfloat16")
SOURCE = KVLayout.from_parts("m", PARTS, block_size=16)


@pytest.fixture(scope="module")
def source():
    with RankProcess(SOURCE, TOKENS, allocate=private_pool) as process:
        yield process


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
def test_private_memory_is_read_by_the_kernel(opened, source, monkeypatch, arrangement):
    read_spans, sizes = process_vm.read_spans, []

    def counted(pid, starts, lengths, address):
        assert pid == source.process.pid
        sizes.append(lengths.sum())
        read_spans(pid, starts, lengths, address)

    monkeypatch.setattr(process_vm, "read_spans", counted)
    receipt, _ = pull(opened, source, KVLayout.from_parts("m", PARTS, **arrangement))
    assert receipt.transport == "local"
    assert sum(sizes) >= receipt.bytes > 0


def test_private_k_beside_v_is_read_once(opened, monkeypatch):
    layout, read_spans, sizes = (
        KVLayout.from_parts("m", PARTS, order="lbnhpd"),
        process_vm.read_spans,
        [],
    )
    source = opened(RankProcess(layout, TOKENS, allocate=private_pool))
    monkeypatch.setattr(
        process_vm, "read_spans", lambda *a: sizes.append(a[2].sum()) or read_spans(*a)
    )
    receipt, _ = pull(opened, source, layout)
    assert sum(sizes) == receipt.bytes + 1  # One byte is the probe's.


def test_where_the_kernel_forbids_it_auto_falls_back_and_says_why(
    opened, source, monkeypatch, caplog
):
    def refused(*_):
        ctypes.set_errno(errno.EPERM)
        return -1

    monkeypatch.setattr(process_vm, "_process_vm_readv", lambda: refused)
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
