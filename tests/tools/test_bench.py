"""That the benchmarks move and check what they say. How fast is not for a test to judge."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from kvtransfer.plan import Planner
from kvtransfer_services.bench.transfer.shapes import SHAPES


def test_the_shapes_have_their_published_sizes():
    assert {name: shape.nbytes for name, shape in SHAPES.items()} == {
        "mla64": 287_834_112,
        "mla16": 287_834_112,
        "gqa": 335_544_320,
        "vllm-gqa": 536_870_912,
        "reshard": 134_217_728,
        "short": 8_994_816,
        "dcp": 287_834_112,
    }


def test_we_and_a_peer_move_every_byte(kvtransfer, device):
    options = "--shape=short", "--transport=local", "--peers", "--repeats=1", f"--device={device}"
    with mock.patch.dict(os.environ):
        report = kvtransfer("bench", "transfer", *options, "--json").json
    assert (report["bytes"], report["transport"], report["verified"]) == (8_994_816, "local", True)
    assert report["gb_per_s"] == pytest.approx(report["bytes"] / report["median_ms"] / 1e6)
    assert [(each["name"], each["blocks"]) for each in report["contenders"]] == [
        ("kvtransfer", "random"),
        ("NIXL", "random"),
        ("kvtransfer", "contiguous"),
        ("NIXL", "contiguous"),
        ("contiguous copy", "contiguous"),
    ]


@pytest.mark.thorough  # Filling and checking two pools of 1 GiB takes a quarter of a minute.
def test_we_and_a_peer_move_vllms_pages_in_runs(kvtransfer):
    options = "--shape=vllm-gqa", "--tokens=256", "--run=5", "--transport=ucx", "--peers"
    with mock.patch.dict(os.environ):
        ran = kvtransfer("bench", "transfer", *options, "--repeats=1", "--json")
    assert (ran.json["bytes"], ran.json["run"], ran.json["verified"]) == (32 << 20, 5, True)


@pytest.mark.parametrize("run", [1, 5, 8, 256, 1000])
def test_blocks_are_drawn_in_runs(run):
    for table in SHAPES["vllm-gqa"].draw(np.random.default_rng(0), run):
        assert len(set(table)) == 256 and table.min() >= 0 and table.max() < 512
        breaks = np.flatnonzero(np.diff(table) != 1) + 1
        assert not (breaks % run).any() and len(breaks) >= 0.8 * (255 // run)


@pytest.mark.thorough
def test_one_lost_layer_fails_the_benchmark(kvtransfer, monkeypatch):
    plan = Planner.plan

    def lossy(*given):
        return [replace(move, src=move.src[:60], dst=move.dst[:60]) for move in plan(*given)]

    monkeypatch.setattr(Planner, "plan", lossy)
    ran = kvtransfer("bench", "transfer", "--shape=short", "--transport=zmq", "--repeats=1")
    assert ran.status == 1 and "NOT VERIFIED" in ran.out and "raw TCP stream" in ran.out


@pytest.mark.thorough
def test_a_load_runs_in_both_processes_and_its_progress_is_reported(kvtransfer):
    ran = kvtransfer("bench", "transfer", "--shape=short", "--load=python", "--repeats=5", "--json")
    assert ran.json["verified"] and ran.json["load"] == "python"
    assert ran.json["load_progress"].keys() == {"source", "reader"}
    assert all(share > 0 for share in ran.json["load_progress"].values())


def test_a_plan_takes_memory_in_proportion_to_its_tokens(kvtransfer):
    plans = kvtransfer("bench", "plan", "--shape=dcp", "--repeats=1", "--json").json["plans"]
    assert plans[-1]["tokens"] == 1 << 20
    assert all(plan["peak_bytes"] < 64 * plan["tokens"] for plan in plans)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--shape=mla"], "choose from mla64"),
        (["--run=0"], "--run"),
        (["--link-speed=1"], "--transport zmq"),
        (["--chart=chart.gif"], ".png or .svg"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(kvtransfer, options, message):
    ran = kvtransfer("bench", "transfer", *options)
    assert ran.status == 2 and message in ran.err
