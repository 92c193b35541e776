"""The one policy: what a request loads and from where, and what is offered and stored.

A request tries the ticket that it came with, then the store, and computes what is left. Each source
gets one try, so a request that is rescheduled after a failure cannot go round again.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from kvtransfer.adapter.base import AdapterConfig, BlockManager, Tables
from kvtransfer.adapter.ranks import GroupOffer, GroupPull, RankGroup
from kvtransfer.adapter.status import STORE_COUNTS, Counters
from kvtransfer.adapter.store import StoreAnswer, StoreCache, whole_entries
from kvtransfer.client import Handoff, WorkerInfo
from kvtransfer.connector import Offer, Pull, Receipt
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.errors import (
    ConfigError,
    InvalidTicketError,
    KVTransferError,
    ModelMismatchError,
    PullCancelledError,
    QuarantinedError,
    TransferError,
)
from kvtransfer.keys import Prompt
from kvtransfer.layout import KVLayout
from kvtransfer.model.fingerprint import Fingerprint, Side, difference
from kvtransfer.rpc.ticket import Ticket

PREFIX_WAIT = 1.0
"""Seconds for which a decode worker's offer may wait for prefill's blocks. Those may be leased to
requests that wait for that worker's blocks, so a longer wait could be for ever."""
_SHORTEST_RENEWAL = 0.05
"""Seconds between renewals at least, since a client can write any ttl into an unsigned ticket."""

log = logging.getLogger(__name__)


class WeightsVersion:
    """The fingerprint of the weights that an instance holds now. Pure, but for its log."""

    def __init__(self, model: str) -> None:
        self.model, self.is_named = model, True
        self._last_name, self._updated = Fingerprint.parse(model).revision, False

    def update(self) -> None:
        """Note a change. Weights that have changed and have no name yet equal no others."""
        self._updated = True
        if self.is_named:
            log.warning(
                "the weights are changing, so no KV will be transferred or stored until they have "
                "a name; give a weight_version to /finish_weight_update or /update_weight_version"
            )
            self._become(f"unnamed-{secrets.token_hex(8)}", is_named=False)

    def name(self, version: str) -> None:
        """Take the operator's name for the weights, unless it named them before they changed."""
        name, updated, self._updated = quote(version, safe="/:= "), self._updated, False
        if updated and name == self._last_name:
            log.warning(
                "weight_version %r named the weights before this update, so it is not taken; give "
                "a new one, or give it once more if they are the same weights",
                name,
            )
        else:
            log.info("the weights are now named %r", name)
            self._last_name = name
            self._become(name, is_named=True)

    def _become(self, revision: str, is_named: bool) -> None:
        self.model = str(Fingerprint.parse(self.model)._replace(revision=revision))
        self.is_named = is_named


class Adapter:
    """One engine instance: its blocks, its connector, its store and its counters."""

    def __init__(
        self,
        config: AdapterConfig,
        layouts: Sequence[KVLayout],
        blocks: BlockManager,
        connector: HostedConnector | RankGroup,
        counters: Counters,
    ) -> None:
        _check_one_model(layouts)
        self.config, self.layouts, self.counters = config, layouts, counters
        self._pool, self.connector = blocks, connector
        self.weights, self._incarnation = WeightsVersion(layouts[0].model), secrets.token_hex(16)
        self.store = StoreCache(config, layouts, counters) if config.settings.store else None

    def may_share(self, load: "Load") -> bool:
        """Whether the request's KV is what any instance with this fingerprint would compute."""
        exact = load.prompt is not None and self.weights.is_named and not load.converted
        return exact and load.is_current()

    def pin(self, offer: Offer | GroupOffer, tables: Tables) -> None:
        """Keep an offer's blocks until its lease ends, whatever becomes of its request."""
        unpin = self._pool.pin(tables)

        def end(_: object) -> None:
            unpin()
            self.counters.add("offers", offer.wait())

        offer.add_done_callback(end)

    def should_store(self, load: "Load", tokens: int) -> bool:
        """Whether to write the request's first `tokens` tokens to the store."""
        if not (self.store and self.store.model and whole_entries(tokens) > load.stored):
            return False
        if load.converted:
            self.counters.add("store_events", "dropped_write")
        return self.may_share(load)

    def follow_weights(self) -> bool:
        """Describe and store KV under the weights' fingerprint. Return whether that is new."""
        model = self.weights.model
        if self.store:
            self.store.use(model if self.weights.is_named else None)
        if is_new := model != self.layouts[0].model:
            self.layouts = [replace(layout, model=model) for layout in self.layouts]
        return is_new

    def describe(self, prompt_tokens_computed: int) -> WorkerInfo:
        """Return what the instance tells a router of itself."""
        config, counters, layouts = self.config, self.counters, self.layouts
        pulled = counters["pull_tokens"]
        in_use, total = self._pool.usage()
        stored = {name: counters[metric][label] for name, (metric, label) in STORE_COUNTS.items()}
        return WorkerInfo(
            role=config.role,
            layout=layouts[0],
            other_ranks=tuple(layouts[1:]),
            max_model_len=config.max_model_len,
            blocks_total=total,
            blocks_in_use=in_use,
            leases=self.connector.leases,
            requests_total=counters["requests"].total(),
            prompt_tokens_computed=prompt_tokens_computed,
            tokens_pulled=pulled.total() - pulled["store"],
            pull_failures=dict(counters["pull_failures"]),
            fallbacks=self.connector.fallbacks,
            incarnation=self._incarnation,
            max_requests=config.max_requests,
            allow_lossy=config.settings.allow_lossy,
            store=stored if self.store else {},
            engine=config.engine,
        )

    def close(self) -> None:
        if self.store:
            self.store.close()


