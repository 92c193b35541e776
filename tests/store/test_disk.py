"""The disk tier through crashes, damage and other people's folders."""

import errno
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from kvtransfer import KVLayout, Part
from kvtransfer.errors import ConfigError, PeerUnavailableError
from kvtransfer.layout.canonical import EntryFormat
from kvtransfer.store.disk import DiskTier
from kvtransfer.store.tier import Shares
from tests.cluster import Program
from tests.store.stores import ENTRY_BYTES, LAYOUT, User, start, store, tokens
from tests.waiting import wait_until

FILE_BYTES = 88 + ENTRY_BYTES


def path_of(folder, prompt, index):
    return folder / "entries" / EntryFormat.of(LAYOUT).keys(prompt)[index].hex()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """Never change the fixture. Its two entries hold (7 * token + 3 * plane + channel) % 251."""
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    layout = KVLayout.from_parts("fixture@1", [Part(0, name, 1, 2, "uint8") for name in "kv"])
    with store(disk=str(tmp_path)) as first:
        user, prompt = User(first.stack, first.address, layout), range(512)
        user.connector.pull(user.client.get(prompt), prompt, user.tables).result()
        for plane, name in enumerate("kv"):
            rows = user.connector.cache.view(0, name)[user.tables[0][:32]].flatten(0, 2).tolist()
            assert rows == [[(7 * t + 3 * plane + c) % 251 for c in range(2)] for t in prompt]
        assert (user.tier("disk").entries, user.tier("disk").errors) == (2, 0)


@pytest.mark.thorough
def test_after_kill_9_at_any_moment_every_finished_put_is_there(opened, tmp_path):
    finished, rng = [], random.Random(0)

    def keep_putting(user, first):
        with suppress(PeerUnavailableError):
            for number in range(first, first + 1000):
                user.put(tokens(1024, number))
                finished.append(number)

    for life in range(3):
        program, address = start(opened, "--memory=8MiB", "--disk", tmp_path)
        with ExitStack() as stack:
            users = [User(stack, address) for _ in range(3)]
            assert all(users[0].get(tokens(1024, number)) == 1024 for number in finished)
            assert users[0].tier("disk").errors == 0
            assert not list(tmp_path.rglob("*.partial"))
            if life == 2:
                break
            goal = len(finished) + rng.randint(5, 15)
            firsts = range(3000 * life, 3000 * (life + 1), 1000)
            putting = stack.enter_context(ThreadPoolExecutor(3)).map(keep_putting, users, firsts)
            wait_until(lambda goal=goal: len(finished) >= goal)
            program.process.kill()
            list(putting)


