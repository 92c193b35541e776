import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvtransfer.errors import ConfigError
from tests.checkpoints import EOS, random_prompt, reference_tokens, write_checkpoint
from tests.engine.driving import generate, greedy

PROMPT = random_prompt(20)
NORM = "model.norm.weight"


def rewrite(model, change):
    path = Path(model, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def test_sharded_and_stacked_checkpoints_load(start, tmp_path):
    sharded = write_checkpoint("deepseek_v3", tmp_path / "sharded", max_shard_size="100KB")
    assert len(list(Path(sharded).glob("*.safetensors"))) > 2
    stacked = tmp_path / "stacked"
    reference = transformers.AutoModelForCausalLM.from_pretrained(sharded)
    reference.save_pretrained(stacked, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    expected = [reference_tokens(sharded, PROMPT, 8)]
    assert generate(start(sharded), [PROMPT], greedy(8)) == expected
    assert generate(start(str(stacked)), [PROMPT], greedy(8)) == expected


def test_tensors_that_inference_never_uses_are_skipped(llama, start, tmp_path):
    model = write_checkpoint("llama", tmp_path)
    names = ("model.layers.3.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    rewrite(model, {name: torch.ones(8) for name in names})
    assert generate(start(model), [PROMPT], greedy(4)) == [reference_tokens(llama, PROMPT, 4)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, "lacks tensor norm.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "extra tensor .*q_proj.bias"),
        ({NORM: torch.ones(1)}, r"shape \[1\], but config.json implies \[64\]"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, "quantised to torch.int8"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(change, message, start, tmp_path):
    model = write_checkpoint("llama", tmp_path)
    rewrite(model, change)
    with pytest.raises(ConfigError, match=message):
        start(model)


def test_a_missing_shard_is_named(start, tmp_path):
    model = write_checkpoint("llama", tmp_path, max_shard_size="100KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ConfigError, match=shard.name):
        start(model)


def test_dummy_weights_need_only_a_config(device, start, tmp_path):
    model = write_checkpoint("deepseek_v3", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="--load-format dummy"):
        start(model)
    first, second = (start(model, device=device, load_format="dummy") for _ in range(2))
    assert generate(first, [PROMPT], greedy(8)) == generate(second, [PROMPT], greedy(8))


def test_dummy_kv_cannot_pass_for_the_real_model(llama, start):
    assert start(llama, load_format="dummy").cache.layout.model != start(llama).cache.layout.model


def test_eos_comes_from_the_generation_config_and_else_from_the_config(start, tmp_path):
    model = write_checkpoint("llama", tmp_path, eos_token_id=7)
    path = tmp_path / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": [3, 4]}))
    assert start(model).limits.eos_tokens == (3, 4, EOS)
    path.unlink()
    assert start(model).limits.eos_tokens == (7, EOS)
