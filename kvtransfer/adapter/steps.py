"""Runs the policy inside a scheduler loop, which must never wait.

For each request the engine calls `add`, then `match` and `start` when it admits it, `on_scheduled`
in each of its steps, `on_preempted` if it must, and `finish`. For each step it sends `take_plan` to
its ranks, and brings their answers to `on_report`.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from kvtransfer.adapter.base import AdapterConfig, Lookup, Request, SchedulerBlocks, Tables
from kvtransfer.adapter.blocks import BlockTracker
from kvtransfer.adapter.policy import PREFIX_WAIT, Adapter, Load
from kvtransfer.adapter.ranks import (
    GroupOffer,
    RankGroup,
    RankInfo,
    StateCopy,
    StepPlan,
    StepReport,
    groups_of,
)
from kvtransfer.adapter.saves import RequestSaver
from kvtransfer.adapter.service import StatusService
from kvtransfer.adapter.status import Counters
from kvtransfer.client import Handoff, WorkerInfo
from kvtransfer.connector import Receipt
from kvtransfer.keys import Prompt
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Address

_STEPS_IN_FLIGHT = 2


class Finished(NamedTuple):
    """What a request's reply says of its KV."""

    handoff: Handoff
    failure: str
    """Why its ticket gave no KV, if it did not."""
    ticket: Ticket | None
    seconds: tuple[float, float]
    """From the start of its call until its KV came, and until its first token."""


@dataclass(eq=False)
class _RequestState:
    request: Request
    load: Load
    saver: RequestSaver
    offers: bool
    """Whether another instance will decode it."""
    early: int
    """0, unless its ticket goes to its router before the prompt is computed. Then it is the bytes
    of layers that are worth a rise of the watermark, since each rise costs the engine time."""
    added: float = field(default_factory=time.monotonic)
    cached: int | None = None
    """The token at which its first step started."""
    reserved: bool = False
    """Whether it was given the blocks for its whole prompt as it was admitted."""
    offer: GroupOffer | None = None
    spares: dict[int, int] = field(default_factory=dict)
    """The offer's block in each state group, if it opened before the request had the last one."""
    ticket: Ticket | None = None
    """The ticket that it came with, if it was the first to bring that."""
    leader: "_RequestState | None" = None
    """Otherwise that first request. The samples of one call share a ticket, which has one pull."""
    hits_checked: bool = False
    """Whether its prefix cache hits have been checked for converted KV."""