def _check_one_model(layouts: Sequence[KVLayout]) -> None:
    """Refuse ranks with different models. Each reads the files on its own node."""
    first, *others = (
        Side(f"on rank {n}", each.model, each.config) for n, each in enumerate(layouts)
    )
    if other := next((each for each in others if each.model != first.model), None):
        raise ConfigError(
            f"the model {other.where} is not the one {first.where}: {difference(other, first)}; "
            "give every node the same files, or pin a hub name with --revision"
        )


@dataclass(eq=False)
class Load:
    """One request's way to its prompt's KV.

    The engine calls `accept` once. It then calls `match`, `start` and `finish` for as long as
    `match` leaves a ticket to pull, or `skip` in place of a pull that it does not want. At last it
    calls `close`. Only `finish` ever waits, and `cancel` ends that wait.
    """

    adapter: Adapter
    prompt: Prompt | None
    """None if the request's KV has no name. It is then never loaded, offered or stored."""
    log_prefix: str
    """The start of the log line that says why a ticket gave no KV."""
    may_ask_store: bool = True
    last_tokens: int = 1
    """How many of the prompt's last tokens the engine computes itself. One that samples the first
    token needs the last one's logits. One that is given prefill's first token needs none."""
    is_current: Callable[[], bool] = lambda: True
    """Whether the prompt still names the weights of the request's LoRA adapter."""
    on_handoff: Callable[[Handoff], object] = lambda handoff: None

    ticket: Ticket | None = None
    """The ticket of the next pull."""
    lookup: Future[StoreAnswer] | None = None
    pull: Pull | GroupPull | None = None
    tokens: range = range(0)
    """The tokens that the next pull, or the current one, copies."""
    timeout: float = 0.0
    """The seconds that the pull may take. From a store, those left after the lookup by default."""
    stored: int = 0
    """How many tokens the store offered. From then on, pulls are from the store."""
    shared: int = 0
    """How many tokens the prompt shares with those in the store."""
    handoff: Handoff = field(default_factory=lambda: Handoff("local"))
    error: KVTransferError | None = None
    """Why its own ticket gave no KV, if it gave none."""
    converted: bool = False
    """Whether any of the request's KV came in another dtype."""
    ended: bool = False
    _offered: Prompt | None = None
    _rejected: Ticket | None = None
    _lookup_seconds: float = 0.0

    def accept(self, read_ticket: Callable[[], Ticket | None], *, prefix: bool = False) -> None:
        """Check the ticket that the request came with. With `prefix`, it may be for a part."""
        adapter, ticket, offered = self.adapter, None, self.prompt
        try:
            if ticket := read_ticket():
                ticket.check_trusted(adapter.config.trust)
                offered = offered.prefix(ticket.tokens) if offered and prefix else offered
                ticket.check_matches(adapter.weights.model, offered.digest if offered else b"")
                self.ticket, self._offered = ticket, offered
                self.timeout = adapter.config.pull_timeout
        except InvalidTicketError as error:
            self._rejected = ticket
            self.fail(error)

    @property
    def renewal_interval(self) -> float:
        return max(self.ticket.ttl / 3, _SHORTEST_RENEWAL) if self.ticket else float("inf")

    def renew(self) -> None:
        """Keep the ticket alive while the request waits for blocks."""
        try:
            if self.ticket:
                self.adapter.connector.renew(self.ticket)
        except TransferError as error:
            self.release()
            self.fail(error)

    def match(self, cached: int) -> range | None:
        """Return the tokens after `cached` that can be pulled, or None until `lookup` is done."""
        store, prompt = self.adapter.store, self.prompt
        if store and prompt and self.may_ask_store and not self.ticket:
            self.may_ask_store = False
            self.lookup = store.start_get(prompt, cached, len(prompt) - self.last_tokens)
        if store and prompt and self.lookup:
            if not self.lookup.done():
                return None
            (hit, seconds, self.shared), self.lookup = self.lookup.result(), None
            if hit:
                self.ticket, self._lookup_seconds = hit, seconds
                self.stored, self._offered = hit.tokens, prompt.prefix(hit.tokens)
                self.timeout = max(store.timeout - seconds, 0)
        if not (self.ticket and self._offered and prompt):
            return range(0)
        stop = min(len(self._offered), len(prompt) - self.last_tokens)
        if self.adapter.config.backoff and stop < len(self._offered):  # Its state is too far on.
            self.release()
            return range(0)
        self.tokens = range(min(cached, stop), stop)
        return self.tokens

    def start(self, pull: Callable[..., Pull | GroupPull]) -> None:
        """Start to pull `tokens`. `pull` is `Connector.pull`, with the blocks filled in."""
        ticket, self.ticket = self.ticket, None
        part = {"start": self.tokens.start, "stop": self.tokens.stop}
        self.pull = pull(ticket=ticket, prompt=self._offered, timeout=self.timeout, **part)

    def skip(self) -> None:
        """Go on without a pull, because the prefix cache has the tokens or the engine says so."""
        if self.ticket and not self.tokens and not self.stored:
            self._record(Handoff("disaggregated"))
        self.release()

    def finish(self) -> Receipt | KVTransferError:
        """Wait for the pull, and count its result. After an error, its tokens must be computed."""
        assert self.pull
        try:
            receipt = self.pull.result(self.timeout)
        except KVTransferError as error:
            if not (self.ended and isinstance(error, PullCancelledError)):
                self.fail(error)
            return error
        if not self.ended:
            route = self.handoff.route if self.stored else "disaggregated"
            transport = "store" if self.stored else receipt.transport
            seconds = self._lookup_seconds + receipt.seconds
            self.converted |= receipt.converted and receipt.tokens > 0
            handoff = Handoff(route, transport, receipt.tokens, receipt.bytes, seconds)
            log.debug(
                "pulled %d tokens over %s in %.1f ms", receipt.tokens, transport, seconds * 1e3
            )
            self.adapter.counters.add_pull(handoff)
            self._record(handoff)
        return receipt

    def cancel(self) -> None:
        """Stop the pull, since the request has ended. Any thread may call it."""
        self.ended = True
        if self.pull:
            self.pull.cancel()

    def release(self) -> None:
        """Give back the ticket that will not be pulled, and any that the store has yet to send."""
        release = self.adapter.connector.release

        def release_hit(lookup: Future[StoreAnswer]) -> None:
            if hit := lookup.result().ticket:
                release(hit)

        if self.ticket:
            release(self.ticket)
        if self.lookup:
            self.lookup.add_done_callback(release_hit)
        self.ticket = self.lookup = None

    def release_rejected(self) -> None:
        """Give back a ticket that `accept` refused, once no other request can pull it."""
        if self._rejected:
            self.adapter.connector.release(self._rejected)
        self._rejected = None

    def close(self) -> None:
        """Give back every ticket. A pull in progress keeps its blocks until it is done."""
        self.ended = True
        self.release()
        self.release_rejected()

    def fail(self, error: KVTransferError) -> None:
        """Count a source that gave no KV. A failure of the store is only a cache miss."""
        if self.stored and self.adapter.store:
            self.adapter.store.fail(error)
            return
        if isinstance(error, ModelMismatchError) and self._rejected:
            self.adapter.connector.log_mismatch(self.log_prefix, self._rejected)
        elif not isinstance(error, QuarantinedError):  # That one fails the request.
            log.warning("%s (%s): %s", self.log_prefix, error.reason, error)
        self.error = error
        self.adapter.counters.add("pull_failures", error.reason)
        self._record(Handoff("recomputed"))

    def _record(self, handoff: Handoff) -> None:
        if not self.ended:
            self.handoff = handoff
            self.on_handoff(handoff)
