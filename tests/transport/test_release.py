"""A connector of the release and one of today pair in both directions. Both run their own code."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from kvtransfer import KVLayout, PagedCache, Ticket
from kvtransfer.connector.reader.leases import RpcLeases
from kvtransfer.errors import LeaseRevokedError, TicketReplayedError
from tests.cells import gqa
from tests.cluster import environment
from tests.ranks import RDMA_PORT, connect, holds, write
from tests.release import released
from tests.waiting import wait_until

pytestmark = pytest.mark.skipif(bool(RDMA_PORT), reason="the guest has no git")

TOKENS, TABLES = 200, [[12, 3, 1, 2, 7, 9, 0, 4, 5, 6, 8, 11, 10]]
LAYOUT = KVLayout.from_parts("m", gqa(dtype="bfloat16"))
PEER = """
import json, sys
from kvtransfer import *
from kvtransfer.errors import KVTransferError, TransferError
from tests.cells import gqa
from tests.ranks import holds, write

def pool(dtype="bfloat16"):
    return PagedCache.allocate(KVLayout.from_parts("m", gqa(dtype=dtype)), 13)

def pull(ticket, tokens, tables, transport):
    with Connector(pool(), transport=transport, verify_checksums=True) as reader:
        try:
            pull = reader.pull(Ticket.from_bytes(bytes.fromhex(ticket)), range(tokens), tables)
            return pull.result().transport, holds(reader.cache, tables, range(tokens))
        except TransferError as error:
            return error.reason

def refusal(ticket, tokens, tables):
    with Connector(pool()) as reader:
        pull = reader.pull(Ticket.from_bytes(bytes.fromhex(ticket)), range(tokens), tables)
        try:
            return repr(pull.result())
        except KVTransferError as error:
            return str(error)

def offer(tokens, tables, filled):
    global current
    write(source.cache, tables, range(tokens))
    current = source.offer(range(tokens), tables, filled=filled)
    return bytes(current.ticket).hex()

source = Connector(pool(), listen="127.0.0.1:0")
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


@pytest.fixture(scope="module")
def old():
    """Give it a call to make in a process of the release. It returns a wait for the result."""
    command, pipes = [sys.executable, "-c", PEER], {"stdin": -1, "stdout": -1, "text": True}
    with subprocess.Popen(command, env=environment(**released()), **pipes) as process:

        def call(expression):
            print(expression, file=process.stdin, flush=True)
            return lambda: json.loads(process.stdout.readline())

        yield call
        process.kill()


def offered(old, filled=None):
    return Ticket.from_bytes(bytes.fromhex(old(f"offer({TOKENS}, {TABLES}, {filled})")()))


def test_today_reads_the_release(old, opened, transport):
    reader = opened(
        connect(PagedCache.allocate(LAYOUT, 13), transport=transport, verify_checksums=True)
    )
    pull = reader.pull(ticket := offered(old, filled=50), range(TOKENS), TABLES)
    wait_until(lambda: holds(reader.cache, TABLES, range(50)))
    old(f"current.advance({TOKENS})")()
    assert pull.result().transport == transport and holds(reader.cache, TABLES, range(TOKENS))
    assert old("current.wait(30)")() == "released"
    [peer] = reader._pull_manager._connections._known.values()
    assert isinstance(peer.leases, RpcLeases)
    with pytest.raises(TicketReplayedError):
        reader.pull(ticket, range(TOKENS), TABLES).result()
    ticket = offered(old)
    old("current.revoke()")()
    with pytest.raises(LeaseRevokedError):
        reader.pull(ticket, range(TOKENS), TABLES).result()


def test_what_the_release_cannot_narrow_is_converted_by_the_reader(old, opened):
    layout = KVLayout.from_parts("m", gqa(dtype="float8_e5m2"))
    options = {"transport": "zmq", "allow_lossy": True, "verify_checksums": True}
    reader = opened(connect(PagedCache.allocate(layout, 13), **options))
    assert reader.pull(offered(old), range(TOKENS), TABLES).result().converted
    assert all(tensor.any() for tensor in reader.cache.tensors)


def test_the_release_reads_today(old, opened, transport):
    write(cache := PagedCache.allocate(LAYOUT, 13), TABLES, range(TOKENS))
    source = opened(connect(cache, listen="127.0.0.1:0"))

    def pull(offer):
        return old(f"pull({bytes(offer.ticket).hex()!r}, {TOKENS}, {TABLES}, {transport!r})")

    result = pull(offer := source.offer(range(TOKENS), TABLES, filled=50))
    wait_until(lambda: source._lease_service._table._is_claimed(offer._lease), 120)
    offer.advance(TOKENS)
    assert result() == [transport, True] and offer.wait(0) == "released"
    assert pull(offer)() == "ticket_replayed"
    (offer := source.offer(range(TOKENS), TABLES)).revoke()
    assert pull(offer)() == "lease_revoked"


@pytest.mark.parametrize("kind", [{"chunk": 256}, {"compression": 2}])
def test_the_release_refuses_a_kind_of_group_that_it_does_not_know(old, opened, kind):
    """Ten tokens fit one block either way, so nothing else would stop it."""
    layout = KVLayout.from_parts("m", [replace(part, **kind) for part in gqa(dtype="bfloat16")])
    source = opened(connect(PagedCache.allocate(layout, 13), listen="127.0.0.1:0"))
    ticket = bytes(source.offer(range(10), TABLES).ticket).hex()
    assert "block_size is 0" in old(f"refusal({ticket!r}, 10, {TABLES})")()
