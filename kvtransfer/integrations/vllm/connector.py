"""The class that vLLM loads. vLLM builds one in its scheduler, and one in each rank."""

import logging
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvtransfer.adapter.ranks import RankInfo, StepPlan, StepReport
from kvtransfer.adapter.runner import RankRunner
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.integrations.vllm import startup
from kvtransfer.integrations.vllm.identity import identify
from kvtransfer.integrations.vllm.layouts import LayerProgress, translate
from kvtransfer.integrations.vllm.memory import SharedAllocation
from kvtransfer.integrations.vllm.metrics import Metrics, Stats
from kvtransfer.integrations.vllm.scheduler import VllmAdapter
from kvtransfer.integrations.vllm.startup import Settings
from kvtransfer.model.fingerprint import DRAFTER

# vLLM imports this module as it checks its arguments, which is before it starts anything on Ray.
startup.pass_variables_to_ray()

KVConnectorHandshakeMetadata.register(RankInfo)
KVConnectorMetadata.register(StepPlan)
KVConnectorWorkerMetadata.register(StepReport)


class KVTransferConnector(KVConnectorBase_V1, SupportsHMA):
    """Passes each of vLLM's hooks on to the rank's half or the scheduler's."""

    _rank: RankRunner
    _adapter: VllmAdapter
    _handled: BaseException | None = None
    """The exception that was being handled as the step began, if any."""

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        startup.check_supported(vllm_config)
        self._settings, self._allocation = Settings.of(vllm_config), SharedAllocation()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return startup.cache_access(kv_transfer_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Name the layout that we prefer. vLLM settles DCP's interleave right after this call."""
        _log_as_vllm_does()
        startup.prefer_whole_blocks(vllm_config)
        return startup.preferred_layout(vllm_config)

    @property
    def has_unordered_loads(self) -> bool:
        """Whether vLLM must wait for the steps that touch a block before it reuses that block."""
        return True

    def shutdown(self) -> None:
        for half in ("_rank", "_adapter"):
            if hasattr(self, half):
                getattr(self, half).close()

    # In each rank.

    supports_transfer_polling = True

    def get_mem_pool_context(self) -> SharedAllocation | None:
        return self._allocation if self._vllm_config.device_config.device_type == "cpu" else None

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        config, settings, tp = self._vllm_config, self._settings, get_tp_group()
        rank = get_pp_group().rank_in_group * tp.world_size + tp.rank_in_group
        model, address = identify(config, settings.weights_id), settings.address(config, rank)
        describe = partial(translate, config, self._kv_cache_config, kv_caches, model, rank)
        described = describe()
        self._allocation.share(described.cache)
        startup.warn_of_opaque_pages(described.cache.layout)
        groups = self._kv_cache_config.kv_cache_groups
        growing = (groups[number] for number, each in described.groups.items() if not each.state)
        caches = {name for group in growing for name in group.layer_names}
        self._layers = LayerProgress(config, self._kv_cache_config, caches)
        self._has_drafter = DRAFTER in described.cache.layout.config
        # A pull waits for the GPU only if vLLM zeroes its blocks, or ignores `has_unordered_loads`.
        ordered = hasattr(KVConnectorBase_V1, "has_unordered_loads")
        connect = partial(
            HostedConnector,
            described.cache,
            listen=str(address),
            expects_readers=settings.offers(config.kv_transfer_config),
            data_port=address.port + 1,
            fence_pulls=self._kv_cache_config.needs_kv_cache_zeroing or not ordered,
            **settings.replace(advertise_host=settings.advertised(config)).connector_options(),
        )
        with Settings.sources(self._kv_transfer_config).explaining():
            self._rank = RankRunner(rank, described, describe, connect)

    def unregister_kv_caches(self) -> None:
        """Let go of an extensible pool, whose memory vLLM is about to lend to a weight update."""
        self._rank.disconnect()

    def restore_kv_caches(self) -> None:
        self._rank.reconnect()

    def get_handshake_metadata(self) -> RankInfo:
        return self._rank.info()

    def bind_connector_metadata(self, connector_metadata: StepPlan) -> None:
        """Start the step: vLLM has queued any zeroing, and not yet the forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._layers.restart()
        self._handled = sys.exception()
        self._rank.start_step(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Do nothing. The pulls have started, and a fence here would wait for the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Publish the layers before this one. A full CUDA graph skips this, and loses only time.

        No load is waited for, since a request runs only once all of its KV has been confirmed.
        """
        self._rank.on_layer(self._layers.enter(layer_name))

    def save_kv_layer(self, *args: object, **kwargs: object) -> None:
        """Do nothing. A side stream may still be writing another cache of this layer."""

    def finish_forward(self) -> None:
        if not self._has_drafter:  # Then the pull need not wait for the logits and the sampler.
            self._end_step()

    def wait_for_save(self) -> None:
        self._end_step()

    def _end_step(self) -> None:
        if sys.exception() is self._handled:  # vLLM 0.32 also calls its hooks as a pass fails.
            self._rank.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not get_pp_group().is_last_rank:  # With a drafter, only its stage gets wait_for_save.
            self._end_step()
        results = KVConnectorTransferResults()
        for request_id, succeeded in self._rank.poll_pulls(finished_req_ids).items():
            results.finished_recving.add(request_id)
            if not succeeded:  # Naming its blocks instead would stop an engine with several groups.
                results.failed_recving.add(request_id)
        return results

    def build_connector_worker_meta(self) -> StepReport | None:
        return self._rank.take_report()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], RankInfo]
    ) -> None:
        if hasattr(self, "_adapter"):  # Later releases say it again when they wake.
            return
        ranks = [metadata[place] for place in sorted(metadata)]
        manager = self._kv_cache_manager
        with Settings.sources(self._kv_transfer_config).explaining():
            self._adapter = VllmAdapter(self._vllm_config, self._settings, manager, ranks)

    def on_new_request(self, request: Any) -> None:
        self._adapter.on_new_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._adapter.match(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """Name only the windows that vLLM would otherwise replay, so that it zeroes the rest.

        A pull fills only its tokens' rows. Where a model needs the others zeroed, that is queued
        before the pull starts, and the pull waits for it.
        """
        return tuple(self._adapter.replayed)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._adapter.start(request.request_id, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        stored = self._adapter.load_of(request.request_id).stored
        source = CacheHitSource.EXTERNAL_UNSPECIFIED if stored else CacheHitSource.P2P
        return {source: num_external_tokens} if num_external_tokens else {}

    def build_connector_meta(self, scheduler_output: Any) -> StepPlan:
        return self._adapter.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._adapter.on_report(report)

    def request_finished_all_groups(
        self, request: Any, block_ids: object
    ) -> tuple[bool, dict[str, Any]]:
        """Let vLLM free the request at once, since a lease holds its own references."""
        return False, self._adapter.on_finish(request)

    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        return self._adapter.needs_step

    def take_events(self) -> Iterable[Any]:
        self._adapter.on_step_done()
        return ()

    def reset_cache(self) -> bool:
        self._adapter.on_reset()
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is not KVConnectorRole.SCHEDULER:
            return None
        return self._adapter.stats.take(self._adapter.connector.leases)

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvtransfer"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)
