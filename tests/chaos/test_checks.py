"""Each of the storm's checks fails once the decode workers have the bug that it looks for."""

from random import Random

import pytest

from tests.chaos.faults import Scene, flip_kv
from tests.chaos.storm import CLIENTS, GROWTH, check_flat, sample
from tests.cluster import START_SECONDS
from tests.load import Load
from tests.waiting import wait_until

pytestmark = pytest.mark.chaos

NO_CHECKSUM = """
from unittest.mock import ANY
from kvtransfer.transport import zmq
from kvtransfer.transport.chunks import client as chunk_client
zmq.wire = type("NoTiles", (), {"CHUNK_BYTES": 0})
chunk_client.checksum = lambda *_: ANY
"""
LOST_BLOCK = """
from kvtransfer_services.engine.scheduler import BlockPool
release = BlockPool.release
def once(pool, table):
    BlockPool.release = release
    table.pop()
    release(pool, table)
BlockPool.release = once
"""
AT_EACH_REQUEST = """
import os, threading, time
from kvtransfer.errors import KVTransferError
from kvtransfer_services.worker.service import WorkerService
kept, decode = [], WorkerService.Decode
def faulty(*call):
    {}
    return decode(*call)
WorkerService.Decode = faulty
"""
LEAKS = """
    kept.append((b"1" * (1 << 20), open(os.devnull)))
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
"""


@pytest.fixture
def sabotage(fleet):
    def sabotage(code):
        for worker in fleet.roles["decode"]:
            worker.end()
            worker.start(sabotage=code)
        for worker in fleet.roles["decode"]:
            wait_until(worker.read, START_SECONDS, every=0.1)
        fleet.await_ready("decode")

    return sabotage


def test_damage_that_no_checksum_catches_is_a_wrong_answer(fleet, talks, sabotage):
    sabotage(NO_CHECKSUM)
    load = Load(fleet.routers, talks)
    with load.running(CLIENTS), flip_kv(Scene(fleet, load, fleet.roles["prefill"][0], Random(0))):
        wait_until(lambda: load.counts["wrong"], START_SECONDS)
    with pytest.raises(AssertionError, match="wrong"):
        load.check()


@pytest.mark.parametrize(
    ("bug", "problem", "patience"),
    [("time.sleep(600)", "hang", 1), ("raise KVTransferError('no')", "error", 60)],
)
def test_a_request_without_an_answer_is_a_problem(fleet, talks, sabotage, bug, problem, patience):
    sabotage(AT_EACH_REQUEST.format(bug))
    with Load(fleet.routers, talks, patience=patience).running(1) as load:
        wait_until(lambda: load.counts[problem])
    with pytest.raises(AssertionError, match=problem):
        load.check()


def test_one_lost_block_is_found(fleet, sabotage):
    sabotage("")
    fleet.check_idle()
    sabotage(LOST_BLOCK)
    with pytest.raises(AssertionError, match=r"held by \['decode 1', 'decode 2'\]"):
        fleet.check_idle(seconds=1)


def test_growth_is_found(fleet, talks, sabotage):
    sabotage(AT_EACH_REQUEST.format(LEAKS))
    before, first = sample(fleet), fleet.roles["decode"][0]
    with Load(fleet.routers, talks).running(2):
        wait_until(lambda: first.read()["work"] > 2 * max(GROWTH.values()), START_SECONDS, 0.1)
    with pytest.raises(AssertionError, match=r"decode: MiB.*decode: descriptors.*decode: threads"):
        check_flat(before, sample(fleet))
