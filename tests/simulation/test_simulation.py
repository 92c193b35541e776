"""The simulation runs in a process of its own. A failure prints its seed, and how to replay it."""

import itertools
import json
import subprocess
import sys

import pytest

from tests.cluster import environment

EVERY_ORDER = {
    " < ".join(order)
    for order in itertools.permutations(["abort", "expiry", "restart", "completion"])
}
FAULTS = {"delay", "drop", "duplicate", "flip", "freeze", "restart", "stalled copy"}
ENDINGS = {"disaggregated", "recomputed", "cancelled", "corrupt_data", "lease_expired"}


def simulate(arguments, **env):
    command = [sys.executable, "-m", "tests.simulation", *arguments.split()]
    ran = subprocess.run(command, capture_output=True, text=True, env=environment(**env))
    reports = [json.loads(line) for line in ran.stdout.splitlines()]
    assert reports and ran.returncode == any(each["violation"] for each in reports), ran.stderr
    return reports


def check(report):
    assert report["violation"] is None, report["violation"]
    return report["seen"].keys()


def test_a_quick_run_holds_every_invariant_and_depends_on_its_seeds_alone():
    cluster, orders, ranks = simulate("cluster orders ranks --seeds 0:60")
    assert check(cluster) >= FAULTS | ENDINGS
    assert len(check(orders) & EVERY_ORDER) >= 12 and check(ranks) >= {"receipts", "lease_revoked"}
    assert simulate("cluster --seeds 0:60", PYTHONHASHSEED="1") == [cluster]


@pytest.mark.thorough
def test_each_planted_bug_is_found_and_its_seed_printed():
    found = {
        "no-confirmation": "unconfirmed KV",
        "empty-confirmation": "wrong KV",
        "early-confirmation": "wrong KV",
        "dead-owner-trusted": "wrong KV",
        "word-ended-late": "wrong KV",
        "claim-not-atomic": "a replay",
        "lanes-not-drained": "a late write",
        "no-quarantine": "a late write",
        "slots-not-leased": "wrong KV",
        "table-not-emptied": "freed twice",
        "no-expiry": "a leak",
    }
    reports = simulate(" ".join(["cluster --seeds 0:500", *(f"--bug {bug}" for bug in found)]))
    assert [report["bug"] for report in reports] == list(found)
    for report in reports:
        seed = report["runs"] - 1
        assert found[report["bug"]] in report["violation"]
        assert f"--seeds {seed}:{seed + 1}" in report["violation"]


@pytest.mark.thorough
def test_abort_expiry_completion_and_restart_in_every_order_and_place():
    [report] = simulate("orders")
    assert check(report) >= EVERY_ORDER


@pytest.mark.thorough
@pytest.mark.parametrize("scenario", ["cluster", "ranks"])
def test_many_seeds(scenario):
    [report] = simulate(f"{scenario} --seeds 0:3000")
    assert check(report) >= {"receipts", "corrupt_data", "lease_expired"}
