"""Sharded deployments, with every rank in a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kvtransfer import Connector, KVLayout, PagedCache, Part, Readers, Sharding, Ticket, errors
from tests import configs
from tests.cells import gqa, rank_layouts
from tests.ranks import RankProcess, holds, shuffled_tables
from tests.waiting import wait_until

PATIENT = {"lease_ttl": 120, "peer_timeout": 120}  # Sixteen processes share the cores.


@pytest.fixture
def deploy(opened, device):
    def start(model, sharding, tokens, **options):
        how = {"block_size": 64, "sharding": sharding}
        layouts = [KVLayout.from_model(model, rank=r, **how) for r in range(sharding.ranks)]
        return [opened(RankProcess(at, tokens, device, **PATIENT, **options)) for at in layouts]

    return start


def on_all(ranks, *call):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(lambda rank: rank.call(*call), ranks))


def hand_over(sources, destinations, tokens, chunk=None, as_is=False):
    """Returns the bytes that each destination rank read."""
    offered = ("offer_as_is", tokens) if as_is else ("offer", tokens, chunk)
    ticket = Ticket.merge(map(Ticket.from_bytes, on_all(sources, *offered)))
    readers = Readers.new(len(destinations))
    for rank, destination in enumerate(destinations):
        destination.call("pull", bytes(ticket), tokens, readers, rank)
    for filled in range(chunk, tokens, chunk) if chunk else ():
        if filled == chunk:
            wait_until(lambda: all(on_all(destinations, "holds", chunk)), timeout=120)
        assert not any(on_all(destinations, "is_done"))
        on_all(sources, "advance", min(filled + chunk, tokens))
    receipts = on_all(destinations, "receipt")
    assert all(on_all(destinations, "holds", tokens))
    assert set(on_all(sources, "ending")) == {"released"}
    return [(receipt.transport, receipt.bytes) for receipt in receipts]


def test_deepseek_v3_from_tp_8_to_tp_8(tmp_path, deploy):
    model = configs.saved(tmp_path, configs.DEEPSEEK_V3)
    prefill, decode = deploy(model, Sharding(tp=8), 200), deploy(model, Sharding(tp=8), 200)
    assert hand_over(prefill, decode, 200) == [("local", 200 * 70_272)] * 8


@pytest.mark.thorough
def test_kimi_k2_from_tp_8_to_dcp_8_and_back(tmp_path, deploy, device):
    layers, longest = 16 if device == "cuda" else 1, 262_144
    model = configs.saved(tmp_path, configs.KIMI_K2, num_hidden_layers=layers)
    whole = deploy(model, Sharding(tp=8), longest)
    split = deploy(model, Sharding(tp=8, dcp=8), longest, transport="zmq")
    for tokens, chunk in [(3, None), (513, 100), (longest, 32_768)]:
        shares = [("zmq", len(range(rank, tokens, 8)) * layers * 1152) for rank in range(8)]
        assert hand_over(whole, split, tokens, chunk) == shares
        assert (
            hand_over(split, whole, tokens, as_is=True) == [("local", tokens * layers * 1152)] * 8
        )


def test_pipeline_stages_with_dcp_skip_no_layer(tmp_path, deploy, transport):
    model = configs.saved(tmp_path, configs.PHI3_SMALL, num_hidden_layers=5)
    prefill = deploy(model, Sharding(tp=2, pp=(1, 4), dcp=2, interleave=3), 131)
    decode = deploy(model, Sharding(tp=3), 131, transport=transport)
    shares = [(transport, 131 * 5 * heads * 512) for heads in (2, 3, 3)]
    assert hand_over(prefill, decode, 131, chunk=50) == shares


@pytest.mark.parametrize("slow_rank", ["finishes", "dies"])
def test_a_pull_completes_once_after_the_slowest_rank(opened, transport, slow_rank):
    parts = gqa(heads=4)
    layouts = rank_layouts(parts, Sharding(tp=4))
    sources = [opened(RankProcess(layout, 40)) for layout in layouts]
    # This reader wants heads 0 and 1, and so no byte of the slow rank's.
    layout = KVLayout.from_parts("m", parts, sharding=Sharding(tp=2))
    blocks, tables = shuffled_tables(layout, 40, seed=0)
    reader = opened(Connector(PagedCache.allocate(layout, blocks), transport=transport))
    on_all(sources, "address")
    ticket = Ticket.merge(s.offer(40, filled=9 if s is sources[3] else 40) for s in sources)
    pull, endings = reader.pull(ticket, range(40), tables), []
    pull.add_done_callback(endings.append)
    wait_until(lambda: holds(reader.cache, tables, range(40)))
    assert not pull.done() and on_all(sources, "leases") == [1] * 4
    if slow_rank == "finishes":
        sources[3].call("advance", 40)
        assert pull.result().bytes == 40 * 2 * 2 * 2 * 32
    else:
        sources.pop().kill()
        with pytest.raises(errors.PeerUnavailableError):
            pull.result()
    assert set(on_all(sources, "ending")) == {"released"}
    assert wait_until(lambda: endings) == [pull]


def test_a_ticket_that_misses_a_rank_is_refused(opened):
    layout = KVLayout.from_parts("m", gqa(), sharding=Sharding(tp=2))
    source = opened(Connector(PagedCache.allocate(layout, 1), listen="127.0.0.1:0"))
    reader = opened(Connector(PagedCache.allocate(KVLayout.from_parts("m", gqa()), 1)))
    offer = source.offer([5], [0])
    with pytest.raises(errors.IncompatibleLayoutsError, match="no source rank holds head 1"):
        reader.pull(offer.ticket, [5], [0]).result()
    assert offer.wait(5) == "released"
    with pytest.raises(errors.PromptMismatchError):
        Ticket.merge([offer.ticket, source.offer([6], [0]).ticket])


def test_groups_with_unlike_pools_move_a_state_of_real_size(opened, transport):
    """Kernels split attention's blocks and not a state's. This state is Nemotron-H-56B's."""
    parts = [*gqa(1), Part(1, "ssm", 256, 64 * 256, "float32", state=True)]

    def cache(seed, **arrangement):
        layout = KVLayout.from_parts("m", parts, **arrangement)
        firsts, generator = (planes[0] for planes in layout.tensors.values()), torch.Generator()
        shapes = [([9, 2][plane.group], plane.strides.block) for plane in firsts]
        generator.manual_seed(seed)
        random = partial(torch.randint, 64, dtype=torch.uint8, generator=generator)
        return PagedCache(layout, list(map(random, shapes)))

    theirs, ours = cache(0), cache(1, sharding=Sharding(tp=2), rank=1)
    source = opened(Connector(theirs, listen="127.0.0.1:0"))
    reader = opened(Connector(ours, transport=transport, verify_checksums=True))
    with pytest.raises(errors.InvalidRequestError, match="block 2 is outside the pool of 2"):
        source.offer(range(16), [[8], [2]])
    ticket = source.offer(range(16), [[8], [1]]).ticket
    assert reader.pull(ticket, range(16), [[7], [0]]).result().transport == transport
    assert torch.equal(ours.view(1, "ssm")[0], theirs.view(1, "ssm")[1, :, 128:])
    assert torch.equal(ours.view(0, "k")[7], theirs.view(0, "k")[8, :, 1:])


def test_recurrent_state_is_pulled_only_at_its_own_position(opened):
    layout = KVLayout.from_parts("m", [Part(0, "ssm", 2, 8, "float32", state=True)])
    source = opened(Connector(PagedCache.allocate(layout, 1), listen="127.0.0.1:0"))
    reader, ticket = (
        opened(Connector(PagedCache.allocate(layout, 1))),
        source.offer([5, 6], [0]).ticket,
    )
    with pytest.raises(errors.InvalidRequestError, match="valid after the 2 offered tokens"):
        reader.pull(ticket, [5, 6], [0], stop=1)
    assert reader.pull(ticket, [5, 6], [0]).result().bytes == 64
