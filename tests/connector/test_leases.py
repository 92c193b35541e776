from itertools import count, product

import numpy as np
import pytest

from kvtransfer import errors
from kvtransfer.connector.source.leases import Lease, LeaseState, LeaseTable
from kvtransfer.native import leases
from kvtransfer.transport.table import OwnTable

ID, PULL, BINDING = b"lease", b"pull", ("m", b"prompt")


_shared, _generations = OwnTable(), count(step=2)


def table_with_lease(filled=10):
    """All share one lease table in memory, as the leases of one source do over time."""
    table = LeaseTable(_shared, "m", ttl=8)
    table._generation = next(_generations)
    table.open(Lease(ID, b"prompt", tokens=10, tables=[np.arange(1)], deadline=100))
    table.advance(ID, filled, None, now=0)
    return table


def test_every_order_of_abort_expiry_and_completion_frees_once():
    events = {
        "confirm": lambda table, now: table.confirm(ID, PULL, 0, now),
        "release": lambda table, now: table.release(ID, PULL, 0, now),
        "revoke": lambda table, now: table.revoke(ID, now),
        "renew": lambda table, now: table.renew(ID, PULL, now),
        "late": lambda table, now: None,
    }
    endings = {"confirm": "released", "release": "released", "revoke": "revoked", "late": "expired"}
    for order in product(events, repeat=5):
        table, now, confirmed = table_with_lease(), 0, []
        table.claim(ID, PULL, 0, 1, BINDING, now)
        for name in order:
            now += 8 if name == "late" else 0
            try:
                events[name](table, now)
                confirmed += [True] if name == "confirm" else []
            except errors.TransferError:
                confirmed += [False] if name == "confirm" else []
        table.expire(now + 8)
        first = next((name for name in order if name != "renew"), "late")
        assert [lease.state for lease in table.take_ended()] == [endings[first]], order
        assert confirmed == [first == "confirm"] * order.count("confirm"), order
        assert len(table) == 0 and not table.take_ended()


def test_a_lease_ends_after_its_last_reader():
    table = table_with_lease()
    for reader in (0, 1):
        table.claim(ID, PULL, reader, 3, BINDING, 0)
    table.confirm(ID, PULL, 0, 0)
    table.release(ID, PULL, 1, 0)
    for pull, reader in [(PULL, 1), (PULL, 3), (b"other", 2), (b"", 2)]:
        table.release(ID, pull, reader, 0)
    assert len(table) == 1
    with pytest.raises(errors.LeaseLostError):
        table.confirm(ID, PULL, 1, 0)
    table.release(ID, PULL, 2, 0)
    assert [lease.state for lease in table.take_ended()] == [LeaseState.RELEASED]


@pytest.mark.parametrize(("pull", "reader", "readers"), [(b"x", 1, 2), (PULL, 0, 2), (PULL, 1, 3)])
def test_any_other_claim_is_a_replay(pull, reader, readers):
    table = table_with_lease()
    table.claim(ID, PULL, 0, 2, BINDING, 0)
    with pytest.raises(errors.TicketReplayedError):
        table.claim(ID, pull, reader, readers, BINDING, 0)


def test_an_unclaimed_lease_ages_only_once_it_is_full():
    table = table_with_lease(filled=5)
    table.renew(ID, b"", 1)
    table.advance(ID, 10, None, 50)
    table.expire(57.9)
    assert len(table) == 1
    table.expire(58)
    assert [lease.state for lease in table.take_ended()] == [LeaseState.EXPIRED]


def test_filling_does_not_keep_a_dead_readers_lease_alive():
    table = table_with_lease(filled=0)
    table.claim(ID, PULL, 0, 1, BINDING, 0)
    table.advance(ID, 10, None, 7)
    table.expire(8)
    assert len(table) == 0


def test_no_renewal_passes_the_deadline():
    table = table_with_lease()
    for now in range(0, 100, 5):
        table.renew(ID, b"", now)
    with pytest.raises(errors.LeaseExpiredError):
        table.renew(ID, b"", 100)


@pytest.mark.parametrize("left_behind", [-5000, 0], ids=["a claim", "a release"])
def test_a_reader_that_dies_halfway_through_an_operation_costs_only_the_ttl(left_behind):
    table = table_with_lease(filled=5)
    _shared.words[(table._live[ID].slot + leases.PULL) // 8] = left_behind
    table.expire(1)
    table.advance(ID, 10, None, 2)
    table.expire(10)
    assert [lease.state for lease in table.take_ended()] == [LeaseState.EXPIRED]
