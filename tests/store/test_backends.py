"""Several stores on one real backend, and a backend that fails."""

import itertools
import random
import signal
from contextlib import closing

import pytest

from kvtransfer import KVLayout, Readers, Sharding, StoreClient, Ticket
from kvtransfer.errors import ConfigError, PeerUnavailableError
from kvtransfer.layout.canonical import Entry, EntryFormat
from kvtransfer.rpc.trust import Trust
from kvtransfer.store.backends import open_backend
from kvtransfer.store.backends.tier import BackendTier
from kvtransfer.store.record import Header
from tests import configs
from tests.cells import gqa
from tests.cluster import Program
from tests.ranks import RankProcess
from tests.store.servers import MOONCAKE, VALKEY, start_backend, valkey_cli
from tests.store.stores import LAYOUT, User, start, store, tokens
from tests.waiting import wait_until


@pytest.mark.parametrize("backend", [VALKEY, MOONCAKE], indirect=True)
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
@pytest.mark.parametrize("backend", [VALKEY, MOONCAKE], indirect=True)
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
    name = f"kvtransfer/2/m/{EntryFormat.of(LAYOUT).keys(tokens(512))[1].hex()}"
    with store(**backend.settings) as user:
        user.put(tokens(512))
    direct = direct_client(backend)
    value = direct.get(name)
    direct.delete([name])
    direct.put(name, [value[:-1], bytes([value[-1] ^ 1])])
    with store(**backend.settings) as user:
        assert user.get(tokens(512)) == 256
        assert f"{name} in the backend is damaged" in caplog.text
        assert direct.has([name]) == [False]


def direct_client(backend):
    return open_backend(backend.settings["backend"], Trust(insecure=True))


def names_of(prompt, folder="2/m"):
    return [f"kvtransfer/{folder}/{key.hex()}" for key in EntryFormat.of(LAYOUT).keys(prompt)]


