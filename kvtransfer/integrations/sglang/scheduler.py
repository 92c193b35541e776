"""Translates the hooks in one of SGLang's schedulers for the adapter."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_parallel

from kvtransfer.adapter.base import AdapterConfig
from kvtransfer.adapter.lockstep import LockstepAdapter, Receiver, Sender
from kvtransfer.adapter.policy import Load
from kvtransfer.client.values import CALL_FIELD, SGLANG
from kvtransfer.connector.connector import HostedConnector
from kvtransfer.errors import InvalidRequestError, UnsupportedModelError
from kvtransfer.integrations.sglang import identity, pools
from kvtransfer.integrations.sglang.backend import KVReceiver, KVSender
from kvtransfer.integrations.sglang.metrics import Metrics
from kvtransfer.integrations.sglang.startup import Settings, check_store, check_supported
from kvtransfer.layout import Ints
from kvtransfer.model.fingerprint import Fingerprint
from kvtransfer.plan.selection import ABSENT
from kvtransfer.rpc.trust import Trust

_FEWEST_REQUESTS = 256
_SCALING_BACKENDS = {"fa3", "flashinfer", "triton", "trtllm_mha"}
"""The attention backends that divide K and V by their layer's scales. None agree on a latent's."""

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    """SGLang's request, as the adapter's `Request`. A client may reuse an id that is draining."""

    req: Any
    arrival_time: float = field(default_factory=time.time)

    request_id = property(lambda self: f"{self.req.rid}@{id(self.req):x}")
    num_prompt_tokens = property(lambda self: len(self.req.origin_input_ids))
    num_computed_tokens = property(lambda self: self.req.prefix_len)
    num_output_tokens = property(lambda self: len(self.req.output_ids))


@dataclass
class _Pages:
    """The pool's usage, as the adapter's `BlockManager`. Only the scheduler may ask SGLang."""

    total: int
    in_use: int = 0

    def usage(self) -> tuple[int, int]:
        return self.in_use, self.total

    def pin(self, tables: object) -> Callable[[], object]:
        """Do nothing. SGLang keeps a request's pages until its sender or its offload is done."""
        return lambda: None


