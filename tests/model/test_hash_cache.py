"""A host reads its weights once, and never takes a changed file for the one that it read."""

import os
import sys
from contextlib import ExitStack

import pytest

from kvtransfer.model import hash_cache
from kvtransfer.model.hash_cache import HashCache, Stamp
from kvtransfer.model.weights import hash_weights
from tests.cluster import Process, environment
from tests.waiting import wait_until

# The rank that gets to read holds on until the test has seen all the others wait.
RANK = """
import logging, sys, time
from pathlib import Path
from kvtransfer.model import weights
logging.basicConfig(level="INFO")
folder, read = Path(sys.argv[1]), weights._hash_chunk
def gated(*given):
    print("reading", flush=True)
    while not (folder / "go").exists():
        time.sleep(0.01)
    return read(*given)
weights._hash_chunk = gated
print("hash", weights.hash_weights(folder))
"""


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.safetensors").write_text(name * 9)
    return tmp_path


def test_a_restart_reads_nothing_and_an_update_only_what_changed(folder, reads):
    first = hash_weights(folder)
    assert (hash_weights(folder), reads) == (first, ["a.safetensors", "b.safetensors"])
    (folder / "b.safetensors").write_text("retrained")
    assert hash_weights(folder) != first
    assert reads[2:] == ["b.safetensors"]


@pytest.mark.parametrize("way", ["in place", "renamed over", "linked"])
def test_a_change_that_keeps_the_size_and_the_mtime_is_seen(folder, way):
    path, other = folder / "a.safetensors", folder / "other"
    before, stat = hash_weights(folder), path.stat()
    (written := path if way == "in place" else other).write_text("retrained")
    os.utime(written, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    if way == "renamed over":
        other.replace(path)
    elif way == "linked":
        path.unlink()
        path.symlink_to(other)
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (stat.st_size, stat.st_mtime_ns)
    assert hash_weights(folder) != before


def test_a_file_system_without_a_ctime_of_its_own_is_always_read(
    folder, reads, monkeypatch, caplog
):
    caplog.set_level("INFO")
    monkeypatch.setattr(Stamp, "of", lambda path: Stamp(1, 1, 9, 0, 0))
    before = hash_weights(folder)
    (folder / "a.safetensors").write_text("retrained")
    with HashCache(folder).locked():  # Another rank's hash is of no use, so it is not waited for.
        assert hash_weights(folder) != before
    assert len(reads) == 4 and "waiting for another" not in caplog.text


def test_a_cache_that_cannot_be_written_costs_only_time(folder, reads, monkeypatch, caplog):
    expected = hash_weights(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert hash_weights(folder) == hash_weights(folder) == expected
    assert len(reads) == 6 and "set XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: b"\xff\0" * 99])
def test_a_damaged_cache_is_a_miss(folder, cache, reads, damage):
    expected, [entry] = hash_weights(folder), cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert hash_weights(folder) == expected
    assert reads.count("b.safetensors") == 2


def test_a_frozen_holder_of_the_lock_is_not_waited_for_long(folder, reads, monkeypatch):
    monkeypatch.setattr(hash_cache, "_STALL_SECONDS", 0.1)
    with HashCache(folder).locked():
        assert hash_weights(folder) and len(reads) == 2


def test_eight_ranks_read_the_files_once(folder):
    with ExitStack() as stack:
        command = [sys.executable, "-c", RANK, folder]
        ranks = [stack.enter_context(Process(command, environment())) for _ in range(8)]
        wait_until(lambda: sum("waiting for another" in rank.output for rank in ranks) == 7)
        (folder / "go").touch()
        assert {rank.wait_for(r"hash (\w{32})")[1] for rank in ranks} == {hash_weights(folder)}
        assert sorted(rank.output.count("reading") for rank in ranks) == [0] * 7 + [2]
