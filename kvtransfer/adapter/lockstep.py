"""Runs the policy in an engine whose ranks each have a scheduler, and step together, as in SGLang.

Every rank makes the same calls in the same order. So the ranks draw the same ids without a word
between them, and the first can write a ticket for all. The engine polls each request's `Sender` or
`Receiver`, and goes by the rank that has come least far. Decode takes all of a prompt's KV and
prefill's first token. It computes no prompt, so a transfer that fails ends its request.
"""

import enum
import hashlib
import itertools
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from kvtransfer.adapter.base import AdapterConfig, BlockManager, Request, Tables
from kvtransfer.adapter.policy import Adapter, Load
from kvtransfer.adapter.rooms import RoomClient, RoomService
from kvtransfer.adapter.service import StatusService
from kvtransfer.adapter.status import Counters, RecentPrefixes
from kvtransfer.adapter.store import PUT_SECONDS
from kvtransfer.client import Handoff, WorkerInfo
from kvtransfer.connector import Offer, Pull, Readers
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.connector.reader.pull import failure_of
from kvtransfer.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    KVTransferError,
    LeaseExpiredError,
    LeaseRevokedError,
    ModelMismatchError,
    PullCancelledError,
)
from kvtransfer.keys import Prompt, block_keys, root_key
from kvtransfer.layout import Ints
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address
from kvtransfer.rpc.v1.rooms_pb2 import FirstToken, RoomEvent

_RENEWALS = 1024
"""The most renewals at once, so that a silent source delays no other. Threads start as needed."""
_UNNAMED = (
    "the weights have changed and have no name, so no KV can move; give them a weight_version, "
    "which counts once the engine is idle"
)

log = logging.getLogger(__name__)


class Progress(enum.Enum):
    FAILED = enum.auto()
    WAITING = enum.auto()
    """For prefill's ticket. Decode must reserve nothing yet."""
    READY = enum.auto()
    """For the engine to compute the prompt, or to reserve blocks for it."""
    MOVING = enum.auto()
    DONE = enum.auto()