class SglangAdapter(LockstepAdapter):
    """The adapter in one of SGLang's schedulers. plugin.py calls its `on_` methods."""

    prefetching: Any
    offloading: Any
    """The request and the node of the radix tree for which SGLang is about to call the linker."""

    def __init__(self, scheduler: Any, has_backend: bool, has_linker: bool) -> None:
        self.scheduler, self._allocator = scheduler, scheduler.token_to_kv_pool_allocator
        self._requests: dict[Any, Any] = {}
        self.store_loads: dict[Any, Load] = {}
        """The linker's latest for each request. SGLang drops a lookup without a word."""
        self._version: str | None = None
        """A name that the weights take once SGLang holds no KV."""
        self._pages = _Pages(self._allocator.size_full // scheduler.page_size)
        role = scheduler.disaggregation_mode.value if has_backend else "both"
        check_supported(scheduler, role)
        self.pool = self._describe()
        if has_backend:
            self._join_queues(role)
        with Settings.sources().explaining():
            settings = Settings.read()
            check_store(settings, has_linker, self.pool.kinds)
            self._start(settings, role)
        collector = scheduler.metrics_collector
        self._metrics = Metrics(collector.labels) if collector else None
        if self._metrics:
            self.counters.listener = self._metrics.add
        device = self.connector.cache.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        log.info("kvtransfer serves %s on %s", self.weights.model, settings.address())

    def _start(self, settings: Settings, role: str) -> None:
        scheduler, parallel = self.scheduler, get_parallel()
        model = scheduler.model_config, scheduler.tp_worker.model_runner.model
        named = identity.identify(*model, settings.weights_id, pools.STATE in self.pool.kinds)
        rank, group = parallel.attn_tp_rank, parallel.attn_tp_group
        address = settings.address(rank)
        connector = HostedConnector(
            self.pool.cache(*named),
            listen=str(address),
            data_port=address.port + 1,
            expects_readers=role != "decode" or bool(settings.store),
            # SGLang gives a receiver only pages that are at rest, unlike the linker.
            fence_pulls=bool(settings.store),
            **settings.connector_options(),
        )

        def gather(value: object) -> list[Any]:
            values = [None] * group.world_size
            torch.distributed.all_gather_object(values, value, group.cpu_group)
            return values

        requests = max(2 * scheduler.max_running_requests, _FEWEST_REQUESTS)
        limits = scheduler.model_config.context_len, requests
        config = AdapterConfig(settings, Trust.from_environment(), role, *limits, SGLANG)
        super().__init__(config, connector, self._pages, rank, gather, settings.address())

    def _describe(self) -> pools.Pools:
        scheduler, parallel = self.scheduler, get_parallel()
        config, runner = scheduler.model_config, scheduler.tp_worker.model_runner
        layers = [each for each in runner.model.modules() if isinstance(each, RadixAttention)]
        backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}

        def scale(layer: int, part: str) -> float:
            name = "v_scale" if part == "v" else "k_scale"
            given = (getattr(each, name) for each in layers if each.layer_id == layer)
            value = next((float(each) for each in given if each is not None), 1.0)
            if value != 1 and (part == "latent" or not backends <= _SCALING_BACKENDS):
                raise UnsupportedModelError(
                    f"layer {layer}'s {part} has the fp8 scale {value:g}, and kvtransfer does not "
                    f"know whether {' and '.join(sorted(backends))} applies it; "
                    "drop --kv-cache-dtype"
                )
            return value

        storage = kv_storage_of(scheduler.req_to_token_pool, self._allocator)
        rank = pools.Rank(
            *(parallel.attn_tp_size, parallel.attn_tp_rank),
            *(config.hf_text_config.to_dict(), config.get_total_num_kv_heads()),
            window=storage.retained_window_lengths().get(pools.WINDOW),
            scale=scale,
        )
        states = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
        return pools.describe(self._allocator.get_kvcache(), states, rank)

    def _join_queues(self, role: str) -> None:
        scheduler = self.scheduler
        queue = scheduler.disagg_prefill_bootstrap_queue
        if role == "decode":
            queue, transfers = (
                scheduler.disagg_decode_prealloc_queue,
                scheduler.disagg_decode_transfer_queue,
            )
            # A failed request's pages come free when every rank has drained, and at no deadline.
            transfers.enable_deferred_kv_release = True
            transfers.deferred_kv_release_timeout = math.inf
        self.pool.check_sent([kind.value for kind in queue.kv_manager.kv_args.state_types])

    # Requests.

    def on_sender(self, result: None, req: Any, *_: object, **__: object) -> None:
        if isinstance(sender := req.disagg_kv_sender, KVSender):
            sender.req, room = req, req.bootstrap_room or 0  # A session's request may have none.
            sender.leg = Sender(self, self._add(req), identity.prompt_of(req), room)

    def on_receiver(self, result: Any, req: Any, **_: object) -> None:
        if isinstance(receiver := result.kv_receiver, KVReceiver):
            patience = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
            room = receiver.address, receiver.room or 0
            receiver.leg = Receiver(self, self._add(req), identity.prompt_of(req), room, patience)
            if result.is_rebootstrap:
                receiver.leg.fail(InvalidRequestError("a pause has dropped its KV; send it again"))

    def _add(self, req: Any) -> Any:
        request = self._requests[req] = _Request(req)
        call = (req.sampling_params.custom_params or {}).get(CALL_FIELD)
        self.add(request, call if isinstance(call, str) else "")
        return request

    def on_batch(self, batch: Any, *_: object, **__: object) -> None:
        for req in batch.reqs if self.senders else ():
            if isinstance(sender := req.disagg_kv_sender, KVSender):
                sender.leg.open(req.prefix_len)

    def on_release(self, req: Any, *, checkpoint: bool = False, **_: object) -> None:
        """End the request's offer, before SGLang frees its pages."""
        if isinstance(sender := req.disagg_kv_sender, KVSender):
            sender.leg.close()
        if load := self.store_loads.pop(req, None):
            load.close()
        if request := self._requests.pop(req, None):
            keeps = checkpoint and not self.scheduler.disable_radix_cache
            tokens = [*req.origin_input_ids, *req.output_ids[:-1]] if keeps else []
            self.finish(request, identity.stored_prompt(req, tokens))

    def on_prefetch(self, req: Any) -> None:
        self.prefetching = req

    def on_offload(self, node_id: object, transfers: object) -> None:
        self.offloading = node_id

    def offered_tails(self, req: Any, indices: Sequence[Any]) -> list[Ints]:
        """Return the last pages of each group but the first, with one more token of a window.

        A reader that computes the last token itself needs that one.
        """
        tails, size = self.pool.tails(indices), self.scheduler.page_size
        if pools.WINDOW in self.pool.kinds:
            tokens, at = len(req.origin_input_ids), self.pool.kinds.index(pools.WINDOW)
            first = self.pool.groups[at + 1].live(0, tokens - 1).start // size * size
            rows = self.scheduler.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
            pages = (
                self._allocator.translate_swa_indices_for_transfer(rows[first:tokens:size]) // size
            )
            tails[at] = pages.where(pages > 0, ABSENT).cpu().numpy()
        return tails

    @contextmanager
    def after(self, event: Any) -> Iterator[None]:
        """Order the block's calls after an event, without holding up the scheduler's stream."""
        if event and self._stream:
            self._stream.wait_event(event)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            yield

    def after_forward(self) -> AbstractContextManager[None]:
        """Order the block's calls after the forward pass in flight."""
        return self.after(self._stream and self.scheduler.forward_stream.record_event())

    # The loop.

    def on_loop(self, *_: object, **__: object) -> None:
        self._name_weights()
        tree, pages, size = self.scheduler.tree_cache, self._pages, self.scheduler.page_size
        evictable = tree.full_evictable_size()
        free = getattr(self._allocator, "full_available_size", self._allocator.available_size)()
        pages.in_use = pages.total - (free + evictable) // size
        self.on_step(evictable + tree.full_protected_size())
        if self._metrics:
            self._metrics.set_leases(self.connector.leases)

    def on_shutdown(self) -> None:
        self.close()

    # The weights.

    def on_update(self, *_: object) -> None:
        self._version = None
        self.on_weights_update()

    def on_version(self, new_version: str | None) -> None:
        revision = Fingerprint.parse(self.weights.model).revision
        if new_version and new_version != revision:
            if self.weights.is_named:  # It may name an update that we did not see.
                self.on_weights_update()
            self._version = new_version
            self._name_weights()
            if self._version:
                log.warning("no KV moves until the engine is idle, and can take the weights' name")

    def _name_weights(self) -> None:
        """Take the weights' new name, if SGLang can drop the KV of the old ones now."""
        if not self._version:
            return
        scheduler = self.scheduler
        if not scheduler.is_fully_idle(ignore_waiting=scheduler.pause_state.paused):
            return
        version, self._version = self._version, None
        if self._describe().planes != self.pool.planes:
            log.error("an update changed the engine's KV scales, so no KV can move; restart it")
        elif scheduler.flush_cache(empty_cache=False):
            self.on_weights_name(version)
