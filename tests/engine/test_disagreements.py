"""Checkpoints that state one fact in two places, and differently. transformers is the judge."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvtransfer.errors import ConfigError
from tests.checkpoints import EOS, random_prompt, write_checkpoint
from tests.engine.driving import generate, greedy
from tests.engine.test_weights import rewrite

PROMPT = random_prompt(90)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
CONFIGS = {
    "two scalings": (
        "llama",
        {"rope_scaling": LINEAR, "rope_parameters": YARN},
    ),
    "two bases": ("llama", {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 500.0}}),
    "a base beside the scaling": (
        "llama",
        {"rope_scaling": YARN, "rope_theta": 50.0, "rope_parameters": {"rope_theta": 500.0}},
    ),
    "type and rope_type": ("llama", {"rope_scaling": YARN | {"type": "linear"}}),
    "two trained lengths": ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 8}),
    "a factor and two lengths": ("llama", {"rope_scaling": YARN, "max_position_embeddings": 512}),
    "architectures and model_type": ("mistral", {"architectures": ["LlamaForCausalLM"]}),
    "layer_types and max_window_layers": ("qwen2", SLIDING),
    "layer_types and one window": ("mistral", SLIDING),
    "a window that is switched off": ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    "dtype and torch_dtype": ("llama", {"dtype": "float32", "torch_dtype": "int8"}),
    "fewer layers than the weights": ("llama", {"num_hidden_layers": 2}),
    "a tied head that the weights hold": ("llama", {"tie_word_embeddings": True}),
    "head_dim beside MLA's own": ("deepseek_v3", {"head_dim": 8, "qk_head_dim": 24}),
}


def amend(model, name="config.json", **changes):
    path = Path(model, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_as_transformers(start, model, prompt=PROMPT, **settings):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens = list(prompt)
    for _ in range(8):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert generate(start(model, **settings), [prompt], greedy(8)) == [tokens[len(prompt) :]]


@pytest.mark.parametrize("case", CONFIGS)
def test_a_config_that_disagrees_with_itself_or_the_weights(start, tmp_path, case):
    family, changes = CONFIGS[case]
    amend(model := write_checkpoint(family, tmp_path), **changes)
    assert_as_transformers(start, model)


def test_kv_under_the_outer_of_two_trained_lengths_is_not_the_first_releases(start, tmp_path):
    amend(model := write_checkpoint("llama", tmp_path), rope_scaling=YARN)
    assert "+" not in start(model).cache.layout.model
    amend(model, original_max_position_embeddings=8)
    assert start(model).cache.layout.model.endswith("+outer-length")


def test_tied_weights_that_were_saved_as_the_head(start, tmp_path):
    model = write_checkpoint("llama", tmp_path)
    amend(model, tie_word_embeddings=True)
    rewrite(model, {"model.embed_tokens.weight": None})
    assert_as_transformers(start, model)


def test_a_config_that_names_its_weights(start, tmp_path):
    model = write_checkpoint("llama", tmp_path)
    others = {name: -each for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(others, tmp_path / "tuned.safetensors", {"format": "pt"})
    amend(model, transformers_weights="tuned.safetensors")
    assert_as_transformers(start, model)


@pytest.mark.parametrize("scaling", [LINEAR, {"type": "yarn", "factor": 4.0}, YARN])
def test_a_scaling_that_was_added_stretches_the_positions(start, tmp_path, scaling):
    model = write_checkpoint("qwen3", tmp_path, max_position_embeddings=256)
    if scaling is YARN:
        scaling = YARN | {"original_max_position_embeddings": 256}
    amend(model, rope_scaling=scaling)
    assert start(model).limits.max_model_len == 256
    assert_as_transformers(start, model, random_prompt(700), max_model_len=1024)
    with pytest.raises(ConfigError, match="1025, but the model has 1024 positions"):
        start(model, max_model_len=1025, num_blocks=None)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config.json": {"eos_token": {"__type": "AddedToken", "content": "<|start|>"}}},
        {"special_tokens_map.json": {"eos_token": "<|start|>"}},
        {
            "special_tokens_map.json": {"eos_token": "<|start|>"},
            "tokenizer_config.json": {"added_tokens_decoder": {}},
        },
    ],
)
def test_a_turn_also_ends_at_the_tokenizers_own_end(start, tmp_path, files):
    model = write_checkpoint("llama", tmp_path, eos_token_id=7)
    for name, changes in files.items():
        amend(model, name, **changes)
    theirs = transformers.AutoTokenizer.from_pretrained(model).eos_token_id
    assert theirs in (EOS, EOS + 1) and start(model).limits.eos_tokens == (7, theirs)
