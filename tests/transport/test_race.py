"""Whenever its owner revokes a lease and overwrites its blocks, a pull is exact or is refused."""

import pytest

from kvtransfer.connector.reader.leases import MappedLeases
from tests.ranks import RDMA_PORT
from tests.transport.race import race


def check(endings):
    print(dict(endings))
    assert not endings["wrong"]
    assert 0.3 < endings["won"] / endings.total() < 0.7
    assert endings["refused after bytes landed"]  # So only the confirmation stopped their use.


def test_a_short_race(device, transport):
    check(race(device, transport, pulls=2000 if device == "cpu" or RDMA_PORT else 10_000, seed=0))


@pytest.mark.thorough
def test_a_million_pulls_over_the_three_transports(transport):
    check(race("cpu", transport, pulls=333_334, seed=1))


def test_without_its_confirmation_a_pull_loses_the_race(monkeypatch):
    async def unconfirmed(*_):
        pass

    monkeypatch.setattr(MappedLeases, "call", unconfirmed)
    assert race("cpu", "local", 10**6, seed=0, until=lambda endings: endings["wrong"])["wrong"]
