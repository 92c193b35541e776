"""Translates the hooks in vLLM's scheduler for the adapter."""

import base64
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.request import RequestStatus

from kvtransfer.adapter.base import AdapterConfig
from kvtransfer.adapter.ranks import RankInfo, StepPlan, groups_of
from kvtransfer.adapter.steps import StepAdapter
from kvtransfer.client.values import (
    CALL_FIELD,
    EARLY_FIELD,
    FAILURE_FIELD,
    SECONDS_FIELD,
    VLLM,
    ticket_params,
)
from kvtransfer.errors import InvalidTicketError
from kvtransfer.integrations.vllm import core
from kvtransfer.integrations.vllm.blocks import VllmBlocks
from kvtransfer.integrations.vllm.events import EventTap, EventThread, EventTranslator
from kvtransfer.integrations.vllm.identity import LoraNames, PromptBuilder
from kvtransfer.integrations.vllm.metrics import StatsBuffer
from kvtransfer.integrations.vllm.startup import Settings, warn_of_costs
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_FEWEST_REQUESTS = 256

log = logging.getLogger(__name__)


class VllmAdapter(StepAdapter):
    """The adapter in vLLM's scheduler. It reads vLLM's requests, steps and updates."""

    def __init__(
        self, config: Any, settings: Settings, manager: Any, ranks: Sequence[RankInfo]
    ) -> None:
        role = _ROLES[config.kv_transfer_config.kv_role]
        max_requests = max(2 * config.scheduler_config.max_num_seqs, _FEWEST_REQUESTS)
        max_model_len = config.model_config.max_model_len
        self._loras, self._gets_names = LoraNames(settings.adapter_ids), False
        self._prompts = PromptBuilder(config, self._loras)
        groups = groups_of(ranks)
        states = {number for number, group in groups.items() if group.state}
        self._vllm_blocks = blocks = VllmBlocks(config, manager, self._prompts, states)
        self.replayed = {n: each for n, each in groups.items() if n in blocks.uncached - states}
        """The windows that vLLM computes again after a hit, unless a pull has filled them."""
        # A drafter of several modules computes its last tokens again, too.
        unfinished = max(config.num_prefill_lookahead_tokens - 1, 1)
        backoff = unfinished if states or self.replayed else 0
        trust = Trust.from_environment()
        limits = max_model_len, max_requests
        ours = AdapterConfig(
            settings, trust, role, *limits, VLLM, backoff=backoff, keeps_tails=blocks.keeps_tails
        )
        self._inputs: Any = None
        """The queue on which the engine core rests."""
        self._waited = False
        """Whether the ranks spent this step waiting for a pull, so that the core need not sleep."""
        parallel = config.parallel_config
        self._steps_alone = parallel.data_parallel_size == parallel.pipeline_parallel_size == 1
        super().__init__(ours, ranks, self._vllm_blocks, settings.address(config))
        self.stats = StatsBuffer()
        self.counters.listener = self.stats.add
        self._tap = EventTap(manager.block_pool)
        self._events = EventThread(
            EventTranslator(self.info(), self.status.reporter.on_cache_event)
        )
        self._stop_listening = core.listen(manager, self)
        warn_of_costs(config, settings)

    def on_new_request(self, request: Any) -> None:
        """Take a request. A client can write anything into its `kv_transfer_params`."""
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        call, early = params.get(CALL_FIELD), params.get(EARLY_FIELD)
        self._vllm_blocks.on_request(request)
        prompt = self._prompts.build(request) if params or self.store else None
        if request.abort_immediately:  # vLLM's way to say that it refused the real request.
            with suppress(InvalidTicketError):
                if ticket := _ticket(params):
                    self.connector.release(ticket)
        offers = bool(params.get("do_remote_decode"))
        if offers and self.config.backoff and self.config.role != "decode":
            offers = bool(prompt) and self._vllm_blocks.stop_early(request, self.config.backoff)
        self.add(
            request,
            prompt,
            partial(_ticket, {} if request.abort_immediately else params),
            offers=offers,
            early=max(early, 0) if isinstance(early, int) else 0,
            call=call if isinstance(call, str) else "",
            is_current=lambda: bool(
                prompt and self._loras.name(request.lora_request) == prompt.adapter
            ),
        )

    def match(self, request_id: str, cached: int) -> int | None:
        """Pull nothing if a replayed window begins in the cache hit, which does not have it."""
        tokens, load = super().match(request_id, cached), self.load_of(request_id)
        firsts = (window.live(0, load.tokens.stop).start for window in self.replayed.values())
        if tokens and any(first < cached for first in firsts):
            load.release()
            return 0
        return tokens

    def plan_step(self, step: Any) -> StepPlan:
        for request_id in step.preempted_req_ids or ():
            self.on_preempted(request_id)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        for request_id, count in step.num_scheduled_tokens.items():
            self.on_scheduled(request_id, computed[request_id], count)
        self._vllm_blocks.update_headroom()
        plan = self.take_plan()
        plan.waits &= self._steps_alone  # Otherwise an empty step may hold up others' work.
        self._waited = plan.waits
        return plan

    def on_core_step(self, core: Any) -> bool:
        self._inputs = getattr(core, "input_queue", None)  # A core in the API's process has none.
        waited, self._waited = self._waited, False
        if self._steps_alone:  # Or 0.36 would read an empty step's result only after the next one.
            core.scheduler.skip_idle_steps = waited
        return waited

    def wake(self) -> None:
        if self._inputs:
            self._inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def on_step_done(self) -> None:
        """Pass on the step's cache events, which vLLM has just taken from the pool."""
        self._events.put(self._tap.take())
        self.status.on_step()

    def on_finish(self, request: Any) -> dict[str, Any]:
        """End a request, and return its reply's `kv_transfer_params`."""
        # A token that is still in flight, or was only drafted, has no final KV.
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        tokens = request.all_token_ids[: min(settled, request.num_tokens - 1)] if self.store else []
        completed = request.status in _COMPLETED
        ended = self.finish(request.request_id, tokens if completed else None)
        params: dict[str, Any] = {"kv_transfer": dict(vars(ended.handoff))}
        if any(ended.seconds):
            params[SECONDS_FIELD] = list(ended.seconds)
        if ended.failure:
            params[FAILURE_FIELD] = ended.failure
        return params | ticket_params(ended.ticket) if ended.ticket else params

    def on_new_model(self) -> None:
        self._events.put([self.info()])
        super().on_new_model()

    def on_weights_name(self, version: str) -> None:
        self._gets_names = True
        super().on_weights_name(version)

    def on_lora_load(self, lora: Any) -> None:
        def uses_it(request: Any) -> bool:
            return bool(request.lora_request and request.lora_request.lora_name == lora.lora_name)

        if self._loras.on_load(lora):
            self.drop_kv(also=uses_it)

    def on_reset(self) -> None:
        """Leave the store after a reset of external caches, which may hide an unseen update."""
        if self.store and not self._gets_names:
            log.warning(
                "vLLM has reset its caches, so the store is not used until the weights are named "
                "through /update_weight_version"
            )
            self.store.use(None)

    def close(self) -> None:
        self._stop_listening()
        super().close()
        self._events.close()


def _ticket(params: dict[str, Any]) -> Ticket | None:
    """Read the ticket that prefill's reply put into `kv_transfer_params`, if one is meant."""
    if "ticket" not in params and not params.get("do_remote_prefill"):
        return None
    try:
        return Ticket.from_bytes(base64.b64decode(params["ticket"], validate=True))
    except (KeyError, TypeError, ValueError):
        raise InvalidTicketError(
            "kv_transfer_params has no ticket in base64; pass on what a prefill instance with "
            "this connector returned"
        ) from None