class StepAdapter(Adapter):
    """The adapter of an engine with a scheduler loop. The scheduler's thread calls it."""

    connector: RankGroup

    def __init__(
        self,
        config: AdapterConfig,
        ranks: Sequence[RankInfo],
        blocks: SchedulerBlocks,
        listen: Address,
    ) -> None:
        layouts, counters = [rank.layout for rank in ranks], Counters()
        group, self._blocks = RankGroup(ranks, config.trust, counters), blocks
        super().__init__(config, layouts, blocks, group, counters)
        self._tracker = BlockTracker(blocks, groups_of(ranks))
        self._requests: dict[str, _RequestState] = {}
        self._leaders: dict[Ticket, _RequestState] = {}
        self._renew_at: dict[Load, float] = {}
        self._pulling: set[_RequestState] = set()
        """Until every rank has reported, which may be after the request has ended."""
        self._lookups = SimpleQueue[tuple[Lookup, Future[GroupOffer | None]]]()
        self._computed, self._passes, self._empty_steps = 0, 0, _STEPS_IN_FLIGHT
        self._has_stepped = False
        """Since the KV was last dropped. An update of the weights may come in hundreds of calls."""
        self.status = StatusService(self.info, self.offer_cached)
        self.status.listen(listen, config.trust)

    def info(self) -> WorkerInfo:
        return self.describe(self._computed)

    def load_of(self, request_id: str) -> Load:
        return self._requests[request_id].load

    def close(self) -> None:
        self.status.close()
        super().close()

    # A request.

    def add(
        self,
        request: Request,
        prompt: Prompt | None,
        read_ticket: Callable[[], Ticket | None] = lambda: None,
        *,
        offers: bool = False,
        early: int = 0,
        call: str = "",
        is_current: Callable[[], bool] = lambda: True,
    ) -> None:
        """Take a new request. `offers` asks for a ticket, and `call` is a router's name for it.

        A request that offers may bring a ticket for the start of its prompt. It may also have been
        shortened by the `backoff`, and `prompt` is then the whole one.
        """
        self.counters.add("requests")
        self.status.on_request(request, call, prefills=offers)
        # A client may have written part of the id, so it is escaped.
        load = Load(
            self, prompt, f"request {request.request_id!r} got no KV", is_current=is_current
        )
        load.on_handoff = partial(self.status.on_handoff, request)
        load.last_tokens += len(prompt) - request.num_prompt_tokens if prompt else 0
        offers = offers and self.config.role != "decode"
        saver = RequestSaver(self, self._blocks, self._tracker, self._offer_whole, request, load)
        state = _RequestState(request, load, saver, offers, early)
        self._requests[request.request_id] = state
        if offers or self.config.role != "prefill":
            load.accept(read_ticket, prefix=offers or self.config.backoff > 0)
        if not load.ticket:
            return
        if (leader := self._leaders.setdefault(load.ticket, state)) is state:
            state.ticket, self._renew_at[load] = load.ticket, 0.0
        else:
            load.ticket, state.leader = None, leader

    def match(self, request_id: str, cached: int) -> int | None:
        """Return how many tokens after `cached` can be pulled, or None if that is not known yet."""
        state = self._requests[request_id]
        if state.leader and (state.leader.load.ticket or state.leader in self._pulling):
            return None  # It will find the leader's blocks in the prefix cache.
        tokens, state.saver.hit = state.load.match(cached), cached
        if state.load.ticket:
            self._renew_at.setdefault(state.load, 0.0)
        return None if tokens is None else len(tokens)

    def start(self, request_id: str, tokens: int) -> None:
        """Pull so many of the matched tokens into the request's new blocks. It may be none."""
        state = self._requests[request_id]
        load = state.load
        if not state.request.num_computed_tokens:  # Or it is back from a pull, with those blocks.
            state.hits_checked = load.converted = False
        if not (tokens and load.ticket):
            load.skip()
            if state.offers and state.early:
                state.reserved = self._blocks.reserve(state.request)
            return
        load.tokens = load.tokens[:tokens]
        if load.stored and self.store:  # Some engines fail a request whose load times out.
            load.timeout = self.store.timeout
        tables = self._tracker.tables(state.request, load.tokens.stop)
        load.start(partial(self.connector.pull, request_id, tables))
        self._pulling.add(state)

    def next_stop(self, request_id: str, start: int, count: int) -> int:
        """Return how many of the `count` tokens from `start` on the next step should compute."""
        return self._requests[request_id].saver.next_stop(start, count)

    def on_scheduled(self, request_id: str, start: int, count: int) -> None:
        """Note that the next step computes `count` tokens from `start` on.

        Call it in the engine's order, since a request may hit blocks that an earlier one writes.
        """
        state = self._requests[request_id]
        self._mark_written(state, start)
        left = max(state.request.num_prompt_tokens - start, 0)
        self._computed += min(left, count)
        self._empty_steps = 0
        state.saver.on_step(start, start + count)
        if left and state.offers:
            state.cached = start if state.cached is None else state.cached
            self._fill(state, start + count)
        elif state.offer and self._tracker.states:  # This step may write over the offered state.
            self._withdraw(state, even_full=True)

    def on_preempted(self, request_id: str) -> None:
        """Note that the request has lost its blocks. Call it before the step's `on_scheduled`."""
        if state := self._requests.get(request_id):  # It may have ended since.
            self._withdraw(state)

    def finish(self, request_id: str, tokens: Sequence[int] | None) -> Finished:
        """End a request. The engine may free it.

        `tokens` are those of the prompt and answer that have final KV, or None after an abort.
        """
        state = self._requests.pop(request_id)
        state.load.close()
        if state.ticket:
            del self._leaders[state.ticket]
        if tokens is None:  # Only an early ticket has left, so no other can still be pulled.
            self._withdraw(state, even_full=not state.early)
        else:
            state.saver.on_finish(tokens)
        load, ticket = state.load, state.offer.ticket if state.offer else None
        failure = load.error.reason if load.error else ""
        return Finished(load.handoff, failure, ticket, self.status.on_finish(state.request))

    # Offers.

    def _fill(self, state: _RequestState, stop: int) -> None:
        """Raise the request's watermark to what the step computes, and first offer it if it can be.

        It can be once it has all its blocks, since it then waits for nothing but its turn. `stop`
        is where the step ends, which with drafts is past the prompt.
        """
        request, prompt = state.request, state.load.prompt
        is_last = stop >= request.num_prompt_tokens
        if is_last and not state.early:  # A lease from before a preemption has aged since.
            self._withdraw(state, even_full=True)
        if not (prompt and self.may_share(state.load)):
            self._withdraw(state)
            return
        if not state.offer and (is_last or (state.early and state.reserved)):
            self._open(state, prompt, stop, is_last)
        if state.offer and is_last:
            copies = [
                StateCopy(group, self._blocks.state(request, group, stop), spare)
                for group, spare in state.spares.items()
            ]
            self.connector.fill(state.offer, request.num_prompt_tokens, state.early, copies)
        elif state.offer:  # A block that is half written would have to be read twice.
            self.connector.fill(state.offer, self._tracker.whole(stop), state.early)

    def _open(self, state: _RequestState, prompt: Prompt, stop: int, is_last: bool) -> None:
        """Offer what the request computes of its prompt.

        Only its last step knows the blocks of its state, so an earlier offer has spare ones.
        """
        request, groups = state.request, [] if is_last else self._tracker.states
        if (spares := self._blocks.spare(len(groups)) if groups else []) is None:
            return
        state.spares = dict(zip(groups, spares, strict=True))
        tables = list(self._tracker.tables(request, stop))
        for group, spare in state.spares.items():
            tables[group] = [spare]
        computed = prompt.prefix(request.num_prompt_tokens)
        state.offer = self._offer(computed, tables, state.early > 0)
        self.status.on_offer(request, state.offer.revoke)
        if state.early:
            ticket, cached = state.offer.ticket, state.cached or 0
            self.status.on_early_ticket(request, ticket, prompt.tokens, cached)

    def _withdraw(self, state: _RequestState, even_full: bool = False) -> None:
        """Revoke the request's offer, unless it is full. A router takes only one early ticket."""
        if state.offer and (even_full or not state.offer.is_full):
            state.offer.revoke()
            state.offer, state.early = None, 0

    def _offer(self, prompt: Prompt, tables: Tables, early: bool) -> GroupOffer:
        """Offer a prompt, and pin the blocks that a reader can need."""
        tables = self._tracker.needed(len(prompt), tables)
        offer = self.connector.offer(self.weights.model, prompt, tables, early)
        self.pin(offer, tables)
        return offer

    def _offer_whole(
        self, prompt: Prompt, tables: Tables, copies: Sequence[StateCopy] = (), early: bool = False
    ) -> GroupOffer:
        """Offer a prompt whose KV is complete by the end of the next step."""
        offer = self._offer(prompt, tables, early)
        self.connector.fill(offer, len(prompt), copies=copies)
        return offer

    def offer_cached(self, prompt: Prompt) -> Future[GroupOffer | None]:
        """Offer what the prefix cache has of a prompt, in the next step. Any thread may call it."""
        answer = Future[GroupOffer | None]()
        self._lookups.put((self._blocks.lookup(prompt), answer))
        self.wake()
        return answer

    def _offer_hit(self, prompt: Prompt | None, tables: Tables) -> GroupOffer | None:
        if not (prompt and self.weights.is_named and self._tracker.can_offer(len(prompt), tables)):
            return None
        return self._offer_whole(prompt, tables, early=True)

    # A step.

    @property
    def needs_step(self) -> bool:
        """Whether the engine must step without a request. Only a step can report a lease's end."""
        return self.connector.leases > 0 or not self._lookups.empty()

    def wake(self) -> None:
        """Have an engine that rests look at `needs_step`. Any thread may call it."""

    def take_plan(self) -> StepPlan:
        self._has_stepped, now = True, time.monotonic()
        for _ in range(self._lookups.qsize()):
            lookup, answer = self._lookups.get()
            if answer.set_running_or_notify_cancel():
                answer.set_result(self._offer_hit(*lookup()))
        for state in self._leaders.values():
            if state.offers and not state.load.stored and now > state.added + PREFIX_WAIT:
                state.load.release()
        for load, due in list(self._renew_at.items()):
            if not load.ticket:
                del self._renew_at[load]
            elif now >= due:
                self._renew_at[load] = now + load.renewal_interval
                load.renew()
        plan = self.connector.take_plan(self.weights.model)
        self._passes += not self._empty_steps
        self._empty_steps += 1
        plan.passes = self._passes
        plan.waits = self._empty_steps > _STEPS_IN_FLIGHT and bool(self._pulling)
        return plan

    def on_report(self, report: StepReport) -> None:
        self.connector.on_report(report)
        for state in [each for each in self._pulling if each.load.pull and each.load.pull.done()]:
            self._pulling.remove(state)
            load = state.load
            if isinstance(load.finish(), Receipt) and not load.ended:
                load.may_ask_store = False
                self._mark_written(state, load.tokens.start)
                self._tracker.uncache_partial_blocks(state.request, load.tokens)

    # The prefix cache must hold nothing that passes for what it is not.

    def _mark_written(self, state: _RequestState, start: int) -> None:
        """Track converted KV, as a step or a pull writes the request's from token `start` on.

        Requests here may use such KV, but it is never offered or stored.
        """
        if not state.hits_checked:
            state.load.converted |= self._tracker.hit_converted(state.request, start)
            state.hits_checked = True
        self._tracker.mark_written(state.request, start, state.load.converted)

    def drop_kv(self, also: Callable[[Request], bool] = lambda request: False) -> None:
        """Drop the cached KV, and keep the running requests' from being offered or stored.

        `also` picks queued requests whose prompts name older weights.
        """
        states = self._requests.values()
        stale = [each for each in states if each.request.num_computed_tokens or also(each.request)]
        for state in stale:
            state.load.prompt = None
            state.load.release()
            self._withdraw(state)
        self._blocks.drop_cached([state.request for state in stale])
        self._has_stepped = False

    # The weights.

    def on_weights_update(self) -> None:
        self.weights.update()
        self._follow_weights()
        if self._has_stepped:  # Weights without a name change again under one fingerprint.
            self.drop_kv()

    def on_weights_name(self, version: str) -> None:
        self.weights.name(version)
        self._follow_weights()

    def _follow_weights(self) -> None:
        """Take the weights' fingerprint. If it is new, all KV here is of other weights."""
        if self.follow_weights():
            self.drop_kv()
            self.on_new_model()

    def on_new_model(self) -> None:
        self.status.reporter.start_over()
