import json
from dataclasses import replace

import pytest

from kvtransfer import KVLayout, UnsupportedModelError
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


N = 10_000
V4_LAYER = 127 * 584
V4_BY_4 = N // 4 * (584 + 132) + 7 * 4 * (2048 + 512)
V4_BY_128 = N // 128 * 584 + 127 * 4 * 1024
PUBLISHED = {
    "DEEPSEEK_V4_FLASH": 43 * V4_LAYER + 21 * V4_BY_4 + 20 * V4_BY_128,
    "GLM_5": 78 * N * (1152 + 132),
    "GPT_OSS_20B": 12 * (N + 127) * 2048,
    "KIMI_K25_NVFP4": 61 * N * 576,
    "KIMI_K3": 24 * N * 1152 + 69 * 96 * 128 * (3 * 3 * 2 + 128 * 4),
    "LLAMA_4_SCOUT": (12 * N + 36 * (N - 8192)) * 4096,
    "MINIMAX_M25": 62 * N * 4096,
    "NEMOTRON_3_NANO": 6 * N * 1024 + 23 * ((4096 + 2048) * 3 * 2 + 4096 * 128 * 4),
    "QWEN_35": 10 * N * 2048 + 30 * (8192 * 3 * 2 + 32 * 128 * 128 * 4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_bytes_are_what_an_engine_moves(plan, name):
    ran = plan("tp=4", "", "--tokens", N, "--json", config=getattr(configs, name))
    assert (ran.status, ran.json["bytes"], ran.json["warnings"]) == (0, PUBLISHED[name], [])


def test_chunks_are_named_with_their_live_tokens(plan):
    ran = plan("", "", "--tokens", N, config=configs.LLAMA_4_SCOUT)
    rows = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert {"chunks of 8,192 36 bfloat16 1,808", "full 12 bfloat16 10,000"} <= set(rows)


@pytest.mark.parametrize(
    ("found", "own_file", "dtype"),
    [
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, False, "float8_e4m3fn"),
        ({"kv_cache_quant_algo": "FP8"}, False, "float8_e4m3fn"),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, True, "float8_e4m3fn"),
        ({"quantization": {"kv_cache_quant_algo": None}}, True, "bfloat16"),
        ({"quant_method": "fp8"}, False, "bfloat16"),
    ],
)
def test_the_dtype_is_the_one_that_the_quantisation_names(plan, tmp_path, found, own_file, dtype):
    if own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(found))
    ran = plan("", "", "--json", quantization_config=None if own_file else found)
    assert [cache["dtypes"] for cache in ran.json["caches"]] == [[dtype]]
    assert KVLayout.from_model(tmp_path, served=True).planes[0].dtype == dtype
    assert KVLayout.from_model(tmp_path).planes[0].dtype == "bfloat16"


def test_an_unknown_cache_dtype_is_warned_of_unless_it_is_replaced(plan, tmp_path):
    found = {"kv_cache_quant_algo": "NVFP4"}
    ran = plan("", "dtype=bf16", "--json", quantization_config=found)
    [warning] = ran.json["warnings"]
    assert ran.status == 0 and "--from is counted in bfloat16" in warning and "'NVFP4'" in warning
    with pytest.raises(UnsupportedModelError, match="NVFP4"):
        KVLayout.from_model(tmp_path, served=True)


@pytest.mark.parametrize(
    ("config", "tp", "heads"),
    [
        (configs.DEEPSEEK_V3, 3, "128 attention heads"),
        (configs.LLAMA_4_SCOUT, 5, "8 KV heads"),
        (configs.LLAMA_4_SCOUT, 16, "40 attention heads"),
        (configs.NEMOTRON_3_NANO | {"mamba_num_heads": 8}, 16, "8 heads of recurrent state"),
    ],
)
def test_a_tp_that_no_engine_runs_is_named(plan, config, tp, heads):
    said = f"no engine runs --to tp={tp}, since tp {tp} does not divide the model's {heads}"
    assert plan("tp=4", f"tp={tp}", "--json", config=config).json["warnings"] == [said]
    text = plan("tp=4", f"tp={tp}", config=config).out
    assert said in text and "Compatible" not in text


@pytest.mark.parametrize(
    ("config", "source", "destination"),
    [
        (configs.DEEPSEEK_V4_FLASH | {"num_hidden_layers": 4}, "tp=2,block=256", "pp=2,block=12"),
        (
            configs.LLAMA_4_SCOUT["text_config"]
            | {"num_hidden_layers": 4, "attention_chunk_size": 100},
            "tp=4,dcp=2",
            "tp=2,block=7",
        ),
        (configs.NEMOTRON_3_NANO | {"hybrid_override_pattern": "ME*E"}, "tp=2", "tp=4,dcp=2"),
    ],
    ids=["compressed", "chunked", "recurrent"],
)
@pytest.mark.parametrize("tokens", [3, 300, 301])
def test_verify_runs_every_kind_of_cache(plan, config, source, destination, tokens):
    ran = plan(source, destination, "--tokens", tokens, "--verify", "--json", config=config)
    assert (ran.status, ran.json["verified"]) == (0, True)


def test_packed_rows_do_not_convert(plan):
    ran = plan("", "dtype=bf16", "--json", config=configs.DEEPSEEK_V4_FLASH)
    assert ran.status == 1 and "cannot be converted" in ran.json["reason"]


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
