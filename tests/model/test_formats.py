"""Checkpoints that have no config.json."""

import json

import pytest
from huggingface_hub import constants

from kvtransfer import KVLayout
from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer.model.checkpoint import Checkpoint

PARAMS = {"dim": 4096, "n_layers": 4, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}


def saved(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.json").write_text(json.dumps(PARAMS | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "row_bytes", "windows"),
    [
        ({}, 2 * 8 * 128 * 2, [None] * 4),
        ({"sliding_window": 64}, 2 * 8 * 128 * 2, [64] * 4),
        ({"sliding_window": [None, 64]}, 2 * 8 * 128 * 2, [None, 64] * 2),
        ({"sliding_window": [None, 64.0], "n_layers": 4.0}, 2 * 8 * 128 * 2, [None, 64] * 2),
        (MLA, 576 * 2, [None] * 4),
    ],
)
def test_mistrals_format_gives_its_cache(tmp_path, changes, row_bytes, windows):
    layout = KVLayout.from_model(saved(tmp_path, **changes), block_size=1)
    assert layout.bytes_per_block == 4 * row_bytes
    by_layer = {plane.layer: layout.groups[plane.group].window for plane in layout.planes}
    assert list(by_layer.values()) == windows


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "mamba"}, MLA | {"dsa": {"index_topk": 8}}, {"sliding_window": [64, 128]}],
)
def test_a_cache_that_params_json_does_not_describe_is_refused(tmp_path, changes):
    with pytest.raises(UnsupportedModelError):
        KVLayout.from_model(saved(tmp_path, **changes))


def test_every_field_of_params_json_counts_unless_there_is_a_config_json(tmp_path):
    names = [Checkpoint.open(saved(tmp_path, rope_theta=base)).fingerprint for base in (1, 2)]
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert names[0] != names[1] and Checkpoint.open(tmp_path).config == {"model_type": "llama"}


def test_a_hub_model_in_mistrals_format_is_found_in_the_cache(tmp_path, monkeypatch):
    saved(tmp_path / "models--maker--model" / "snapshots" / (commit := "a" * 40))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open("maker/model", commit).fingerprint.endswith(f"@{commit}")


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("model.gguf", "model.gguf", "GGUF format, which is not supported"),
        ("model.gguf", "", "GGUF format, which is not supported"),
        ("model.safetensors", "model.safetensors", "more than 64 MiB, so it is no config"),
    ],
)
def test_a_file_of_weights_is_refused_unread(tmp_path, name, given, message):
    with (tmp_path / name).open("wb") as file:
        file.truncate(1 << 40)  # No machine could read that.
    with pytest.raises(ConfigError, match=message):
        Checkpoint.open(tmp_path / given)
