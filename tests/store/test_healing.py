"""A disk that is changed from outside while its store runs."""

import shutil

import pytest

from kvtransfer.client.store import StoreAdmin
from kvtransfer.errors import KVTransferError
from tests.store.stores import store, tokens
from tests.store.test_disk import contents, path_of
from tests.waiting import wait_until


def swap(folder):
    """Take a folder away in one step, since the store may make it again at any moment."""
    return folder.rename(folder.with_name(f"{folder.name}.gone"))


DISTURBANCES = {
    "the folder is removed": lambda folder: shutil.rmtree(swap(folder)),
    "the folder is moved": swap,
    "entries/ is removed": lambda folder: shutil.rmtree(swap(folder / "entries")),
    "its files are removed": lambda folder: [p.unlink(True) for p in folder.glob("entries/*")],
    "its files are emptied": lambda folder: [p.write_bytes(b"") for p in folder.glob("entries/*")],
}


@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_it_stops_claiming_what_is_lost_and_stores_again(tmp_path, caplog, disturbance):
    folder = tmp_path / "kv"
    with store(entries=2, disk=str(folder)) as user:
        for first in range(2):
            user.put(tokens(512, first))
        DISTURBANCES[disturbance](folder)
        assert user.client.lookup(tokens(512)) == user.get(tokens(512)) == 0
        assert user.tier("disk").errors and "lost" in caplog.text
        assert [user.put(tokens(1024, first)) for first in range(2)] == [1024] * 2
        assert user.tier("disk").entries == len([*folder.glob("entries/*")]) == 8
    with store(entries=2, disk=str(folder)) as user:
        assert [user.get(tokens(1024, first)) for first in range(2)] == [1024] * 2


def test_a_pin_is_written_again(tmp_path):
    with store(disk=str(folder := tmp_path / "kv")) as user:
        assert user.put(tokens(512)) == user.client.pin(tokens(512)) == 512
        [name] = [path.name for path in folder.glob("pins/*")]
        swap(folder)
        wait_until((folder / "pins" / name).exists)


def test_a_loss_is_counted_although_nobody_asks_for_it(tmp_path, caplog):
    with store(disk=str(tmp_path)) as user:
        user.put(tokens(1024))
        path_of(tmp_path, tokens(1024), 1).unlink()
        (tmp_path / "FORMAT").unlink()
        wait_until(lambda: len([*tmp_path.glob("entries/*")]) == 1)
        assert (user.tier("disk").entries, user.tier("disk").errors) == (1, 1)
        assert "has lost 3 entries" in caplog.text
        wait_until((tmp_path / "FORMAT").exists)


def test_a_disk_that_goes_away_and_comes_back_serves_what_it_had(tmp_path, caplog):
    (mount := tmp_path / "mount").symlink_to(disk := tmp_path / "disk")
    disk.mkdir()
    (tmp_path / "no folder").touch()

    def lead_to(target):
        (tmp_path / "link").symlink_to(target)
        (tmp_path / "link").replace(mount)

    with store(entries=2, disk=str(mount / "kv")) as user:
        user.put(tokens(1024))
        lead_to(tmp_path / "no folder")
        assert [user.put(tokens(1024, first)) for first in (1, 2)] == [512, 512]
        assert user.client.lookup(tokens(1024)) == user.tier("disk").entries == 0
        assert caplog.text.count("going on without the disk") == 1
        with pytest.raises(KVTransferError, match="cannot remove"):
            user.client.delete(tokens(1024, first=2))
        lead_to(disk)
        wait_until(lambda: user.client.lookup(tokens(1024)) == 1024)
        assert user.get(tokens(1024)) == user.put(tokens(1024, first=1)) == 1024


def test_files_that_are_copied_back_slowly_and_in_any_order_are_served(tmp_path):
    with store(entries=2, disk=str(tmp_path)) as user:
        for first in range(2):
            user.put(tokens(768, first))
    paths = [path_of(tmp_path, tokens(768), index) for index in range(3)]
    paths.append(path_of(tmp_path, tokens(768, first=1), 2))
    root, middle, last, other = ((path, path.read_bytes()) for path in paths)
    for path in paths:
        path.unlink()
    with store(entries=2, disk=str(tmp_path)) as user:
        for path, data in (last, (middle[0], middle[1][:1000]), other):
            path.write_bytes(data)
        wait_until(lambda: user.tier("disk").entries == 3)  # So it has met the first two.
        for path, data in (middle, root):
            path.write_bytes(data)
        wait_until(lambda: user.client.lookup(tokens(768)) == 768)
        assert user.get(tokens(768)) == 768 and not user.tier("disk").errors


def test_a_clear_reaches_files_that_wait_for_their_prefix(tmp_path):
    with store(disk=str(tmp_path)) as user, StoreAdmin(user.address, None) as admin:
        user.put(tokens(512))
        saved = (second := path_of(tmp_path, tokens(512), 1)).read_bytes()
        admin.clear("m")
        second.write_bytes(saved)
        admin.clear("m")
        assert not second.exists()


def test_a_stray_file_is_removed_once_no_more_arrive(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("kvtransfer.store.disk._ARRIVAL_SECONDS", 0.5)
    with store(disk=str(tmp_path)):
        (stray := path_of(tmp_path, tokens(256), 0)).write_bytes(b"no record")
        wait_until(lambda: not stray.exists())
        assert f"{stray} is damaged" in caplog.text


def test_a_folder_that_another_store_has_taken_is_left_to_it(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "ours")
    (tmp_path / "ours").mkdir()
    with store(entries=2, disk=str(link)) as user, store(disk=str(tmp_path / "theirs")) as other:
        user.put(tokens(1024))
        other.put(tokens(512))
        before = contents(tmp_path / "theirs")
        (tmp_path / "new").symlink_to(tmp_path / "theirs")
        (tmp_path / "new").replace(link)
        assert user.put(tokens(1024, first=1)) == 512
        assert user.get(tokens(1024)) == 0 and contents(tmp_path / "theirs") == before
