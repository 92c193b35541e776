"""`kvtransfer bench router` runs. Its speeds are not asserted."""

import pytest
import uvloop

from kvtransfer_services.bench import router as bench


@pytest.fixture(scope="module")
def subject(model):
    with bench.subjects(model, None) as subjects:
        yield subjects["kvtransfer"]


def test_streams_are_all_open_at_once(subject, tokenizer):
    figures = uvloop.run(bench.streams(subject, tokenizer, 64, 300))
    assert figures["complete"] == figures["most_at_once"] == 300


@pytest.mark.thorough
def test_the_other_loads_give_their_figures(subject, tokenizer):
    assert uvloop.run(bench.latency(subject, tokenizer, 64, 10))["direct_ms"] > 0
    assert uvloop.run(bench.memory(subject, tokenizer, 64, 50))["mib_after_50"] > 0
    assert uvloop.run(bench.fairness(subject, tokenizer, 64, 1))["flood_last_p99_ms"] > 0
    assert bench.decision(64, 4)["median_ms"] > 0
