"""The promise, under every kind of fault. CHAOS_SEED repeats a run's faults, but not its timing."""

import os
import secrets
import time

import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.fleet import DISK_BYTES, TOKEN_BYTES
from tests.chaos.storm import Storm, check_flat
from tests.load import Load

pytestmark = pytest.mark.chaos

ANSWERS, BITES = 5000, 100
WARM_ROUNDS = 2
MOST_SECONDS = 1500
HANG_SECONDS = 30


@pytest.mark.timeout(MOST_SECONDS + 600)
def test_the_right_tokens_whatever_fails(fleet, talks, capsys):
    seed, began = os.environ.get("CHAOS_SEED") or secrets.token_hex(4), time.monotonic()
    load = Load(fleet.routers, talks, seed, HANG_SECONDS)
    storm = Storm(fleet, load, seed)

    def tell(*words):
        with capsys.disabled():
            print(*words, flush=True)

    def enough():
        kinds = {(role, fault.__name__) for role in FAULTS for fault in FAULTS[role]}
        plenty = load.counts["answers"] >= ANSWERS and storm.bitten.total() >= BITES
        return plenty and kinds == set(+storm.bitten)

    tell(f"\nCHAOS_SEED={seed}, with logs in {fleet.folder}")
    while not enough():
        assert time.monotonic() - began < MOST_SECONDS, (load.counts, storm.bitten)
        storm.round()
        seconds, answers = time.monotonic() - began, load.counts["answers"]
        tell(f"{seconds:.0f} s: {answers} answers, {storm.bitten.total()} faults have bitten")

    tell(f"requests: {dict(load.counts)}; the slowest took {load.slowest:.1f} s")
    for kind in sorted(storm.struck):
        tell(*kind, f"bit {storm.bitten[kind]} times of {storm.struck[kind]}")
    for role, resources in storm.samples[0].items():
        tell(role, {name: [each[role][name] for each in storm.samples] for name in resources})
    check_flat(storm.samples[WARM_ROUNDS - 1], storm.samples[-1])

    counts = load.counts
    assert counts["disaggregated"] == counts["disaggregated over zmq"] > counts["answers"] / 3
    assert all(counts[way] for way in ("recomputed", "local", "local over store", "hung up"))
    assert fleet.total("prefill", "tokens pulled")
    assert fleet.total("store", "disk hits") and counts["several entries over store"]
    saved = sum(fleet.total(role, "store saved_tokens") for role in ("prefill", "decode"))
    tell(f"the store took in {saved * TOKEN_BYTES / DISK_BYTES:.0f} times its disk")
    assert saved * TOKEN_BYTES > 10 * DISK_BYTES
