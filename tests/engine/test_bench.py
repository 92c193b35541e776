"""The benchmarks run, and their figures add up. How fast they are is no test's business."""

import json
from contextlib import closing

import pytest
import torch
from typer.testing import CliRunner

from kvtransfer.errors import ConfigError
from kvtransfer_services.bench.engine import overlap
from kvtransfer_services.cli import app
from tests.worker.cluster import Node


@pytest.fixture
def bench(llama):
    def bench(work, device, options=""):
        command = f"bench engine {work} --model {llama} --device {device} {options}"
        command += " --threads 1 --repeats 1 --json"
        return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)

    return bench


def test_prefill_and_decode_are_set_against_transformers(bench, device):
    prefill = bench("prefill", device, "--tokens 50")
    assert prefill["speedup"] == pytest.approx(prefill["transformers_ms"] / prefill["ms"])
    decode = bench("decode", device, "--tokens 17 --batch 3 --peer-batch 1")
    assert (decode["batch"], decode["transformers_batch"]) == (3, 1)
    theirs = decode["transformers_default_tokens_per_s"]
    assert decode["speedup"] == pytest.approx(decode["tokens_per_s"] / theirs)


def test_the_hand_off_is_a_part_of_the_time_to_first_token(bench, device):
    figures = bench("handoff", device, "--tokens 100")
    assert figures["bytes"] == 99 * 3 * 2 * 32 * 4
    assert 0 < figures["handoff_ms"] < figures["first_token_ms"]


def test_the_overlap_is_the_share_of_a_transfer_that_nobody_waits_for(llama):
    prefill, decode = Node("prefill", model=llama), Node("decode", model=llama)
    with closing(prefill), closing(decode):
        figures = overlap(prefill.client, decode.client, tokens=100, repeats=1)
    assert figures["bytes"] == 99 * 3 * 2 * 32 * 4
    assert 0 < figures["transfer_ms"] < figures["serial_wait_ms"] < figures["serial_first_token_ms"]
    saved = figures["serial_wait_ms"] - figures["overlapped_wait_ms"]
    assert figures["hidden"] == pytest.approx(saved / figures["transfer_ms"])


@pytest.mark.parametrize("work", ["attention", "memory"])
def test_cuda_benchmarks_refuse_a_cpu(work, bench):
    with pytest.raises(ConfigError, match=f"the {work} benchmark needs a CUDA device"):
        bench(work, "cpu")


@pytest.mark.gpu
def test_cuda_benchmarks(bench):
    attention = bench("attention", "cuda", "--tokens 100 --batch 2")
    assert attention["hardware"] == torch.cuda.get_device_name()
    assert attention["gb_per_s"] * attention["us"] * 1e3 == pytest.approx(2 * 100 * 1152)
    memory = bench("memory", "cuda", "--tokens 400")
    assert 0 < memory["mib_at_100"] <= memory["mib_at_400"]
