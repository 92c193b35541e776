"""The scheduler's side of a pull: which ticket each request loads, and what came of it.

A request tries the ticket that it came with, then the store, and computes what is left. Each gets
one try, so a request that vLLM reschedules after a failure cannot go round again.
"""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from kvtransfer.client import Handoff
from kvtransfer.connector import Readers, Receipt
from kvtransfer.errors import InvalidTicketError, ModelMismatchError, PullCancelledError
from kvtransfer.integrations.vllm.messages import Introduction, Orders, PullOrder, Report
from kvtransfer.integrations.vllm.metrics import Tally
from kvtransfer.integrations.vllm.offers import tables_of
from kvtransfer.integrations.vllm.params import ticket_of
from kvtransfer.integrations.vllm.prefix_cache import ConvertedBlocks
from kvtransfer.integrations.vllm.stored import Stored
from kvtransfer.integrations.vllm.updates import Weights
from kvtransfer.keys import Prompt
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

_PULL_SECONDS = 600.0
_SOONEST_RENEWAL = 0.1
"""A client can write any ttl into an unsigned ticket."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Load:
    request: Any
    prompt: Prompt | None
    given: Ticket | None = None
    """What it came with, if it is the first request to bring that."""
    leader: "Load | None" = None
    """Otherwise that first request. The samples of one call share a ticket, and it has one pull."""
    ticket: Ticket | None = None
    """What it will pull, once it has blocks."""
    renew_at: float = 0.0
    may_ask: bool = True
    asked: Future[Ticket | None] | None = None
    stored: int = 0
    """How many of its tokens the store offered."""
    tokens: range = range(0)
    results: list[Receipt | str] = field(default_factory=list)
    handoff: Handoff = field(default_factory=lambda: Handoff("local"))
    converted: bool | None = None
    """Whether any of its KV came in another dtype. None until its cache hits have been checked."""


class Loads:
    """`on_handoff` hears of each change to how a request's KV came."""

    def __init__(
        self,
        manager: Any,
        ranks: Sequence[Introduction],
        weights: Weights,
        stored: Stored | None,
        trust: Trust,
        tally: Tally,
        on_handoff: Callable[[Any, Handoff], object],
    ) -> None:
        self._manager, self._ranks, self._stored = manager, ranks, stored
        self._trust, self._tally, self._on_handoff = trust, tally, on_handoff
        self._weights, self._groups = weights, {n: g for r in ranks for n, g in r.groups.items()}
        sizes = {number: group.block_size * group.ranks for number, group in self._groups.items()}
        self._converted = ConvertedBlocks(manager, sizes)
        self._loads: dict[str, Load] = {}
        self._leaders: dict[Ticket, Load] = {}
        self._waiting: set[Load] = set()
        self._pulling: dict[str, Load] = {}
        """Until every rank has reported, which may be after the request has ended."""
        self._pulls: list[PullOrder] = []
        self._releases: list[Ticket] = []
        self._mismatches: list[tuple[str, Ticket]] = []

    def __getitem__(self, request_id: str) -> Load:
        return self._loads[request_id]

    def add(self, request: Any, prompt: Prompt | None, pulls: bool) -> None:
        load = self._loads[request.request_id] = Load(request, prompt)
        try:
            if not pulls or (ticket := ticket_of(request)) is None:
                return
            ticket.check_trusted(self._trust)
            load.given = ticket  # Even a wrong one goes back when the request ends.
            if request.abort_immediately:  # vLLM's way to say that it refused the real request.
                return
            ticket.check_matches(self._weights.model, prompt.digest if prompt else b"")
        except InvalidTicketError as error:
            if isinstance(error, ModelMismatchError) and load.given:
                self._mismatches.append((request.request_id, load.given))
            else:
                log.warning(
                    "request %s got no KV (%s): %s", request.request_id, error.reason, error
                )
            self._tally.count("pull_failures", error.reason)
            self._say(load, Handoff("recomputed"))
            return
        if (leader := self._leaders.setdefault(ticket, load)) is load:
            self._hold(load, ticket)
        else:
            load.given, load.leader = None, leader

    def match(self, request_id: str, held: int) -> int | None:
        """How many tokens after `held` can be pulled, or None if that is not known yet."""
        load = self._loads[request_id]
        if load.leader and self._is_loading(load.leader):
            return None  # It will find the leader's blocks in the prefix cache.
        if load.prompt and self._stored and load.may_ask and not load.ticket:
            load.may_ask, load.asked = False, self._stored.start_get(load.prompt, held)
        if load.asked:
            if not load.asked.done():
                return None
            if ticket := load.asked.result():
                load.stored = ticket.tokens
                self._hold(load, ticket)
            load.asked = None
        if not (load.ticket and load.prompt):
            return 0
        # The last token is computed here, for its logits.
        load.tokens = range(held, min(load.stored or len(load.prompt), len(load.prompt) - 1))
        return len(load.tokens)

    def start(self, request_id: str, blocks: Any, tokens: int) -> None:
        """vLLM has admitted the request, to load `tokens` tokens. That may be none after all."""
        load = self._loads[request_id]
        if not load.request.num_computed_tokens:  # Or it is back from a pull, with those blocks.
            load.converted = None
        if not (tokens and load.ticket and load.prompt):
            if load.ticket and not load.tokens and not load.stored:
                self._say(load, Handoff("disaggregated"))
            self._let_go(load)
            return
        load.tokens, load.results, self._pulling[request_id] = load.tokens[:tokens], [], load
        prompt, readers = load.prompt.prefix(load.stored or len(load.prompt)), len(self._ranks)
        timeout = self._stored.timeout if self._stored and load.stored else _PULL_SECONDS
        order = load.ticket, prompt, tables_of(blocks), load.tokens, Readers.new(readers), timeout
        self._pulls.append(PullOrder(request_id, *order))
        self._waiting.remove(load)
        load.ticket = None

    def writing(self, load: Load, start: int, converted: bool = False) -> None:
        """A step or a pull writes the request's KV from token `start` on."""
        request_id = load.request.request_id
        if load.converted is None:
            load.converted = self._converted.among_hits(request_id, start)
        load.converted |= converted
        self._converted.mark(request_id, start, load.converted)

    def forget_running(self, adapter: str | None = None) -> list[Any]:
        """Keep the KV that requests hold now from being offered or stored. Returns those.

        The queued requests of `adapter` count too, since their prompts name its older weights.
        """
        running = [
            load
            for load in self._loads.values()
            if load.request.num_computed_tokens
            or (load.request.lora_request and load.request.lora_request.lora_name == adapter)
        ]
        for load in running:
            load.prompt = None
            self._let_go(load)
        return [load.request for load in running]

    def remove(self, request_id: str) -> Load:
        load = self._loads.pop(request_id)
        if load.given and self._leaders.get(load.given) is load:
            del self._leaders[load.given]
        elif load.given:
            self.release(load.given)
        self._let_go(load)
        return load

    def release(self, ticket: Ticket | None) -> None:
        """From any thread. It does nothing to a ticket that a pull has claimed."""
        if ticket:
            self._releases.append(ticket)

    def order(self, orders: Orders) -> None:
        orders.pulls, self._pulls, now = self._pulls, [], time.monotonic()
        orders.mismatches, self._mismatches = self._mismatches, []
        while self._releases:
            orders.releases.append(self._releases.pop())
        for load in self._waiting:
            if load.ticket and now >= load.renew_at:
                load.renew_at = now + max(load.ticket.ttl / 3, _SOONEST_RENEWAL)
                orders.renewals.append(load.ticket)

    def hear(self, report: Report) -> None:
        for request_id, result in report.pulled:
            results = self._pulling[request_id].results
            results.append(result)
            if len(results) == len(self._ranks):
                self._conclude(self._pulling.pop(request_id))

    def _is_loading(self, load: Load) -> bool:
        return load in self._waiting or load.request.request_id in self._pulling

    def _hold(self, load: Load, ticket: Ticket) -> None:
        load.ticket, load.renew_at = ticket, 0.0
        self._waiting.add(load)

    def _let_go(self, load: Load) -> None:
        self.release(load.ticket)
        if load.asked:
            load.asked.add_done_callback(lambda asked: self.release(asked.result()))
        load.ticket = load.asked = None
        self._waiting.discard(load)

    def _say(self, load: Load, handoff: Handoff) -> None:
        if not load.request.is_finished():
            load.handoff = handoff
            self._on_handoff(load.request, handoff)

    def _conclude(self, load: Load) -> None:
        receipts = [result for result in load.results if isinstance(result, Receipt)]
        reason = next((result for result in load.results if isinstance(result, str)), None)
        if reason in (None, PullCancelledError.reason) and load.request.is_finished():
            return
        if reason:
            if self._stored and load.stored:
                self._stored.fail(reason)
            else:
                self._tally.count("pull_failures", reason)
                self._say(load, Handoff("recomputed"))
            return
        transports = {name for receipt in receipts for name in receipt.transport.split("+")}
        handoff = Handoff(
            "disaggregated",
            "+".join(sorted(transports)),
            len(load.tokens),
            sum(receipt.bytes for receipt in receipts),
            max(receipt.seconds for receipt in receipts),
        )
        if self._stored and load.stored:
            handoff = replace(handoff, route=load.handoff.route, transport="store")
            self._stored.count("loaded_tokens", handoff.tokens)
        self.writing(load, load.tokens.start, any(receipt.converted for receipt in receipts))
        load.may_ask = False
        self._keep_partial_blocks_private(load)
        self._tally.pulled(handoff)
        self._say(load, handoff)

    def _keep_partial_blocks_private(self, load: Load) -> None:
        """Only a window's live tokens move, but vLLM has blocks for some of those before them.

        It would cache those blocks as whole, and a shorter prompt's window would read the gap.
        """
        rows, partial = self._manager.get_blocks(load.request.request_id).blocks, set[int]()
        for number, group in self._groups.items():
            start, size = load.tokens.start, group.block_size * group.ranks
            first = group.live(start, load.tokens.stop).start
            unfilled = rows[number][start // size : -(-first // size)]
            partial.update(block.block_id for block in unfilled if not block.is_null)
        if partial:
            self._manager.cache_blocks(load.request, load.tokens.stop)
            self._manager.evict_blocks(partial)
