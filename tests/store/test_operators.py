"""`kvtransfer cache`, pins, and the release's data and programs."""

import json
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from kvtransfer import Trust, errors
from kvtransfer.client.store import StoreAdmin
from kvtransfer.store.tiers import Tiers
from tests.cluster import Program
from tests.release import released
from tests.store.servers import MOONCAKE, VALKEY
from tests.store.stores import ENTRY_BYTES, LAYOUT, User, start, store, tokens

OTHER = replace(LAYOUT, model="other@a.b-c/é\x1b[31m")


def cache(command, address, *options, env=None):
    with Program("cache", command, "--store", address, *options, env=env) as program:
        return program.finish(), program.output


def listed(address, trust=None):
    """Each model's entries by tier."""
    with StoreAdmin(address, trust) as admin:
        return {
            model.fingerprint: {tier: held.entries for tier, held in model.tiers.items()}
            for model in admin.models()
        }


def test_one_model_is_cleared_from_every_tier_and_then_all(lower):
    counts = not lower.settings.get("backend", "").startswith("mooncake")
    with store(**lower.settings) as user:
        other = User(user.stack, user.address, OTHER)
        assert (user.put(tokens(768)), other.put(tokens(512))) == (768, 512)
    with store(**lower.settings) as user:
        other = User(user.stack, user.address, OTHER)
        assert user.get(tokens(256)) == 256
        status, output = cache("list", user.address, "--json")
        ours, theirs = json.loads(output)["models"]
        assert (status, ours["fingerprint"], theirs["fingerprint"]) == (0, "m", OTHER.model)
        below = {"entries": 3, "bytes": 3 * (88 + ENTRY_BYTES)}
        below = below if counts else dict.fromkeys(below)
        assert ours["tiers"] == {"memory": {"entries": 1, "bytes": ENTRY_BYTES}, lower.name: below}
        assert other.get(tokens(512)) == 512
        status, output = cache("clear", user.address, "--fingerprint", OTHER.model)
        assert (status, "Cleared" in output, "\x1b" in output) == (0, True, False)
        assert (other.get(tokens(512)), [*listed(user.address)]) == (0, ["m"])
    with store(**lower.settings) as user:
        other = User(user.stack, user.address, OTHER)
        assert (other.get(tokens(512)), user.get(tokens(768))) == (0, 768)
        assert cache("clear", user.address)[0] == 0
        assert (user.get(tokens(768)), listed(user.address)) == (0, {})
    with store(**lower.settings) as user:
        assert (user.get(tokens(768)), user.put(tokens(768))) == (0, 768)


def test_clearing_needs_the_token_and_a_listed_model(opened, monkeypatch):
    monkeypatch.setenv("KVTRANSFER_TOKEN", "the cluster's token")
    user = opened(store(trust=Trust.from_environment()))
    user.put(tokens(256))
    status, output = cache("clear", user.address, env={"KVTRANSFER_TOKEN": ""})
    assert status and "token is missing or wrong" in output
    status, output = cache("clear", user.address, "--fingerprint", "mistyped")
    assert status == 2 and "lists no such model" in output
    assert user.get(tokens(256)) == 256
    assert cache("list", user.address) == (0, "m\n  memory   1 entries, 65.5 kB\n")


def test_ctrl_c_before_the_clearing_begins_clears_nothing(monkeypatch):
    listing, ended = threading.Event(), threading.Event()
    monkeypatch.setattr(Tiers, "usage", lambda _: (listing.set(), ended.wait(60), {})[-1])
    with store() as user:
        user.put(tokens(512))
        with Program("cache", "clear", "--store", user.address) as program:
            assert listing.wait(60)
            program.press_ctrl_c()
            status = program.finish()
        ended.set()
        assert (status, user.get(tokens(512))) == (130, 512)


_RELEASED_USER = """
import sys
from contextlib import ExitStack
from tests.store.stores import User, tokens
with ExitStack() as stack:
    user = User(stack, sys.argv[1])
    print(eval(sys.argv[2]))
"""


def as_released(address, calls):
    command = [sys.executable, "-c", _RELEASED_USER, address, calls]
    return subprocess.check_output(command, env=released(), text=True).strip()


