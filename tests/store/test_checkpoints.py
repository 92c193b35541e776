"""Windows, chunks, recurrent state and compressed rows, checked cell by cell."""

import random
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvtransfer import KVLayout, Part, Readers, Sharding, StoreClient, Ticket, errors
from tests.cells import Truth, gqa, random_parts, random_ranks, rank_layouts
from tests.store.stores import connected, store, tokens
from tests.waiting import wait_until

FULL = gqa(layers=1, channels=2)
STATE = [
    Part(1, "conv", 4, 6, "float32", state=True),
    Part(1, "ssm", 4, 512, "float32", state=True),
]


def beside_full(**kind):
    return [*FULL, *(replace(part, layer=1, **kind) for part in FULL)]


class Model:
    """Puts and gets through deployments that last for one call."""

    def __init__(self, stack, address, parts):
        self.parts, self._cells = parts, Truth()
        self.client = stack.enter_context(StoreClient(address, KVLayout.from_parts("m", parts)))

    def _truth(self, prompt):
        """A token's KV is the same in every prefix, but a state is another after each."""
        states = {(part.layer, part.name) for part in self.parts if part.state}

        def value(key, size):
            return self._cells.value((key, prompt[0], key[:2] in states and len(prompt)), size)

        return SimpleNamespace(value=value)

    def put(self, prompt, layouts=None):
        with ExitStack() as stack:
            layouts = layouts or rank_layouts(self.parts, Sharding(tp=2))
            ranks, truth = connected(stack.enter_context, layouts, len(prompt)), self._truth(prompt)
            offers = [at.offer(prompt, rank.fill(truth, len(prompt)).tables) for rank, at in ranks]
            return self.client.put(prompt, Ticket.merge(offer.ticket for offer in offers))

    def get(self, prompt, layouts=None, start=0):
        """How many tokens came, once exactly the cells that resuming takes have been written."""
        promised, ticket = self.client.lookup(prompt), self.client.get(prompt)
        assert promised == (ticket.tokens if ticket else 0)
        layouts, prompt = layouts or rank_layouts(self.parts, Sharding()), prompt[:promised]
        with ExitStack() as stack:
            readers, ranks = Readers.new(len(layouts)), layouts if ticket else []
            for n, (rank, at) in enumerate(connected(stack.enter_context, ranks, promised)):
                at.pull(ticket, prompt, rank.tables, start=start, readers=readers, rank=n).result()
                rank.expect(self._truth(prompt), range(start, promised), promised)
                assert rank.is_as_expected()
        return promised


@pytest.mark.parametrize("seed", range(10))
def test_any_cache_resumes_in_any_other_layout(tmp_path, seed):
    rng = random.Random(seed)
    kinds = [{"window": rng.choice([2, 100, 257, 300])}, {"chunk": rng.choice([96, 256, 384])}]
    kinds += [{"compression": rng.choice([4, 128])}, {}]
    rng.shuffle(kinds)
    parts = [p for p in random_parts(rng) if not (p.state or p.side)]
    parts = [replace(p, **{"window": None, "channels": 3} | kinds[p.layer]) for p in parts]
    parts += [replace(part, layer=parts[-1].layer + 1, heads=12) for part in STATE[: seed % 3]]
    parts = [replace(part, heads=1) if part.heads == 6 else part for part in parts]
    with store(disk=str(tmp_path)) as user:
        model = Model(user.stack, user.address, parts)
        assert model.put(tokens(768), random_ranks(rng, parts)) == 768
    form = model.client._format
    with store(memory=(2 if seed % 2 else 8) * form.span_bytes, disk=str(tmp_path)) as user:
        model.client = Model(user.stack, user.address, parts).client
        assert model.get(tokens(1000), random_ranks(rng, parts), rng.choice([0, 300, 760])) == 768
        assert user.tier("disk").hits or not user.tier("disk").entries  # A chunk may end there.


@pytest.mark.parametrize(
    "parts",
    [beside_full(window=100), [*FULL, *STATE], [replace(p, layer=0) for p in STATE]],
    ids=["window", "state", "only state"],
)
def test_a_lookup_gives_the_longest_prefix_from_which_every_group_resumes(lower, parts):
    with store(**lower.settings) as user:
        model = Model(user.stack, user.address, parts)
        assert [model.put(tokens(length)) for length in (512, 1280)] == [512, 1280]
    with store(**lower.settings) as user:
        model.client = Model(user.stack, user.address, parts).client
        assert [model.get(tokens(length)) for length in (511, 1279, 1500)] == [0, 512, 1280]
        assert model.get([*tokens(1100), *[7] * 400]) == 512
        model.client.delete(tokens(1500), start=1024)
        assert model.get(tokens(1500)) == 512
        model.client.delete(tokens(1500))
        assert model.get(tokens(1500)) == user.tier("memory").entries == 0


