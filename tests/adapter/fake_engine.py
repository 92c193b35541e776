"""A scheduler loop without a model, around the real adapter and a real connector in each rank.

A token's KV is a hash of the weights and of the tokens up to it. Each step checks the KV that it
would attend to, and writes that of its new tokens. Freed blocks are overwritten.
"""

import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import accumulate, count

import torch

from kvtransfer import KVLayout, PagedCache, Part, Prompt, Sharding, Trust
from kvtransfer.adapter.base import AdapterConfig
from kvtransfer.adapter.ranks import StepReport
from kvtransfer.adapter.runner import Origin, RankCache, RankRunner
from kvtransfer.adapter.steps import StepAdapter
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.rpc.trust import Address
from kvtransfer.settings import TransferSettings
from tests.adapter.router_side import RouterSide
from tests.waiting import wait_until

BLOCK = 16
_ids = map(str, count())


@dataclass(eq=False)
class FakeRequest:
    tokens: list
    request_id: str = field(default_factory=partial(next, _ids))
    num_computed_tokens: int = 0
    num_output_tokens: int = 0
    arrival_time: float = field(default_factory=time.time)
    state: str = "waiting"
    blocks: list = field(default_factory=list)
    computed_here: int = 0
    handoff = ticket = None

    @property
    def num_prompt_tokens(self):
        return len(self.tokens)


def path(request):
    """How its KV came, and how many tokens were computed for it."""
    handoff = request.handoff
    return handoff.route, handoff.transport, handoff.tokens, request.computed_here