@pytest.mark.parametrize("lower", ["disk", VALKEY, MOONCAKE], indirect=True)
def test_what_the_release_stored_opens_whole_and_a_get_names_it(opened, lower):
    option = [f"--{name}={value}" for name, value in lower.settings.items() if name != "trust"]
    program, address = start(opened, "--memory=8MiB", "--insecure", *option, env=released())
    with ExitStack() as stack:  # Today's client, too, works with that store.
        user = User(stack, address)
        assert [user.put(tokens(1024, first)) for first in range(3)] == [1024] * 3
        user.client.delete(tokens(1024, first=2), start=256)
        assert user.get(tokens(1024, 2)) == 256
    program.kill()
    counts = not lower.settings.get("backend", "").startswith("mooncake")
    with store(entries=2, **lower.settings) as user:
        assert listed(user.address) == ({"": {lower.name: 9}} if counts else {})
        assert user.get(tokens(1024)) == 1024 and not user.tier(lower.name).errors
    with store(entries=2, **lower.settings) as user:
        named = {"": {lower.name: 5}, "m": {lower.name: 4}} if counts else {"m": {lower.name: 0}}
        assert listed(user.address) == named
        assert "unnamed: format 1" in cache("list", user.address)[1] or not counts
        # The release's client gets what fits in memory, and its deletes reach the new names.
        calls = (
            "user.client.lookup(tokens(1024)), user.get(tokens(1024)), user.put(tokens(1024, 3))"
        )
        calls += ", user.client.delete(tokens(1024, 3), start=512)"
        assert as_released(user.address, calls) == "(1024, 512, 1024, None)"
        assert [user.get(tokens(1024, first)) for first in range(4)] == [1024, 1024, 256, 512]


@pytest.mark.thorough
def test_the_release_opens_a_folder_that_has_labels_and_pins(opened, tmp_path):
    with store(disk=str(tmp_path)) as user:
        assert user.put(tokens(1024)) == user.client.pin(tokens(1024)) == 1024
    _, address = start(opened, "--memory=8MiB", "--disk", tmp_path, env=released())
    assert as_released(address, "user.get(tokens(1024))") == "1024"


def churn(user):
    for first in range(1, 7):
        user.put(tokens(1024, first))


def test_a_pinned_prefix_outlasts_any_churn_until_it_is_unpinned():
    with store(entries=12) as user:
        assert user.client.pin(tokens(600)) == 0
        user.put(tokens(1024))
        assert user.client.pin(tokens(600)) == 512
        with pytest.raises(errors.OverloadedError, match="may take 196,608; unpin another"):
            user.client.pin(tokens(1024))
        churn(user)
        assert (user.get(tokens(1024)), user.client.unpin(tokens(1024))) == (512, 512)
        churn(user)
        assert user.get(tokens(1024)) == 0


@pytest.mark.thorough
def test_a_pin_from_the_command_line_outlasts_a_restart_and_not_a_clear(tmp_path):
    settings = {"entries": 2, "disk": str(tmp_path / "kv"), "disk_size": 13 * ENTRY_BYTES}
    (file := tmp_path / "tokens.json").write_text(json.dumps({"tokens": tokens(800)}), "utf-8-sig")
    with store(**settings) as user:
        status, output = cache("pin", user.address, "--fingerprint", "m", file)
        assert status and "send the prompt to an engine first" in output
        user.put(tokens(1024))
        pinned = cache("pin", user.address, "--fingerprint", "m", file)
        assert pinned == (0, "Pinned 768 of 800 tokens.\n")
    with store(**settings) as user, StoreAdmin(user.address, None) as admin:
        churn(user)
        assert (user.get(tokens(1024)), admin.models()[0].pinned_bytes) == (768, 3 * ENTRY_BYTES)
        admin.clear("m")
    with store(**settings) as user:
        assert listed(user.address) == {}


@pytest.mark.parametrize("text", ["", "[1, -2]", '{"tokens": "text"}', "[true]"])
def test_a_file_without_token_ids_is_refused(tmp_path, text):
    (file := tmp_path / "tokens.json").write_text(text)
    status, output = cache("pin", "127.0.0.1:1", "--fingerprint", "m", file)
    assert status == 2 and str(file) in output