DAMAGE = {
    "a flipped bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "a flipped header": lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:],
    "cut short": lambda data: data[:-1],
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("when", ["stopped", "running"])
def test_a_damaged_entry_is_a_logged_miss_and_can_be_put_again(tmp_path, caplog, damage, when):
    prompt = tokens(768)
    path = path_of(tmp_path, prompt, 1)
    with store(disk=str(tmp_path)) as user:
        user.put(prompt)
    if when == "stopped":
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with store(disk=str(tmp_path)) as user:
        if when == "running":
            path.write_bytes(DAMAGE[damage](path.read_bytes()))
        assert user.get(prompt) == user.client.lookup(prompt) == 256
        assert path.name in caplog.text and user.tier("disk").errors
        assert len(list(path.parent.iterdir())) == user.tier("disk").entries == 1
        assert user.put(prompt) == 768 and user.tier("disk").entries == 3


def test_the_limit_evicts_the_oldest_suffixes(tmp_path):
    with store(disk=str(tmp_path), disk_size=4 * FILE_BYTES) as user:
        user.put(tokens(768))
        user.put(tokens(768, first=1))
        assert sum(path.stat().st_size for path in tmp_path.glob("entries/*")) == 4 * FILE_BYTES
    with store(disk=str(tmp_path)) as user:
        assert [user.get(tokens(768, first)) for first in range(2)] == [256, 768]


def check_a_full_disk(folder, fill, empty, caplog):
    with store(entries=2, disk=str(folder)) as user:
        user.put(tokens(512))
        fill()
        assert [user.put(tokens(512, first)) for first in (1, 2)] == [512, 512]
        assert (user.get(tokens(512, 2)), user.get(tokens(512))) == (512, 512)
        assert (user.tier("disk").entries, user.tier("disk").errors) == (2, 2)
        assert caplog.text.count("No space left") == 1 and not list(folder.rglob("*.partial"))
        empty()
        user.put(tokens(512, first=3))
        assert user.tier("disk").entries == 4


def test_a_full_disk_stops_writes_and_not_reads(tmp_path, monkeypatch, caplog):
    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill():
        monkeypatch.setattr(os, "fdatasync", refuse)

    check_a_full_disk(tmp_path, fill, monkeypatch.undo, caplog)


@pytest.mark.backend
def test_the_same_on_a_file_system_that_is_really_full(tmp_path, caplog):
    def fill():
        with suppress(OSError):
            (tmp_path / "filler").write_bytes(bytes(1 << 20))

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=True)
    try:
        check_a_full_disk(tmp_path / "kv", fill, (tmp_path / "filler").unlink, caplog)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("FORMAT", "kvtransfer store 2\n", "has format 2, and this release reads format 1"),
        ("FORMAT", "", "does not name a format"),
        ("thesis.tex", "", "holds entries and is no store's"),
    ],
)
def test_a_folder_that_is_not_ours_is_refused_and_untouched(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    (tmp_path / "entries").mkdir()
    (tmp_path / "entries" / "left.partial").write_text("not ours to remove")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=message):
        DiskTier(tmp_path, 1 << 20, Shares(1, 0))
    assert contents(tmp_path) == before


def test_a_folder_that_another_store_holds_is_refused_and_untouched(tmp_path):
    with store(disk=str(tmp_path)) as user:
        user.put(tokens(256))
        (tmp_path / "entries" / "in-progress.partial").touch()
        before = contents(tmp_path)
        with Program("store", "--port", 0, "--disk", tmp_path) as second:
            assert second.finish() == 2 and "in use by another store" in second.output
        assert contents(tmp_path) == before


def test_a_folder_that_went_through_windows_opens(tmp_path):
    (tmp_path / "FORMAT").write_bytes(b"\xef\xbb\xbfkvtransfer store 1\r\n")
    (tmp_path / "entries").mkdir()
    (tmp_path / "entries" / "Thumbs.db").touch()
    with closing(DiskTier(tmp_path, 1 << 20, Shares(1, 0))) as disk:
        assert (disk.stats.entries, disk.stats.errors) == (0, 0)
    assert (tmp_path / "entries" / "Thumbs.db").exists()


def test_a_load_that_raises_is_a_miss(tmp_path, monkeypatch):
    with store(disk=str(tmp_path)) as user:
        user.put(tokens(1024))
    read, second = DiskTier.read, EntryFormat.of(LAYOUT).keys(tokens(1024))[1]
    monkeypatch.setattr(
        DiskTier, "read", lambda *given: read(*given) and 1 / (given[1].key != second)
    )
    with store(disk=str(tmp_path)) as user:
        assert user.get(tokens(1024)) == 256


def test_a_get_does_not_bring_back_what_was_deleted_meanwhile(tmp_path, monkeypatch):
    with store(disk=str(tmp_path)) as user:
        user.put(tokens(256))
    with store(disk=str(tmp_path)) as user:
        read = DiskTier.read
        monkeypatch.setattr(
            DiskTier, "read", lambda *given: (read(*given), user.client.delete(tokens(256)))[0]
        )
        assert (user.get(tokens(256)), user.client.lookup(tokens(256))) == (256, 0)


def test_an_unreadable_file_leaves_no_lasting_hole(tmp_path):
    with store(entries=1, disk=str(tmp_path)) as user:
        user.put(tokens(256))
        user.put(tokens(256, first=1))
        (path := path_of(tmp_path, tokens(256), 0)).unlink()
        path.symlink_to(path)
        assert user.get(tokens(256)) == user.client.lookup(tokens(256)) == 0
