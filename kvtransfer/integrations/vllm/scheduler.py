"""The half in vLLM's scheduler: it decides what each request offers, loads and stores."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from kvtransfer.client import WorkerInfo
from kvtransfer.client.forgiving import COUNTS
from kvtransfer.errors import ConfigError
from kvtransfer.integrations.vllm import updates
from kvtransfer.integrations.vllm.adapters import Adapters
from kvtransfer.integrations.vllm.describe import Describer
from kvtransfer.integrations.vllm.identity import Prompts
from kvtransfer.integrations.vllm.loads import Load, Loads
from kvtransfer.integrations.vllm.messages import Introduction, Orders, Report
from kvtransfer.integrations.vllm.metrics import Tally
from kvtransfer.integrations.vllm.offers import Offers
from kvtransfer.integrations.vllm.params import params_of, reply
from kvtransfer.integrations.vllm.prefix_cache import drop_cached
from kvtransfer.integrations.vllm.settings import Settings
from kvtransfer.integrations.vllm.startup import warn_of_costs
from kvtransfer.integrations.vllm.stored import Stored
from kvtransfer.keys import Prompt
from kvtransfer.layout import KVLayout
from kvtransfer.layout.canonical import ENTRY_TOKENS
from kvtransfer.model.fingerprint import Side, difference
from kvtransfer.rpc.ticket import Ticket
from kvtransfer.rpc.trust import Trust

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_FEWEST_REQUESTS = 256

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self, config: Any, settings: Settings, manager: Any, ranks: Sequence[Introduction]
    ) -> None:
        self._config, self._settings, self._pool = config, settings, manager.block_pool
        self._layouts, self._incarnation = [rank.layout for rank in ranks], secrets.token_hex(16)
        self._role, trust = _ROLES[config.kv_transfer_config.kv_role], Trust.from_environment()
        _check_one_model(self._layouts)
        self._manager, self._weights = manager, updates.Weights(self._layouts[0].model)
        self._adapters, self._gets_names = Adapters(settings.adapter_ids), False
        self._prompts, self._requests, self._computed = Prompts(config, self._adapters), 0, 0
        self._has_stepped = False
        """Since its KV was last dropped. An update may come in hundreds of calls."""
        self._tickets: dict[str, Ticket | None] = {}
        """Of the requests that another instance will decode."""
        self.tally, self.stored = Tally(), None
        if store := settings.store:
            self.stored = Stored(store, settings.store_timeout, self._layouts, trust, self.tally)
        self.offers = Offers(manager, ranks, self._weights, trust, self.tally)
        self.describer = Describer(settings.address(config), trust, self._describe, self._pool)
        self.loads = Loads(
            manager, ranks, self._weights, self.stored, trust, self.tally, self.describer.arrived
        )
        self._stop_listening = updates.listen(manager, self)
        warn_of_costs(config, settings)
        pulls = self._role != "prefill" or store
        if pulls and config.kv_transfer_config.kv_load_failure_policy != "recompute":
            log.warning(
                "a request whose pull fails will get an error; to compute its prompt instead, "
                'add "kv_load_failure_policy": "recompute" to --kv-transfer-config'
            )

    def add(self, request: Any) -> None:
        self._requests += 1
        self.describer.began(request)
        params = params_of(request)
        prompt = self._prompts.of(request) if params or self.stored else None
        self.loads.add(request, prompt, pulls=self._role != "prefill")
        if prompt and self._role != "decode" and params.get("do_remote_decode"):
            self._tickets[request.request_id] = None

    def order(self, step: Any) -> Orders:
        """The step that ends a prompt also offers it, so the lease is open before the reply."""
        self._has_stepped = True
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        # In vLLM's order, since a request may hit blocks that an earlier one of this step writes.
        for request_id, scheduled in step.num_scheduled_tokens.items():
            load, before = self.loads[request_id], computed[request_id]
            self.loads.writing(load, before)
            left = max(load.request.num_prompt_tokens - before, 0)
            self._computed += min(left, scheduled)
            if 0 < left <= scheduled and request_id in self._tickets:
                if earlier := self._tickets[request_id]:  # It was preempted since.
                    self.offers.revoke(earlier)
                prompt = self._shareable(load)
                self._tickets[request_id] = self.offers.open(request_id, prompt) if prompt else None
        orders = Orders(self._weights.model)
        self.offers.order(orders)
        self.loads.order(orders)
        return orders

    def hear(self, report: Report) -> None:
        self.offers.hear(report)
        self.loads.hear(report)
        for transport, peers in report.fallbacks.items():
            self.tally.count("fallbacks", transport, peers)

    def finish(self, request: Any) -> dict[str, Any]:
        """Returns the reply's `kv_transfer_params`."""
        load = self.loads.remove(request.request_id)
        ticket = self._tickets.pop(request.request_id, None)
        if request.status in _COMPLETED:
            self._save(load)
        elif ticket:
            self.offers.revoke(ticket)
            ticket = None
        if ticket:
            self.describer.offered(request, partial(self.loads.release, ticket))
        self.describer.ended(request)
        return reply(load.handoff, ticket)

    def on_weights_update(self) -> None:
        self._weights.update()
        self._follow_weights()
        if self._has_stepped:  # Weights without a name change again under one fingerprint.
            self._drop_kv()

    def on_weights_name(self, version: str) -> None:
        self._gets_names = True
        self._weights.name(version)
        self._follow_weights()

    def on_adapter_load(self, lora: Any) -> None:
        if self._adapters.on_load(lora):
            self._drop_kv(lora.lora_name)

    def on_reset(self) -> None:
        """A reset of external caches may stand for an update that we could not see."""
        if self.stored and not self._gets_names:
            log.warning(
                "vLLM has reset its caches, so the store is not used until the weights are named "
                "through /update_weight_version"
            )
            self.stored.use(None)

    def _follow_weights(self) -> None:
        """Whatever KV the instance holds is of other weights than the new fingerprint's."""
        model = self._weights.model
        if self.stored:
            self.stored.use(model if self._weights.is_named else None)
        if model != self._layouts[0].model:
            self._drop_kv()
            self._layouts = [replace(layout, model=model) for layout in self._layouts]
            self.describer.on_new_model()

    def _drop_kv(self, adapter: str | None = None) -> None:
        drop_cached(self._manager, self.loads.forget_running(adapter))
        self._has_stepped = False

    def _shareable(self, load: Load) -> Prompt | None:
        """The request's prompt, if its KV is what any instance with this fingerprint computes."""
        prompt, lora = load.prompt, load.request.lora_request
        exact = prompt and self._weights.is_named and not load.converted
        return prompt if prompt and exact and self._adapters.name(lora) == prompt.adapter else None

    def close(self) -> None:
        self._stop_listening()
        self.describer.close()
        if self.stored:
            self.stored.close()

    def _save(self, load: Load) -> None:
        """The prompt and the answer, but no token that is still in flight or was only drafted."""
        request = load.request
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        tokens = min(settled, request.num_tokens - 1) // ENTRY_TOKENS * ENTRY_TOKENS
        if not (self.stored and tokens > load.stored):
            return
        if (prompt := self._shareable(load)) and self.stored.takes():
            prompt = replace(prompt, tokens=request.all_token_ids[:tokens])
            put = partial(self.stored.start_put, prompt, load.stored, self.offers.revoke)
            self.offers.open(request.request_id, prompt, on_open=put)

    def _describe(self) -> WorkerInfo:
        blocks, totals = self._pool.num_gpu_blocks - 1, self.tally.totals  # One is vLLM's null.
        pulled = totals("pull_tokens")
        stored = {name: totals(metric).get(label, 0) for name, (metric, label) in COUNTS.items()}
        return WorkerInfo(
            role=self._role,
            layout=self._layouts[0],
            other_ranks=tuple(self._layouts[1:]),
            max_model_len=self._config.model_config.max_model_len,
            blocks_total=blocks,
            blocks_in_use=blocks - self._pool.get_num_free_blocks(),
            leases=len(self.offers),
            requests_total=self._requests,
            prompt_tokens_computed=self._computed,
            tokens_pulled=sum(pulled.values()) - pulled.get("store", 0),
            pull_failures=totals("pull_failures"),
            fallbacks=totals("fallbacks"),
            incarnation=self._incarnation,
            max_requests=max(2 * self._config.scheduler_config.max_num_seqs, _FEWEST_REQUESTS),
            allow_lossy=self._settings.allow_lossy,
            store=stored if self.stored else {},
        )


def _check_one_model(layouts: Sequence[KVLayout]) -> None:
    """Each rank reads the files on its own node."""
    first, *others = (
        Side(f"on rank {n}", each.model, each.config) for n, each in enumerate(layouts)
    )
    if other := next((each for each in others if each.model != first.model), None):
        raise ConfigError(
            f"the model {other.where} is not the one {first.where}: {difference(other, first)}; "
            "give every node the same files, or pin a hub name with --revision"
        )