@pytest.mark.parametrize("mebibytes", [64, 80, 300])
def test_an_entry_of_any_size_goes_through(opened, backend, mebibytes):
    layout = KVLayout.from_parts("m", gqa(mebibytes // 4, heads=8, channels=256), block_size=256)
    prompt = tokens(512 if mebibytes < 100 else 256)
    settings = backend.settings | {"memory": 320 << 20}
    with store(**settings) as first:
        assert User(first.stack, first.address, layout, longest=512).put(prompt) == len(prompt)
    with store(**settings) as second:
        user = User(second.stack, second.address, layout, longest=512)
        assert user.get(prompt) == len(prompt)
        assert (user.tier("backend").hits, user.tier("backend").errors) == (len(prompt) // 256, 0)
    last = EntryFormat.of(layout).keys(prompt)[-1]
    direct_client(backend).delete([f"kvtransfer/2/m/{last.hex()}/1"])
    with store(**settings) as third, StoreClient(third.address, layout) as client:
        assert client.lookup(prompt) == len(prompt) - 256


def test_an_entry_that_lost_a_value_is_whole_when_other_bytes_are_put(opened, backend):
    direct, entry = direct_client(backend), Entry(b"k" * 32, size=33 << 20, model="m")
    tier, read = opened(closing(BackendTier(direct))), bytearray(entry.size)
    assert tier.write(entry, memoryview(b"a" * entry.size))
    direct.delete([f"kvtransfer/2/m/{entry.key.hex()}/1"])
    assert tier.write(entry, memoryview(b"b" * entry.size))
    assert tier.read(entry, memoryview(read)) and set(read) == set(b"b")


class Dying:
    """A client that does nothing more after so many changes, as if its store were killed."""

    def __init__(self, client, changes):
        self._client, self.changes = client, changes

    def __getattr__(self, name):
        def call(*arguments, **options):
            self.changes -= name in ("put", "delete")
            if self.changes < 0:
                raise OSError("killed")
            return getattr(self._client, name)(*arguments, **options)

        return call


def test_a_record_of_format_1_survives_a_kill_at_each_step_of_its_move(opened, backend):
    direct, payload = direct_client(backend), memoryview(random.randbytes(33 << 20))
    for changes in itertools.count():
        entry = Entry(bytes([changes + 1]) * 32, size=len(payload), model=f"m{changes}")
        old = f"kvtransfer/1/{entry.key.hex()}"
        direct.put(old, [bytes(Header.of(entry.key, entry.parent, payload)), payload])
        for client in (dying := Dying(direct, changes), direct):
            tier, read = opened(closing(BackendTier(client))), bytearray(entry.size)
            assert tier.has([entry]) == [True]
            assert tier.read(entry, memoryview(read)) and bytes(read) == bytes(payload)
        if dying.changes >= 0:
            break
        tier.delete([entry])
    # The catalogue, two values, and the old name.
    assert (changes, direct.has([old])) == (4, [False])


def test_a_prefix_that_memory_serves_stays_in_the_backend(backend):
    direct, names = direct_client(backend), names_of(tokens(512))
    with store(**backend.settings) as user:
        user.put(tokens(512))
        direct.delete(names[:1])  # As its eviction would.
        assert user.get(tokens(512)) == 512 and not user.tier("backend").hits
        wait_until(lambda: all(direct.has(names)))
    with store(**backend.settings) as user:
        assert user.get(tokens(512)) == 512


@pytest.mark.backend
@pytest.mark.parametrize("why", ["served from the disk", "pinned"])
def test_valkey_sees_the_use_of_a_prefix_that_it_does_not_serve(opened, tmp_path, why):
    backend, names = start_backend("valkey", opened), names_of(tokens(1024))

    def idle():
        return [int(valkey_cli(backend.ports[0], "object", "idletime", name)) for name in names]

    with store(entries=2, disk=str(tmp_path), **backend.settings) as user:
        user.put(tokens(1024))
        if why == "pinned":
            assert user.client.pin(tokens(1024)) == 1024
        wait_until(lambda: min(idle()) >= (1 if why == "pinned" else 2))
        if why != "pinned":
            assert user.get(tokens(1024)) == 1024 and not user.tier("backend").hits
        wait_until(lambda: max(idle()) == 0)


@pytest.mark.backend
@pytest.mark.parametrize("kind", ["valkey", "mooncake"])
def test_a_backend_that_comes_back_empty_is_used_again(opened, kind):
    backend = start_backend(kind, opened)
    with store(entries=2, **backend.settings) as user:
        for first in range(2):
            user.put(tokens(512, first))
        backend.kill()
        assert user.client.lookup(tokens(512)) == 0 and user.tier("backend").errors
        start_backend(kind, opened, backend.ports)
        wait_until(lambda: user.put(tokens(1024)) == 1024)
        assert user.get(tokens(1024)) == 1024


@pytest.mark.backend
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_cluster_that_loses_a_node_misses_and_then_recovers(opened, fault):
    cluster, prompts = start_backend("cluster", opened), [tokens(2048, n) for n in range(4)]
    with store(entries=4, **cluster.settings) as user:
        assert [user.put(prompt) for prompt in prompts] == [2048] * 4
        assert all(int(valkey_cli(port, "dbsize")) for port in cluster.ports)
        assert [user.get(prompt) for prompt in prompts] == [2048] * 4
        cluster.server.send_signal(fault)  # It is the one that the URL names.
        assert max(user.get(prompt) for prompt in prompts) < 2048  # Each is checked.
        assert user.tier("backend").errors
        cluster.server.kill()
        lost, *left = cluster.ports
        nodes = valkey_cli(left[0], "cluster", "nodes").splitlines()
        node, *_, slots = next(line for line in nodes if f":{lost}@" in line).split()
        for port in left:  # An operator gives its slots to another node.
            valkey_cli(port, "cluster", "forget", node)
        valkey_cli(left[0], "cluster", "addslotsrange", *slots.split("-"))
        wait_until(lambda: user.put(prompts[0]) == 2048, every=0.2)
        assert user.get(prompts[0]) == 2048


@pytest.mark.backend
def test_mooncakes_elected_master_is_found_and_then_its_successor(opened):
    backend = start_backend("mooncake+etcd", opened)
    with store(entries=2, **backend.settings) as user:
        wait_until(lambda: user.put(tokens(1024)) == 1024)
        assert user.get(tokens(1024)) == 1024 and user.tier("backend").hits
        backend.server.kill()
        wait_until(lambda: user.put(tokens(1024, first=1)) == 1024, 120, 0.5)
        assert user.get(tokens(1024, first=1)) == 1024


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("localhost:6379", "SCHEME://HOST"),
        ("etcd://user:secret@localhost", "scheme from mooncake, valkey"),
        ("valkey://user:secret@localhost:6379,other:port", "SCHEME://HOST"),
        ("mooncake://localhost", "listens on every address"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        open_backend(url, Trust())
    assert "secret" not in str(refusal.value)


@pytest.mark.backend
@pytest.mark.parametrize("work", ["memory --peers", "disk", "readers", "busy"])
def test_the_benchmark_runs_and_verifies_its_gets(work):
    with Program("bench", "store", *work.split(), "--repeats=1", "--tokens=2560") as bench:
        figure = {"readers": "reads_per_entry", "busy": "p99_ms"}.get(work, "of_limit")
        assert bench.finish() == 0 and figure in bench.output
        assert ("mooncake_gb_per_s" in bench.output) == ("--peers" in work)
