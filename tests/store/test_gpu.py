"""Between a GPU and the store's memory on one host."""

from contextlib import ExitStack

import pytest

from kvtransfer import KVLayout, Part, Sharding, StoreClient, Ticket
from tests.cells import gqa
from tests.ranks import RankProcess
from tests.store.stores import LAYOUT, User, start, store, tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("entries", [64, 3], ids=["whole", "streamed"])
def test_a_gpus_kv_goes_to_disk_and_comes_back_to_a_gpu_and_to_a_host(tmp_path, entries, checksums):
    prompt, options = tokens(2000), {"transport": "local", "verify_checksums": checksums}
    with store(entries, disk=str(tmp_path), **options) as host:
        assert User(host.stack, host.address, device="cuda").put(prompt) == 1792
    with store(entries, disk=str(tmp_path)) as host:
        gpu = User(host.stack, host.address, device="cuda", **options)
        assert (gpu.get(prompt), gpu.receipt.transport, gpu.tier("disk").hits) == (1792, "local", 7)
        assert (host.get(prompt), host.receipt.transport) == (1792, "local")


def test_ranks_in_other_processes_put_and_get_with_no_socket(opened):
    _, address = start(opened, "--memory=600MiB", "--transport=local")
    parts = gqa(layers=4, heads=8, channels=128, dtype="bfloat16")
    client = opened(StoreClient(address, KVLayout.from_parts("m", parts)))
    layouts = [KVLayout.from_parts("m", parts, sharding=Sharding(tp=2), rank=n) for n in (0, 1)]
    ranks = [opened(RankProcess(layout, 20_480, device="cuda")) for layout in layouts]
    ticket = Ticket.merge(rank.offer(20_480) for rank in ranks)
    assert client.put(range(20_480), ticket) == 20_480  # It spans two pinned steps.
    whole = KVLayout.from_parts("m", parts, block_size=64, order="hnd")
    reader = opened(RankProcess(whole, 20_480, device="cuda"))
    reader.call("pull", bytes(client.get(range(20_480))), 20_480, None, None)
    assert reader.call("receipt").transport == "local" and reader.call("holds", 20_480)


def test_a_store_that_has_no_gpu_takes_puts_over_a_socket_and_is_still_read_directly(opened):
    program, address = start(opened, "--memory=16MiB", env={"CUDA_VISIBLE_DEVICES": ""})
    gpu = User(opened(ExitStack()), address, device="cuda")
    assert gpu.put(tokens(512)) == gpu.get(tokens(512)) == 512
    assert gpu.receipt.transport == "local"
    program.wait_for("give the store that GPU")


def test_a_put_from_a_gpu_converts_to_the_entries_dtype():
    narrow = KVLayout.from_parts("m", [Part(p.layer, p.name, 2, 8, "bfloat16") for p in gqa()])
    with store(transport="local") as host:
        gpu = User(host.stack, host.address, narrow, device="cuda")
        for tensor in (planes := [gpu.connector.cache.view(*p.key) for p in narrow.planes]):
            tensor.normal_()
        assert host.client.put(tokens(512), gpu.connector.offer(tokens(512), gpu.tables).ticket)
        host.connector.pull(host.client.get(tokens(512)), tokens(512), host.tables).result()
        blocks = host.tables[0][:32]
        for plane, theirs in zip(LAYOUT.planes, planes, strict=True):
            assert host.connector.cache.view(*plane.key)[blocks].equal(theirs[blocks].float().cpu())