def test_only_the_tail_of_a_window_takes_space_and_turns_share_it():
    row = 2 * 2 * 2 * 4
    with store() as user:
        model = Model(user.stack, user.address, beside_full(window=601))
        model.put(tokens(1024))
        assert user.tier("memory").bytes == (1024 + 600) * row
        model.put(tokens(1280))  # Its window begins in the middle of a span that is stored.
        assert user.tier("memory").bytes == (1280 + 600 + 256 + 88) * row
        assert [model.get(tokens(length)) for length in (1024, 1280)] == [1024, 1280]


def test_a_pull_that_needs_an_earlier_window_fails():
    with store() as user:
        model = Model(user.stack, user.address, beside_full(window=100))
        model.put(tokens(512))
        [(rank, at)] = connected(
            user.stack.enter_context, rank_layouts(model.parts, Sharding()), 512
        )
        with pytest.raises(errors.LeaseLostError, match="left the source's window"):
            at.pull(model.client.get(tokens(512)), tokens(512), rank.tables, stop=511).result()


def test_a_put_between_boundaries_says_why_it_kept_nothing(caplog):
    with store() as user:
        assert Model(user.stack, user.address, [*FULL, *STATE]).put(tokens(600)) == 0
        assert "kept only at a multiple of 256 tokens" in caplog.text
        wait_until(lambda: not user.tier("memory").bytes)


def test_a_source_that_keeps_every_token_serves_readers_with_and_without_the_window():
    with store() as user:
        windowed = Model(user.stack, user.address, beside_full(window=100))
        assert windowed.put(tokens(600), rank_layouts(beside_full(), Sharding(tp=2))) == 512
        assert [windowed.get(tokens(length)) for length in (300, 600)] == [256, 512]
        assert Model(user.stack, user.address, beside_full()).client.lookup(tokens(600)) == 512


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_states_keep_to_their_share_and_the_oldest_go(tmp_path, tier):
    state, entry = 4 * (6 + 512) * 4, 256 * 2 * 2 * 2 * 4
    size = {"memory": 20 * state}
    if tier == "disk":
        size = {"memory": 2 * (state + entry), "disk": str(tmp_path), "disk_size": 20 * state}
    with store(checkpoint_share=0.16, **size) as user:
        model = Model(user.stack, user.address, [*FULL, *STATE])
        assert [model.put(tokens(256 * n)) for n in range(1, 7)] == [256 * n for n in range(1, 7)]
        assert user.tier(tier).entries == 6 + 3
        assert [model.get(tokens(256 * n)) for n in (3, 4, 6)] == [0, 1024, 1536]


def test_a_checkpoint_that_is_larger_than_the_share_evicts_no_other(caplog):
    with store(memory=100 * 256 * 32, checkpoint_share=0.03) as user:
        model = Model(user.stack, user.address, beside_full(window=1024))
        assert [model.put(tokens(256)), model.put(tokens(1280, first=1))] == [256, 0]
        assert model.get(tokens(256)) == 256 and "raise --checkpoint-share" in caplog.text


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_turn_does_not_evict_the_part_of_its_window_that_is_stored(tmp_path, tier):
    row = 2 * 2 * 2 * 4
    size = {"memory": 8000 * row}
    if tier == "disk":
        size = {"memory": 1024 * row, "disk": str(tmp_path), "disk_size": 8000 * row}
    with store(checkpoint_share=0.1, **size) as user:
        model = Model(user.stack, user.address, beside_full(window=601))
        assert [model.put(tokens(length)) for length in (1024, 1280)] == [1024, 1280]
        assert model.get(tokens(1280)) == 1280


def test_a_prefix_that_could_never_reach_its_checkpoint_evicts_no_other(caplog):
    with store(memory=20 * 8192) as user:
        model = Model(user.stack, user.address, [*FULL, *STATE])
        assert [model.put(tokens(512)), model.put(tokens(30 * 256, first=1))] == [512, 0]
        assert model.get(tokens(512)) == 512 and "raise --memory or --disk-size" in caplog.text


def test_a_damaged_state_falls_back_to_the_checkpoint_before(tmp_path):
    with store(disk=str(tmp_path)) as user:
        model = Model(user.stack, user.address, [*FULL, *STATE])
        for length in (256, 768):
            model.put(tokens(length))
    form = model.client._format
    [state] = form.checkpoint(form.keys(tokens(768)), 3)
    with (tmp_path / "entries" / state.key.hex()).open("r+b") as file:
        file.seek(200)
        file.write(b"damage")
    with store(disk=str(tmp_path)) as user:
        model.client = Model(user.stack, user.address, model.parts).client
        assert model.client.get(tokens(768)).tokens == model.get(tokens(768)) == 256