class LockstepAdapter(Adapter):
    """One rank's adapter. Its scheduler's thread calls it.

    `gather` takes a value from every rank, and gives each rank the list. The first rank serves
    routers and rooms on `listen`.
    """

    connector: HostedConnector

    def __init__(
        self,
        config: AdapterConfig,
        connector: HostedConnector,
        blocks: BlockManager,
        rank: int,
        gather: Callable[[Any], list[Any]],
        listen: Address,
    ) -> None:
        ranks = gather((connector.cache.layout, connector.source, secrets.token_bytes(16)))
        layouts, self._sources, seeds = zip(*ranks, strict=True)
        super().__init__(config, layouts, blocks, connector, Counters())
        self.rank, self._seed, self._draws = rank, seeds[0], itertools.count()
        self._gather, self.rooms = gather, RoomService()
        self.room_client = RoomClient(config.trust, config.settings.peer_timeout)
        self.senders: dict[int, Sender] = {}
        """Those that have not been closed, by room."""
        self.receivers: set[Receiver] = set()
        self.renewals = ThreadPoolExecutor(_RENEWALS, "kvtransfer-renew")
        self.computed, self.has_converted = 0, False
        self.status = StatusService(self.info)
        self._prefixes = RecentPrefixes(self.status.reporter.on_cache_event)
        self._key_tokens = self.info().block_size
        if rank == 0:
            self.status.listen(listen, config.trust, self.rooms.service)

    def info(self) -> WorkerInfo:
        return self.describe(self.computed)

    def close(self) -> None:
        self.status.close()
        self.room_client.close()
        self.renewals.shutdown(wait=False)
        super().close()
        self.connector.close()

    def draw(self) -> bytes:
        """Return the next id for a lease or a pull, which is the same on every rank."""
        return hashlib.sha256(self._seed + next(self._draws).to_bytes(8)).digest()[:16]

    def ticket_of_all(self, offer: Offer, *, opening: bool) -> Ticket:
        """Write the ticket for every rank's part of an offer, which others may be `opening`."""
        [ours] = offer.ticket.sources
        shared = {"lease": ours.lease, "grows": ours.grows, "opening": opening}
        sources = tuple(replace(source, **shared) for source in self._sources)
        return replace(offer.ticket, sources=sources).signed(self.config.trust)

    # Requests.

    def add(self, request: Request, call: str) -> None:
        """Note a new request. `call` is a router's name for it."""
        self.counters.add("requests")
        self.status.on_request(request, call, prefills=self.config.role == "prefill")

    def finish(self, request: Request, cached: Prompt | None) -> None:
        """Forget a request. `cached` is what it leaves in the prefix cache."""
        self.status.on_finish(request)
        if cached and self.rank == 0:
            root = root_key(self.weights.model, self.layouts[0].planes[0].dtype, cached)
            self._prefixes.touch(block_keys(root, cached.tokens, self._key_tokens))

    def on_step(self, cached_tokens: int) -> None:
        """Call it in every turn of the scheduler's loop, with the size of the prefix cache."""
        self._prefixes.trim(cached_tokens // self._key_tokens)
        self.status.on_step()
        for receiver in self.receivers:
            receiver.renew()

    def count_fallbacks(self) -> None:
        news = Counter(self.connector.fallbacks) - self.counters["fallbacks"]
        for transport, peers in news.items():
            self.counters.add("fallbacks", transport, peers)

    # The store.

    def save(self, prompt: Prompt, tables: Tables) -> Offer | None:
        """Have the store pull a prompt. The engine keeps the blocks until the offer is done."""
        offer = None
        try:
            offer = self.connector.offer_under(self.draw(), prompt, tables)
        except KVTransferError as error:
            log.warning("could not offer %d tokens to the store: %s", len(prompt), error)
        # A store of the first release cannot wait for a lease, so every rank opens its own first.
        if not all(self._gather(offer is not None)) or not offer:
            if offer:
                offer.revoke()
            return None
        self.pin(offer, tables)
        offer.advance(len(prompt))
        store, ticket = self.store, self.ticket_of_all(offer, opening=False)
        assert store

        def put() -> None:
            try:
                if (known := store.lookup(prompt)) is not None:
                    store.put(prompt, ticket, known, PUT_SECONDS)
            finally:
                if not offer.done():
                    self.connector.release(ticket)

        if self.rank == 0 and self.has_converted:  # Nothing says which cached blocks those are.
            self.counters.add("store_events", "dropped_write")
            self.connector.release(ticket)
        elif self.rank == 0 and store.admits_write():
            store.write_behind(put)
        elif self.rank == 0:
            self.connector.release(ticket)
        return offer

    # The weights.

    def on_weights_update(self) -> None:
        """End every transfer, since the KV on its way is of other weights than those to come."""
        self.weights.update()
        self._follow_weights()
        for sender in self.senders.values():
            sender.fail(ModelMismatchError("the weights changed while the prompt was offered"))
        for receiver in self.receivers:
            receiver.fail(ModelMismatchError("the weights changed while the KV was on its way"))

    def on_weights_name(self, version: str) -> None:
        """Name the weights. Call it only while the engine holds no KV at all."""
        self.weights.name(version)
        self._follow_weights()

    def _follow_weights(self) -> None:
        if self.follow_weights():
            self.connector.rename(self.weights.model)
            self._prefixes.trim(0)
            self.status.reporter.start_over()


def _check_request(adapter: LockstepAdapter, prompt: Prompt | None, room: int) -> Prompt:
    if not 0 < room < 1 << 63:
        raise InvalidRequestError(f"bootstrap_room is {room}; it must be from 1 to 2**63 - 1")
    if not prompt:
        raise InvalidRequestError("its KV depends on more than tokens and media, so it cannot move")
    if not adapter.weights.is_named:
        raise ModelMismatchError(_UNNAMED)
    return prompt


class Sender:
    """One request's prefill leg, on one rank.

    The engine calls `open` as it starts to compute, `fill` after each chunk, and `finish` after the
    last. Before it frees the request's blocks, it calls `close`.
    """

    def __init__(
        self, adapter: LockstepAdapter, request: Request, prompt: Prompt | None, room: int
    ) -> None:
        self._adapter, self._request, self._room = adapter, request, room
        self._lease, self._filled, self._is_full = adapter.draw(), 0, False
        self._offer: Offer | None = None
        self.error: KVTransferError | None = None
        try:
            if room in adapter.senders:
                raise InvalidRequestError(f"another request is using bootstrap_room {room}")
            if 0 < room < 1 << 63:
                adapter.senders[room] = self
                adapter.rooms.open(room)
            self._prompt = _check_request(adapter, prompt, room)
        except KVTransferError as error:
            self.fail(error)

    def open(self, cached: int) -> None:
        """Hand out the ticket. The request has been admitted, so decode may reserve blocks."""
        if self._offer or self.error:
            return
        adapter, prompt = self._adapter, self._prompt
        adapter.computed += len(prompt) - cached
        try:
            self._offer = offer = adapter.connector.offer_under(self._lease, prompt, None)
        except KVTransferError as error:
            self.fail(error)
            return
        adapter.pin(offer, ())
        if adapter.rank == 0:
            ticket = adapter.ticket_of_all(offer, opening=True)
            adapter.rooms.post(RoomEvent(room=self._room, ticket=ticket.to_proto()))
            adapter.status.on_offer(self._request, offer.revoke)
            adapter.status.on_early_ticket(self._request, ticket, prompt.tokens, cached)

    def fill(self, tokens: int, blocks: Ints) -> None:
        """Publish the first `tokens` tokens. `blocks` are the first group's next ones."""
        if self._offer and not self.error:
            self._extend(0, self._filled, blocks)
            self._filled += len(blocks)
            # Only `finish` gives the other groups' blocks, so stop before any window's tokens.
            last, groups = len(self._prompt) - 1, self._adapter.connector.cache.layout.groups
            firsts = [group.live(0, last).start for group in groups if group.window]
            if (ready := min(tokens, last, *firsts)) and tokens <= last:
                self._offer.advance(ready)

    def finish(self, tails: Sequence[Ints], first_token: FirstToken) -> None:
        """Publish the rest. `tails` are the last blocks of each group after the first."""
        if self._offer and not self.error:
            groups, tokens = self._adapter.connector.cache.layout.groups, len(self._prompt)
            for group, blocks in enumerate(tails, 1):
                self._extend(group, groups[group].blocks(tokens) - len(blocks), blocks)
            self._offer.advance(tokens)
            self._is_full = True
            self._adapter.rooms.post(RoomEvent(room=self._room, first_token=first_token))

    def _extend(self, group: int, start: int, blocks: Ints) -> None:
        assert self._offer
        self._adapter.connector.extend(self._offer, group, start, blocks)

    def poll(self) -> Progress:
        ending = self._offer.wait() if self._offer and self._offer.done() else None
        if ending == "expired":
            self.fail(LeaseExpiredError("no decode worker came for the KV in time"))
        elif ending == "revoked":
            self.fail(LeaseRevokedError("the offer was revoked"))
        if self.error:
            return Progress.FAILED
        if not self._is_full:
            return Progress.READY
        return Progress.DONE if ending else Progress.MOVING

    def fail(self, error: KVTransferError) -> None:
        """Take the blocks back, and tell decode why."""
        if self.error:
            return
        self.error = error
        if self._offer:
            self._offer.revoke()
        if self._adapter.senders.get(self._room) is self:
            self._adapter.rooms.post(RoomEvent(room=self._room, failure=str(error)))

    def close(self) -> None:
        if self.poll() is not Progress.DONE:
            self.fail(LeaseRevokedError("prefill ended the request"))
        if self._adapter.senders.get(self._room) is self:
            del self._adapter.senders[self._room]
            if not self.error:
                self._adapter.rooms.close(self._room)


class Receiver:
    """One request's decode leg, on one rank. It waits in its room for at most `patience` seconds.

    Once it is ready, the engine reserves blocks and calls `start`. After a failure the engine keeps
    them until every rank `is_drained`. At last it calls `close`.
    """

    def __init__(
        self,
        adapter: LockstepAdapter,
        request: Request,
        prompt: Prompt | None,
        room: tuple[str, int],
        patience: float,
    ) -> None:
        self._adapter, self._request = adapter, request
        self._readers = Readers(adapter.draw(), len(adapter.layouts))
        prefix = f"request {request.request_id!r} got no KV"
        self.load = Load(adapter, prompt, prefix, may_ask_store=False, last_tokens=0)
        self.load.on_handoff = self._on_handoff
        self.first_token: FirstToken | None = None
        self._news = list[RoomEvent | KVTransferError]()
        self._progress, self._renew_at = Progress.WAITING, 0.0
        self._deadline, self._room = time.monotonic() + patience, room
        self._leave: Callable[[], object] = lambda: None
        adapter.receivers.add(self)
        try:
            _check_request(adapter, prompt, room[1])
            self._leave = adapter.room_client.join(*room, self._news.append)
        except KVTransferError as error:
            self.fail(error)

    def _on_handoff(self, handoff: Handoff) -> None:
        """Tell the router. Every rank reads as many bytes as this one."""
        ranks = self._readers.count
        self._adapter.status.on_handoff(
            self._request, replace(handoff, bytes=handoff.bytes * ranks)
        )

    def renew(self) -> None:
        """Keep the ticket alive while the request waits for blocks."""
        self._read_news()
        ticket, adapter = self.load.ticket, self._adapter
        if ticket and self.first_token and adapter.rank == 0 and time.monotonic() > self._renew_at:
            # A lease ages only once it is full. A renewal that fails leaves the pull to say why.
            self._renew_at = time.monotonic() + self.load.renewal_interval
            adapter.renewals.submit(adapter.connector.renew, ticket)

    def _read_news(self) -> None:
        while self._news and self._progress is not Progress.FAILED:
            news = self._news.pop(0)
            if isinstance(news, KVTransferError):
                if not self.first_token:  # Or the room has said all that it had to.
                    self.fail(news)
            elif news.HasField("failure"):
                self.fail(LeaseRevokedError(f"prefill failed: {news.failure!r}"))
            elif news.HasField("first_token"):
                self.first_token = news.first_token
            elif self._progress is Progress.WAITING:
                self.load.accept(partial(Ticket.from_proto, news.ticket))
                self._progress = Progress.READY
                if self.load.error:
                    self.fail(self.load.error)

    def start(self, cached: int, tables: Tables) -> None:
        """Pull the tokens after `cached` into the request's blocks."""
        if self._progress is not Progress.READY:
            return
        self._progress, adapter = Progress.MOVING, self._adapter
        if not self.load.match(cached):
            self.load.skip()
            return
        pull = partial(adapter.connector.pull, readers=self._readers, rank=adapter.rank)
        try:
            self.load.start(partial(pull, blocks=tables))
        except KVTransferError as error:
            self.fail(error)

    def poll(self) -> Progress:
        self._read_news()
        pull = self.load.pull
        if self._progress is Progress.MOVING:
            if isinstance(pull, Pull) and (error := failure_of(pull)):
                self.fail(error)
            elif self.first_token and self.is_drained:
                self._conclude()
        if not self.first_token and time.monotonic() > self._deadline:
            address, room = self._room
            self.fail(DeadlineExceededError(f"room {room} at {address} got no first token in time"))
        return self._progress

    def _conclude(self) -> None:
        if self.load.pull and isinstance(result := self.load.finish(), KVTransferError):
            self.fail(result)
            return
        self._progress = Progress.DONE
        self._adapter.has_converted |= self.load.converted
        self._adapter.count_fallbacks()

    @property
    def is_drained(self) -> bool:
        """Whether no write to this rank's blocks can still land."""
        return not self.load.pull or self.load.pull.done()

    def fail(self, error: KVTransferError) -> None:
        """End the transfer. A cancellation is not counted as a failure."""
        if self._progress is Progress.FAILED:
            return
        self._progress = Progress.FAILED
        if isinstance(error, PullCancelledError):
            self.load.error = error
        elif not self.load.error:
            self.load.fail(error)
        self.load.cancel()
        self.load.close()

    def close(self) -> None:
        self.load.cancel()
        self.load.close()
        self._leave()
        self._adapter.receivers.discard(self)
