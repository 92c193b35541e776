"""`verify_checksums`, on every transport."""

import pytest
import torch

from kvtransfer import KVLayout, PagedCache, Sharding, Ticket
from kvtransfer.connector.reader.connections import SourceConnection
from kvtransfer.connector.reader.manager import PullTask
from kvtransfer.errors import CorruptDataError
from kvtransfer.transport import sink
from kvtransfer.transport.chunks.checksums import ChecksumSender
from tests.cells import gqa
from tests.ranks import connect, holds, shuffled_tables, write

TOKENS = 700


@pytest.fixture
def pair(opened, device, transport):
    """Two source ranks, and a reader of another layout."""

    def make(dtype="bfloat16", **options):
        sources = []
        for rank in range(2):
            parts = gqa(heads=4, channels=128, dtype="bfloat16")
            layout = KVLayout.from_parts("m", parts, sharding=Sharding(tp=2), rank=rank)
            blocks, tables = shuffled_tables(layout, TOKENS, rank)
            write(cache := PagedCache.allocate(layout, blocks, device), tables, range(TOKENS))
            sources.append((opened(connect(cache, listen="127.0.0.1:0")), tables))
        parts = gqa(heads=4, channels=128, dtype=dtype)
        layout = KVLayout.from_parts("m", parts, block_size=24, order="hnd")
        blocks, tables = shuffled_tables(layout, TOKENS, 2)
        cache = PagedCache.allocate(layout, blocks, device)
        reader = opened(connect(cache, transport=transport, **options))

        def pull():
            tickets = [source.offer(range(TOKENS), theirs).ticket for source, theirs in sources]
            return reader.pull(Ticket.merge(tickets), range(TOKENS), tables).result()

        return pull, cache, tables

    return make


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_source_hashes_every_byte_that_was_pulled(pair, monkeypatch, transport, dtype):
    deliver, hashed = ChecksumSender.deliver, []
    monkeypatch.setattr(
        ChecksumSender,
        "deliver",
        lambda self, chunk: hashed.append(chunk.nbytes) or deliver(self, chunk),
    )
    pull, cache, tables = pair(dtype, verify_checksums=True)
    receipt = pull()
    assert (receipt.transport, receipt.bytes) == (transport, sum(hashed))
    assert receipt.converted == (dtype != "bfloat16")
    assert receipt.converted or holds(cache, tables, range(TOKENS))


@pytest.mark.parametrize("verify", [False, True])
def test_a_bit_that_flips_on_landing_is_caught_only_with_the_option(pair, monkeypatch, verify):
    pull, cache, tables = pair(verify_checksums=verify)
    read = SourceConnection.read

    def damaged(peer, moves, claim, sink):
        read(peer, moves, claim, sink)
        if 3 in moves[0].dst.heads:
            cache.view(1, "v").view(torch.int16)[tables[0][-1], 3, 3, 127] ^= 1

    monkeypatch.setattr(SourceConnection, "read", damaged)
    if verify:
        with pytest.raises(CorruptDataError, match="differs from its source"):
            pull()
    else:
        assert pull().tokens == TOKENS and not holds(cache, tables, range(TOKENS))


def test_a_bit_that_flips_before_its_conversion_is_caught(pair, monkeypatch):
    pull, *_ = pair("float32", verify_checksums=True)
    digest = sink.digest

    def damaged(packed):
        packed[-1] ^= 1
        return digest(packed)

    monkeypatch.setattr(sink, "digest", damaged)
    with pytest.raises(CorruptDataError, match="differs from its source"):
        pull()


def test_a_long_verification_keeps_its_lease(opened, monkeypatch):
    monkeypatch.setattr("kvtransfer.transport.chunks.checksums._CHUNK_BYTES", 64)
    monkeypatch.setattr("kvtransfer.connector.reader.manager._RENEW_SECONDS", 0)
    monkeypatch.setattr("kvtransfer.transport.chunks.client.POLL_SECONDS", 60)
    layout, renew, renewals = KVLayout.from_parts("m", gqa()), PullTask._renew, []
    monkeypatch.setattr(PullTask, "_renew", lambda *given: renewals.append(renew(*given)))
    source = opened(connect(PagedCache.allocate(layout, 1), listen="127.0.0.1:0"))
    reader = opened(connect(PagedCache.allocate(layout, 1), verify_checksums=True))
    assert reader.pull(source.offer(range(16), [0]).ticket, range(16), [0]).result().tokens == 16
    assert len(renewals) >= 16 * 4