class FakeBlocks:
    """Reference counts, and a prefix cache whose blocks are the last to be reused."""

    def __init__(self, total, on_reuse):
        self.total, self._on_reuse, self.reserves = total, on_reuse, True
        self.users, self.cached, self.uncached = Counter(), {}, set()

    @property
    def in_use(self):
        return len(+self.users)

    def usage(self):
        return self.in_use, self.total

    def pin(self, tables):
        self.users.update(blocks := [block for block in tables[0] if block >= 0])
        return partial(self.users.subtract, blocks)

    def table(self, request, group, part=slice(None)):
        return request.blocks[part]

    def reserve(self, request):
        return self.reserves

    def lookup(self, prompt):
        def look_up():
            hits = self.hits(prompt.tokens)
            return prompt.prefix(len(hits) * BLOCK) if hits else None, [hits]

        return look_up

    def uncache(self, request, loaded, blocks):
        self.uncached.update(blocks)

    def drop_cached(self, running):
        self.cached.clear()
        self.uncached.update(block for request in running for block in request.blocks)

    def hits(self, tokens):
        hits = []
        while (stop := BLOCK * (len(hits) + 1)) < len(tokens):
            if (block := self.cached.get(tuple(tokens[:stop]))) is None:
                break
            hits.append(block)
        return hits

    def allocate(self, request, hits):
        free = [block for block in range(self.total) if not self.users[block] and block not in hits]
        free.sort(key=set(self.cached.values()).__contains__)
        if len(free) < (needed := -(-len(request.tokens) // BLOCK) - len(hits)):
            return False
        new = free[:needed]
        self.cached = {key: block for key, block in self.cached.items() if block not in new}
        self.uncached.difference_update(new)
        self._on_reuse(new)
        request.blocks = hits + new
        self.users.update(request.blocks)
        return True

    def publish(self, request):
        for index, block in enumerate(request.blocks[: len(request.tokens) // BLOCK]):
            if block not in self.uncached:
                self.cached.setdefault(tuple(request.tokens[: BLOCK * (index + 1)]), block)


class FakeEngine(ExitStack):
    """Computes each prompt, `chunk` tokens in a step, and then ends its request."""

    def __init__(
        self,
        role="both",
        *,
        tp=1,
        blocks=64,
        dtype="float32",
        window=None,
        store=None,
        ttl=600,
        chunk=1024,
        layers=1,
        peer_timeout=8,
    ):
        super().__init__()
        self.weights, self.requests, self._window = 0, [], window
        self._chunk, self._layers = chunk, range(layers)
        self.ends = True
        """Whether a request ends with its prompt."""
        self.before_step = self.before_layer = lambda *_: None
        """Called once the scheduler has planned a step, and before each of its layers."""
        parts = [Part(at, name, 2, 4, dtype, window=window) for at in self._layers for name in "kv"]
        self.caches, self.ranks, self._pulled = [], [], defaultdict(list)
        for rank in range(tp):
            arrangement = {"block_size": BLOCK, "sharding": Sharding(tp=tp), "rank": rank}
            layout = KVLayout.from_parts("config@first", parts, **arrangement)
            self.caches.append(cache := PagedCache.allocate(layout, blocks))
            described = RankCache(cache, dict(enumerate(layout.groups)), [Origin(0)])
            options = {"listen": "127.0.0.1:0", "threads": 1, "lease_ttl": ttl}
            options["peer_timeout"] = peer_timeout
            connect = partial(HostedConnector, cache, **options)
            self.ranks.append(RankRunner(rank, described, lambda same=described: same, connect))
            self.callback(self.ranks[-1].close)
        settings = TransferSettings(store=store, store_timeout=60)
        config = AdapterConfig(settings, Trust(), role, max_model_len=1024, max_requests=8)
        self.blocks = FakeBlocks(blocks, self._overwrite)
        infos = [rank.info() for rank in self.ranks]
        self.adapter = StepAdapter(config, infos, self.blocks, Address("127.0.0.1", 0))
        self.callback(self.adapter.close)

    def _views(self, layers):
        return [cache.view(at, name) for cache in self.caches for at in layers for name in "kv"]

    def _overwrite(self, blocks):
        for view in self._views(self._layers):
            view[blocks] = -1

    @cached_property
    def router(self):
        return self.enter_context(RouterSide(self.adapter.status.port))

    def early(self, tokens, ticket=None, piece=1 << 30):
        """Add a prefill whose ticket goes to `router` as soon as it can."""
        return self.add(tokens, ticket, offers=True, early=piece, call=self.router.new_call())

    def counts(self, name):
        return dict(self.adapter.counters[name])

    def add(self, tokens, ticket=None, **options):
        self.requests.append(request := FakeRequest(list(tokens)))
        self.adapter.add(request, Prompt(tokens), lambda: ticket, **options)
        return request

    def abort(self, request):
        self.adapter.finish(request.request_id, None)
        request.state = "draining" if request.state == "loading" else self._free(request)

    def preempt(self, request):
        self.blocks.users.subtract(request.blocks)
        request.state, request.blocks, request.num_computed_tokens = "waiting", [], 0
        self.adapter.on_preempted(request.request_id)

    def _free(self, request):
        self.blocks.users.subtract(request.blocks)
        self.requests.remove(request)
        return "done"

    def _in(self, *states):
        return [request for request in self.requests if request.state in states]

    def _admit(self, request):
        hits = self.blocks.hits(request.tokens)
        external = self.adapter.match(request.request_id, len(hits) * BLOCK)
        if external is not None and self.blocks.allocate(request, hits):
            self.adapter.start(request.request_id, external)
            request.num_computed_tokens = len(hits) * BLOCK + external
            request.state = "loading" if external else "running"

    def _right(self, request):
        """Each token's KV, and the block and the slot where it belongs."""
        hashes = accumulate(request.tokens, lambda a, b: (a * 31 + b) % 251, initial=self.weights)
        right, at = torch.tensor(list(hashes)[1:]), torch.arange(len(request.tokens))
        return right[:, None, None], torch.tensor(request.blocks)[at // BLOCK], at % BLOCK

    def holds(self, request, layer=0):
        """For how many of the request's tokens that layer has the right KV."""
        right, rows, slots = self._right(request)
        held = [(view[rows, slots] == right).flatten(1) for view in self._views([layer])]
        return int(torch.cat(held, 1).all(1).sum())

    def _forward(self, request, new, layer):
        (right, rows, slots), done = self._right(request), new.start
        live = slice(max(done - self._window + 1, 0) if self._window else 0, done)
        for view in self._views([layer]):
            assert (view[rows[live], slots[live]] == right[live]).all(), "wrong KV"
            view[rows[new], slots[new]] = right[new].to(view.dtype)

    def step(self):
        for request in self._in("waiting"):
            self._admit(request)
        chunks = {}
        for request in self._in("running"):
            done = request.num_computed_tokens
            chunks[request] = new = slice(done, min(done + self._chunk, len(request.tokens)))
            self.adapter.on_scheduled(request.request_id, done, new.stop - done)
        plan, aborted = self.adapter.take_plan(), [r.request_id for r in self._in("draining")]
        self.before_step(plan)
        for rank in self.ranks:
            rank.start_step(plan)
        for layer in self._layers:
            for rank in self.ranks:
                rank.on_layer(layer)
            self.before_layer(layer)
            for request, new in chunks.items():
                self._forward(request, new, layer)
        for rank in self.ranks:
            rank.end_step()
            for request_id, succeeded in rank.poll_pulls(aborted).items():
                self._pulled[request_id].append(succeeded)
        reports = filter(None, [rank.take_report() for rank in self.ranks])
        self.adapter.on_report(reduce(StepReport.aggregate, reports, StepReport()))
        self._end_pulls()
        for request, new in chunks.items():
            request.computed_here += new.stop - new.start
            request.num_computed_tokens = new.stop
            if self.ends and new.stop == len(request.tokens):
                request.num_output_tokens = 1
                self.blocks.publish(request)
                ended = self.adapter.finish(request.request_id, request.tokens)
                request.handoff, request.ticket = ended.handoff, ended.ticket
                request.state = self._free(request)

    def _end_pulls(self):
        for request in self._in("loading", "draining"):
            if len(self._pulled[request.request_id]) < len(self.ranks):
                continue
            succeeded = all(self._pulled.pop(request.request_id))
            if request.state == "draining":
                request.state = self._free(request)
            elif not succeeded:
                self.blocks.users.subtract(request.blocks)
                request.state, request.blocks, request.num_computed_tokens = "waiting", [], 0
            else:
                request.state = "running"

    def until(self, condition):
        return wait_until(lambda: self.step() or condition())

    def finish(self, request):
        self.until(lambda: request.state == "done")
        return request

    def prefill(self, tokens, **options):
        return self.finish(self.add(tokens, offers=True, **options)).ticket

    def decode(self, tokens, ticket=None):
        return self.finish(self.add(tokens, ticket))

    def drain(self):
        """Leases outlast any test, so one that ends was ended on purpose."""
        self.until(lambda: not self.requests and not self.adapter.connector.leases)
        assert self.blocks.in_use == 0

    def update(self, weights, name=None):
        self.adapter.on_weights_update()
        self.weights = weights
        if name:
            self.adapter.on_weights_name(name)
