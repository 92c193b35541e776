"""A 2P2D fleet of processes rolls to new weights under load, against transformers in float32."""

import signal
from itertools import permutations

import pytest

from tests.checkpoints import retrained
from tests.cluster import START_SECONDS, Cluster
from tests.load import LoadOfTwoModels
from tests.waiting import wait_until

ROLES = {"P": "prefill", "D": "decode"}
ORDERS = sorted({"".join(order) for order in permutations("PPDD")})


@pytest.fixture(scope="module")
def model(llama):
    return llama


@pytest.mark.thorough
@pytest.mark.parametrize("order", ORDERS)
def test_no_request_is_lost_and_no_answer_is_mixed(model, tmp_path, opened, order):
    new = retrained(model, tmp_path, rows=range(0, 256, 8))
    options = "--device", "cpu", "--threads", 1, "--num-blocks", 256
    cluster = opened(Cluster(model, options=options, prefill=[(), ()], decode=[(), ()]))
    load = LoadOfTwoModels(cluster, model, new)
    with load.running(clients=3):
        load.await_answers(10)
        assert load.counts["old, disaggregated"] and not load.counts["new"]
        for step, letter in enumerate(order):
            role, index = ROLES[letter], order[:step].count(letter)
            before = cluster.workers(role)[index]["fingerprint"]
            cluster.programs[role][index].send_signal(signal.SIGTERM)
            assert cluster.programs[role][index].finish() == 0
            cluster.restart(role, index, "--model", new)

            def is_back(role=role, index=index, before=before):
                return cluster.workers(role)[index]["fingerprint"] not in (None, before)

            wait_until(is_back, START_SECONDS, every=0.2)
            load.await_answers(10)
    load.check()

    load.counts.clear()
    with load.running(clients=3):
        load.await_answers(10)
    load.check()
    assert load.counts["new, disaggregated"] == load.counts["answers"]
    assert [group["state"] for group in cluster.http.get("/cluster").json()["groups"]] == [
        "disaggregated"
    ]
    assert cluster.states() == ["ready"] * 4
