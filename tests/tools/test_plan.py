from dataclasses import replace

import pytest

from kvtransfer.plan import Planner
from tests import configs

V3_BYTES_PER_TOKEN = 70_272


@pytest.fixture
def plan(kvtransfer, tmp_path):
    def run(source, destination, *more, config=configs.DEEPSEEK_V3, **changes):
        model = configs.saved(tmp_path, config, **changes)
        return kvtransfer("plan", "--model", model, "--from", source, "--to", destination, *more)

    return run


@pytest.mark.parametrize(
    ("destination", "bytes_per_token"),
    [
        ("tp=8,block=64", 8 * V3_BYTES_PER_TOKEN),
        ("tp=8,dcp=8,block=64", V3_BYTES_PER_TOKEN),
        ("TP=4, dcp=2, pp=20+21+20, order=hnd", 2 * V3_BYTES_PER_TOKEN),
        ("dtype=fp32", 2 * V3_BYTES_PER_TOKEN),
    ],
)
def test_the_bytes_of_deepseek_v3(plan, destination, bytes_per_token):
    ran = plan("tp=8,block=64", destination, "--tokens", 1001, "--json")
    assert (ran.status, ran.json["compatible"]) == (0, True)
    assert ran.json["bytes"] == 1001 * bytes_per_token


def test_the_table_says_who_reads_what_and_how_long_it_takes(plan):
    ran = plan("tp=8", "tp=8,dcp=8", "--tokens", 4096, "--link-speed", 10)
    rows = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert "7 0-7 in turn 0-60 0 512 36.0 MB 36.0 MB" in rows
    # The busiest prefill ranks send 8 of the 61 layers.
    assert f"{4096 * 8 * 1152 * 8 / 10e6:.2f} ms" in ran.out


@pytest.mark.parametrize(
    ("source", "destination", "more"),
    [
        ("tp=4,dcp=2,interleave=3,block=64", "tp=3,dcp=3,pp=2", []),
        ("", "dtype=fp8_ds_mla", ["--allow-lossy"]),
        ("dtype=fp8", "dtype=bf16,tp=2", []),
    ],
)
def test_verify_runs_the_plan(plan, source, destination, more):
    ran = plan(
        source, destination, "--tokens", 77, "--verify", "--json", *more, num_hidden_layers=3
    )
    assert (ran.status, ran.json["verified"]) == (0, True)


def test_verify_notices_a_plan_that_skips_a_token(plan, monkeypatch):
    real = Planner.plan
    monkeypatch.setattr(
        Planner, "plan", lambda *given: [replace(m, runs=m.runs[1:]) for m in real(*given)]
    )
    ran = plan("", "tp=2,dcp=2", "--tokens", 77, "--verify", "--json", num_hidden_layers=2)
    assert (ran.status, ran.json["verified"]) == (1, False)


def test_a_lossy_pair_is_refused_with_the_flag(plan):
    ran = plan("", "dtype=fp8", "--json")
    assert (ran.status, ran.json["compatible"]) == (1, False)
    assert "--allow-lossy" in ran.json["reason"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tp=8,dcp=3", "tp 8 is not a multiple of dcp 3"),
        ("tp", "not key=value"),
        ("tp=2,tp=4", "given twice"),
        ("block=0", "block is 0"),
        ("pp=62", "does not fit 61 layers"),
        ("dtype=int4", "int4 is unknown"),
    ],
)
def test_a_bad_spec_is_one_message(plan, spec, message):
    ran = plan("", spec, "--json")
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert f"--to {spec}" in ran.err and message in ran.err
