"""`kvtransfer bench router` runs. Its speeds are not asserted."""

import pytest
import uvloop

from kvtransfer_services.bench.router import load, rig


@pytest.fixture(scope="module")
def subject(model):
    with rig.subjects(model, None) as subjects:
        yield subjects["kvtransfer"]


def test_streams_are_all_open_at_once(subject, tokenizer):
    figures = uvloop.run(load.streams(subject, tokenizer, 64, 300))
    assert figures["complete"] == figures["most_at_once"] == 300


def test_the_other_loads_give_their_figures(subject, tokenizer):
    assert uvloop.run(load.latency(subject, tokenizer, 64, 10))["direct_ms"] > 0
    assert uvloop.run(load.memory(subject, tokenizer, 64, 50))["mib_after_50"] > 0
    assert load.decision(64, 4)["median_ms"] > 0
