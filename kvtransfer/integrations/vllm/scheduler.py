"""Translates the hooks in vLLM's scheduler for the adapter, and lends it vLLM's blocks."""

import base64
import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from kvtransfer.adapter.base import AdapterConfig, Tables
from kvtransfer.adapter.ranks import RankInfo, StepPlan
from kvtransfer.adapter.steps import StepAdapter
from kvtransfer.client.values import CALL_FIELD
from kvtransfer.errors import InvalidTicketError
from kvtransfer.integrations.vllm import updates
from kvtransfer.integrations.vllm.events import EventTap, EventThread, EventTranslator
from kvtransfer.integrations.vllm.identity import LoraNames, PromptBuilder
from kvtransfer.integrations.vllm.metrics import StatsBuffer
from kvtransfer.integrations.vllm.startup import Settings, warn_of_costs
from kvtransfer.plan.selection import ABSENT
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_FEWEST_REQUESTS = 256

log = logging.getLogger(__name__)


class VllmBlocks:
    """vLLM's KV cache manager, as the adapter's `SchedulerBlocks`."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, manager.block_pool

    def usage(self) -> tuple[int, int]:
        total = self._pool.num_gpu_blocks - 1  # One is the null block.
        return total - self._pool.get_num_free_blocks(), total

    def pin(self, tables: Tables) -> Callable[[], object]:
        blocks = [self._pool.blocks[each] for table in tables for each in table if each != ABSENT]
        self._pool.touch(blocks)
        # The tail is freed first, so that it is evicted before the prefix that it continues.
        return partial(self._pool.free_blocks, reversed(blocks))

    def table(self, request: Any, group: int, part: slice = slice(None)) -> list[int]:
        blocks = self._manager.get_blocks(request.request_id).blocks[group][part]
        return [ABSENT if block.is_null else block.block_id for block in blocks]

    def uncache(self, request: Any, loaded: int, blocks: Collection[int]) -> None:
        self._manager.cache_blocks(request, loaded)  # Now, or vLLM would cache them afterwards.
        self._manager.evict_blocks(set(blocks))

    def drop_cached(self, running: Sequence[Any]) -> None:
        # vLLM's own reset fails while a request runs or a lease is open.
        self._manager.evict_blocks(set(range(self._pool.num_gpu_blocks)))
        for request in running:
            request.cache_salt = secrets.token_hex(16)
            request.block_hashes.clear()
            request.update_block_hashes()


class VllmAdapter(StepAdapter):
    """The adapter in vLLM's scheduler. It reads vLLM's requests, steps and updates."""

    def __init__(
        self, config: Any, settings: Settings, manager: Any, ranks: Sequence[RankInfo]
    ) -> None:
        role = _ROLES[config.kv_transfer_config.kv_role]
        max_requests = max(2 * config.scheduler_config.max_num_seqs, _FEWEST_REQUESTS)
        max_model_len = config.model_config.max_model_len
        ours = AdapterConfig(settings, Trust.from_environment(), role, max_model_len, max_requests)
        super().__init__(ours, ranks, VllmBlocks(manager), settings.address(config))
        self.stats = StatsBuffer()
        self.counters.listener = self.stats.add
        self._tap = EventTap(manager.block_pool)
        self._events = EventThread(
            EventTranslator(self.info(), self.status.reporter.on_cache_event)
        )
        self._loras, self._gets_names = LoraNames(settings.adapter_ids), False
        self._prompts = PromptBuilder(config, self._loras)
        self._stop_listening = updates.listen(manager, self)
        warn_of_costs(config, settings, self.layouts)

    def on_new_request(self, request: Any) -> None:
        """Take a request. A client can write anything into its `kv_transfer_params`."""
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        call = params.get(CALL_FIELD)
        prompt = self._prompts.build(request) if params or self.store else None
        if request.abort_immediately:  # vLLM's way to say that it refused the real request.
            with suppress(InvalidTicketError):
                if self.config.role != "prefill" and (ticket := _ticket(params)):
                    self.connector.release(ticket)
        self.add(
            request,
            prompt,
            partial(_ticket, {} if request.abort_immediately else params),
            offers=bool(params.get("do_remote_decode")),
            call=call if isinstance(call, str) else "",
            is_current=lambda: bool(
                prompt and self._loras.name(request.lora_request) == prompt.adapter
            ),
        )

    def plan_step(self, step: Any) -> StepPlan:
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        for request_id, count in step.num_scheduled_tokens.items():
            self.on_scheduled(request_id, computed[request_id], count)
        return self.take_plan()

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
        handoff, ticket = self.finish(request.request_id, tokens if completed else None)
        params: dict[str, Any] = {"kv_transfer": dict(vars(handoff))}
        if ticket:
            text = base64.b64encode(bytes(ticket)).decode()
            params |= {"do_remote_prefill": True, "do_remote_decode": False, "ticket": text}
        return params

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
