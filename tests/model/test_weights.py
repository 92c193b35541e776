"""What a folder's hash covers."""

import hashlib
import json
import logging
import random
import shutil

import pytest
import xxhash
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtransfer import KVLayout
from kvtransfer.errors import ConfigError
from kvtransfer.model import weights
from kvtransfer.model.weights import hash_weights
from tests import configs

FILES = {
    "model-00001-of-00002.safetensors": 3000,
    "model-00002-of-00002.safetensors": 1024,
    "pytorch_model.bin": 1025,
    "consolidated.00.pth": 1,
    "model.gguf": 70,
    "mtp/model.safetensors": 500,
}


def write(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.Random(name).randbytes(size))
    return folder


def flip(path, offset, bits=1):
    with path.open("r+b") as file:
        file.seek(offset)
        [byte] = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ bits]))


@settings(deadline=None, max_examples=60, suppress_health_check=[*HealthCheck])
@given(name=st.sampled_from(list(FILES)), bits=st.integers(1, 255), data=st.data())
def test_any_one_byte_of_any_weight_file_changes_the_fingerprint(
    tmp_path, monkeypatch, name, bits, data
):
    monkeypatch.setattr(weights, "_CHUNK", 1024)
    monkeypatch.setattr(weights, "_BUFFER", 100)
    if not (tmp_path / name).exists():
        configs.saved(write(tmp_path, FILES), configs.PHI3_SMALL)
    edges = [at for at in (0, 99, 100, 1023, 1024, FILES[name] - 1) if at < FILES[name]]
    offset = data.draw(st.sampled_from(edges) | st.integers(0, FILES[name] - 1))
    before = KVLayout.from_model(tmp_path).model
    flip(tmp_path / name, offset, bits)
    changed = KVLayout.from_model(tmp_path).model
    flip(tmp_path / name, offset, bits)
    assert changed != before == KVLayout.from_model(tmp_path).model


def test_the_hash_is_the_one_that_the_manual_defines(tmp_path):
    """Stored entries are keyed by it, so it must never change."""
    chunk, block = 32 << 20, random.Random(0).randbytes(1_000_003)
    (tmp_path / "model.safetensors").write_bytes(data := block * 34)
    chunks = [xxhash.xxh3_128_digest(data[at : at + chunk]) for at in range(0, len(data), chunk)]
    listing = f'{{"model.safetensors": "{hashlib.sha256(b"".join(chunks)).hexdigest()}"}}'
    assert len(chunks) == 2
    assert hash_weights(tmp_path) == hashlib.sha256(listing.encode()).hexdigest()[:32]


def test_it_is_the_same_at_any_path_and_through_links(tmp_path):
    first = write(tmp_path / "first", FILES)
    (linked := tmp_path / "linked").mkdir()
    for path in first.iterdir():
        (linked / path.name).symlink_to(path)
    folders = first, shutil.copytree(first, tmp_path / "naïve copy [2]"), linked
    assert len(set(map(hash_weights, folders))) == 1


def test_swapped_shards_are_other_weights(tmp_path):
    before = hash_weights(write(tmp_path, {"a.bin": 9, "b.bin": 9}))
    for old, new in ("ac", "ba", "cb"):
        (tmp_path / f"{old}.bin").rename(tmp_path / f"{new}.bin")
    assert hash_weights(tmp_path) != before


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, True) for name in ("hf_quant_config.json", "modeling_x.py", "deep/er/shard")),
        *((name, False) for name in ("README.md", "optimizer.pt", "._model.safetensors")),
        *((name, False) for name in ("checkpoint-500/model.safetensors", ".git/a.bin")),
    ],
)
def test_only_files_that_decide_the_kv_count(tmp_path, name, counts):
    index = json.dumps({"weight_map": {"a": "model.safetensors", "b": "deep/er/shard"}})
    (tmp_path / "model.safetensors.index.json").write_text(index)
    before = hash_weights(write(tmp_path, {"model.safetensors": 9}))
    assert (hash_weights(write(tmp_path, {name: 9})) != before) == counts


def test_a_link_to_nothing_is_named(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("gone")
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors: No such file"):
        hash_weights(tmp_path)


def test_a_file_that_is_written_meanwhile_is_refused_and_not_remembered(tmp_path, monkeypatch):
    read = weights._hash_chunk

    def read_then_write(path, chunk):
        result = read(path, chunk)
        flip(path, 0)
        return result

    before = hash_weights(write(tmp_path / "copy", {"a.bin": 9}))
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"a\.bin changed while"):
        patch.setattr(weights, "_hash_chunk", read_then_write)
        hash_weights(write(tmp_path / "model", {"a.bin": 9}))
    assert hash_weights(tmp_path / "model") != before


@pytest.mark.parametrize(("interval", "lines"), [(0, 2), (600, 0)])
def test_a_long_hash_shows_its_progress(tmp_path, monkeypatch, caplog, interval, lines):
    monkeypatch.setattr(weights, "_PROGRESS_SECONDS", interval)
    with caplog.at_level(logging.INFO, "kvtransfer"):
        hash_weights(write(tmp_path, {"a.bin": 9, "b.bin": 9, "empty.bin": 0}))
    assert caplog.text.count("s left; --weights-id would skip this") == lines


def test_named_weights_are_never_read(tmp_path, reads):
    folder = configs.saved(write(tmp_path, FILES), configs.PHI3_SMALL)
    assert KVLayout.from_model(folder, weights_id="step 7").model.endswith("@step 7")
    assert not reads
    KVLayout.from_model(folder)
    assert len(reads) == len(FILES)
