"""`kvtransfer bench trace`: its arithmetic by hand, and the policy on traces of several kinds."""

import gzip
import itertools
import json
import random

import pytest
from typer.testing import CliRunner

from kvtransfer.errors import ConfigError
from kvtransfer_services.bench.trace import Arrival, Scenario, read_trace, simulate
from kvtransfer_services.cli import app
from kvtransfer_services.router.scheduling.policy import cache_aware, round_robin

ROWS = [
    {"timestamp": 0, "input_length": 1024, "output_length": 5, "hash_ids": [1, 2]},
    {"timestamp": 500, "input_length": 1536, "output_length": 5, "hash_ids": [1, 2, 3]},
    {"timestamp": 9000, "input_length": 1024, "output_length": 5, "hash_ids": [9, 2]},
]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(LINES)
    return path


def test_the_figures_are_those_worked_out_by_hand(path):
    command = ["bench", "trace", str(path), "--prefill", "1", "--prefill-rate", "1024"]
    figures = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    # The second waits 0.5 s and computes one block. The third's block 2 follows another prefix.
    assert (figures["requests"], figures["hit_rate"]) == (3, 1024 / 3584)
    assert (figures["ttft_mean_s"], figures["ttft_p99_s"], figures["load_skew"]) == (1, 1, 1)
    assert list(figures["policies"]) == ["cache-aware", "least-load", "round-robin"]
    printed = CliRunner().invoke(app, command).stdout
    assert all(word in printed for word in ("simulation", "Cost model", "28.6%"))


def test_round_robin_and_a_cache_too_small_miss(path):
    trace = read_trace(path, 512)
    spread = simulate(trace, Scenario(2, 1, 10_000, 1024, 512), round_robin)
    assert (spread["hit_rate"], spread["load_skew"]) == (0, 2048 / 1792)
    assert simulate(trace, Scenario(1, 1, 512, 1024, 512), round_robin)["hit_rate"] == 512 / 3584


@pytest.mark.parametrize(
    "saved",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS[::-1], indent=2).encode(),
        LINES.replace("1024", "1024.0").replace("}", ', "note": "é"}').encode("cp1252"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(path, saved):
    path.write_bytes(saved)
    assert [arrival.model_dump() for arrival in read_trace(path, 512)] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no request"),
        (LINES[:-9], "line 3: not valid JSON"),
        (LINES.replace('"hash_ids": [9', '"ids": [9'), "line 3: hash_ids: Field required"),
        (LINES.replace("1536", "-1"), "line 2: input_length is -1"),
        (LINES.replace("500", "NaN"), "line 2: timestamp is nan"),
        (LINES.replace("1536", "48"), "line 2: 3 hash_ids of 512 tokens .* --hash-tokens"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(path, text, message):
    path.write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_trace(path, 512)


def arrival(seconds, blocks):
    return Arrival(
        timestamp=seconds * 1000, input_length=len(blocks) * 512, output_length=200, hash_ids=blocks
    )


def test_a_store_serves_what_the_workers_have_evicted_until_it_is_full_too():
    prompts = [[1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3, 4]]
    trace = [arrival(10 * number, blocks) for number, blocks in enumerate(prompts)]

    def outcome(blocks):
        return simulate(trace, Scenario(1, 1, 2048, 2048, 512, blocks * 512, 8192), cache_aware)

    assert [outcome(n)["store_hit_rate"] * 12 for n in (0, 4, 6, 8)] == [0, 0, 2, 4]
    assert (outcome(8)["hit_rate"], outcome(8)["ttft_mean_s"]) == (1 / 3, (1 + 1 + 1 / 4) / 3)


def conversations(draw, per_second, system_prompts, system_blocks):
    fresh, start = itertools.count(1000), 0
    for _ in range(1000):
        now = start = start + draw.expovariate(per_second)
        system = draw.randrange(system_prompts) * 20
        blocks = [*range(system, system + system_blocks)]
        blocks += itertools.islice(fresh, 1 + int(8 * draw.lognormvariate(0, 1)))
        yield arrival(now, blocks)
        while draw.random() < 0.6:
            blocks += itertools.islice(fresh, draw.randint(1, 3))
            yield arrival(now := now + draw.expovariate(1 / 40), blocks)


def documents(draw, per_second):
    """Questions about a few popular documents and many rare ones."""
    now = 0
    for question, read in enumerate(
        draw.choices(range(400), [1 / k for k in range(1, 401)], k=2000)
    ):
        blocks = [*range(read * 100, read * 100 + 10 + read * 7 % 30), -1 - question]
        yield arrival(now := now + draw.expovariate(per_second), blocks)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (conversations, (3, 1, 1)),
        (conversations, (0.2, 1, 4)),
        (conversations, (2, 12, 12)),
        (documents, (7,)),
    ],
)
def test_the_policy_comes_close_to_one_pooled_cache_and_stays_even(kind, shape):
    trace = sorted(kind(random.Random(7), *shape), key=lambda each: each.timestamp)
    fleet = Scenario(8, 8, 500_000, 10_000, 512)
    ours, baseline = (simulate(trace, fleet, policy) for policy in (cache_aware, round_robin))
    pooled = simulate(trace, Scenario(1, 1, 4_000_000, 80_000, 512), round_robin)
    assert ours["hit_rate"] >= 34 / 36 * pooled["hit_rate"]
    assert ours["load_skew"] <= 1.15
    assert ours["ttft_mean_s"] <= 0.55 * baseline["ttft_mean_s"]
