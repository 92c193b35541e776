import json
from pathlib import Path

import pytest
import torch

from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.engine.startup import EngineLoader


@pytest.fixture
def resolved(llama, tmp_path):
    """Resolves against a folder with no weights, so whatever it refuses needs no download."""

    def resolved(config=(), **settings):
        fields = json.loads(Path(llama, "config.json").read_text()) | dict(config)
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return EngineLoader(EngineSettings(model=str(tmp_path), **{"device": "cpu"} | settings))

    return resolved


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "gpt2"}, "architecture is gpt2"),
        ({"rope_scaling": {"type": "longrope"}}, "RoPE type is longrope"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE type is dynamic"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks 'low_freq_factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantisation is awq.*vLLM"),
        ({"rope_scaling": "yarn"}, "malformed"),
        ({"rope_parameters": {"rope_type": "yarn", "beta_fast": -1}}, "malformed"),
        ({"vocab_size": "many"}, "malformed vocab_size: .*integer"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"model_type": "deepseek_v2"}, "lacks 'q_lora_rank'"),
    ],
)
def test_what_the_engine_cannot_run_is_refused_by_name(config, name, resolved):
    with pytest.raises(UnsupportedModelError, match=name):
        resolved(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2000}, "--max-model-len is 2000.*1024"),
        ({"max_model_len": 100, "num_blocks": 6}, "--max-model-len is 100.*--num-blocks 6.*96"),
        ({"max_model_len": 1}, "--max-model-len"),
        ({"num_blocks": 10**9}, "GiB.*--num-blocks"),
        ({"block_size": 0}, "--block-size is 0"),
        ({"max_num_batched_tokens": -1}, "--max-num-batched-tokens is -1"),
        ({"dtype": "fp8"}, "--dtype is fp8"),
        ({"dtype": "double"}, "--dtype is double"),
        ({"device": "cuda:99"}, "--device is cuda:99"),
        ({"load_format": "gguf"}, "--load-format is gguf"),
    ],
)
def test_impossible_settings_are_refused_by_flag(settings, message, resolved):
    with pytest.raises(ConfigError, match=message):
        resolved(**settings)


def test_a_flag_that_is_null_is_false(resolved):
    assert resolved({"attention_bias": None}).model.attention_bias is False


def test_the_default_length_is_what_both_model_and_pool_can_hold(resolved):
    assert resolved().limits.max_model_len == 1024
    assert resolved(num_blocks=6).limits.max_model_len == 96


def test_the_default_pool_is_modest_unless_the_length_asked_for_needs_more(resolved):
    long = {"max_position_embeddings": 1 << 21}
    default = resolved(long)
    assert default.num_blocks * default.layout.bytes_per_block <= 1 << 30
    assert default.limits.max_model_len < 1 << 21
    assert resolved(long, max_model_len=1 << 21).num_blocks == (1 << 21) // 16
    assert resolved(max_num_seqs=2).num_blocks == 2 * 1024 // 16


def test_the_default_pool_follows_free_memory_and_is_logged(llama, start, monkeypatch, caplog):
    weights = Path(llama, "model.safetensors").stat().st_size
    block_bytes = 3 * 2 * 16 * 32 * 4
    caplog.set_level("INFO")
    for blocks in (10, 30):
        free = weights + 4 * blocks * block_bytes
        monkeypatch.setattr(f"{EngineLoader.__module__}.free_bytes", lambda _, free=free: free)
        assert start(llama, num_blocks=None).pool.total == blocks
        assert f"has {blocks} blocks of 16 tokens" in caplog.text
        assert f"max_model_len is {16 * blocks}" in caplog.text


def test_the_default_dtype_suits_the_device(device, resolved):
    expected = torch.float32 if device == "cpu" else torch.bfloat16
    assert resolved({"dtype": "bfloat16"}, device=device).dtype == expected
    assert resolved(device=device, dtype="half").dtype == torch.float16
