"""Several stores on one real backend, and a backend that fails."""

import signal

import pytest

from kvtransfer import KVLayout, Readers, Sharding, StoreClient, Ticket
from kvtransfer.errors import ConfigError, PeerUnavailableError
from kvtransfer.layout.canonical import EntryFormat
from kvtransfer.rpc.trust import Trust
from kvtransfer.store.backends import open_backend
from tests import configs
from tests.cluster import Program
from tests.ranks import RankProcess
from tests.store.stores import LAYOUT, start, store, tokens


def test_deepseek_v3_goes_from_prefill_to_decode_through_two_stores(opened, backend, tmp_path):
    model, length = configs.saved(tmp_path, configs.DEEPSEEK_V3), 1024
    options = "--memory=256MiB", "--insecure", "--backend", backend.settings["backend"]
    whole = KVLayout.from_model(model)
    near, far = (opened(StoreClient(start(opened, *options)[1], whole)) for _ in range(2))

    def ranks(sharding, block_size):
        how = {"sharding": sharding, "block_size": block_size}
        layouts = (KVLayout.from_model(model, rank=rank, **how) for rank in range(sharding.ranks))
        return [opened(RankProcess(layout, length)) for layout in layouts]

    prefill, decode = ranks(Sharding(tp=2), 64), ranks(Sharding(tp=2, dcp=2), 16)
    ticket = Ticket.merge(rank.offer(length) for rank in prefill)
    assert near.put(range(length), ticket) == length
    assert near.stats().tiers["memory"].bytes == length * 70_272
    for rank in prefill:
        rank.kill()

    ticket, readers = far.get(range(length)), Readers.new(2)
    for number, rank in enumerate(decode):
        rank.call("pull", bytes(ticket), length, readers, number)
    assert sum(rank.call("receipt").bytes for rank in decode) == length * 70_272
    assert all(rank.call("holds", length) for rank in decode)
    assert far.stats().tiers["backend"].hits == 4


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_backend_that_fails_is_a_miss_and_memory_still_serves(backend, fault, caplog):
    with store(entries=2, **backend.settings) as user:
        user.put(tokens(512))
        user.put(tokens(512, first=1))
        assert user.get(tokens(512)) == 512 and user.tier("backend").hits == 2
        backend.server.send_signal(fault)
        assert user.get(tokens(512, first=1)) == 0
        assert user.put(tokens(512, first=2)) == user.get(tokens(512, first=2)) == 512
        assert user.tier("backend").errors and "in the backend" in caplog.text
        with pytest.raises(PeerUnavailableError, match="did not delete"):
            user.client.delete(tokens(512, first=2))


def test_a_damaged_value_is_a_logged_miss(backend, caplog):
    name = f"kvtransfer/1/{EntryFormat.of(LAYOUT).keys(tokens(512))[1].hex()}"
    with store(**backend.settings) as user:
        user.put(tokens(512))
    direct = open_backend(backend.settings["backend"], Trust(insecure=True))
    value = direct.get(name)
    direct.delete(name)
    direct.put(name, value[:-1] + bytes([value[-1] ^ 1]))
    with store(**backend.settings) as user:
        assert user.get(tokens(512)) == 256
        assert f"{name} in the backend is damaged" in caplog.text
        assert direct.has([name]) == [False]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("localhost:6379", "SCHEME://HOST"),
        ("etcd://user:secret@localhost", "scheme from mooncake, valkey"),
        ("mooncake://localhost", "listens on every address"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        open_backend(url, Trust())
    assert "secret" not in str(refusal.value)


@pytest.mark.backend
@pytest.mark.parametrize("work", [["memory", "--peers"], ["disk"]], ids=["memory", "disk"])
def test_the_benchmark_runs_and_verifies_its_gets(work):
    with Program("bench", "store", *work, "--repeats=1") as bench:
        assert bench.finish() == 0 and "of_limit" in bench.output
        assert ("mooncake_gb_per_s" in bench.output) == ("--peers" in work)
