"""vLLM's real scheduler, cache planning and allocation around our connector, without a model.

This reaches what the CPU build cannot run, such as GPU backends, PP and DCP, and lets a test choose
the order of events. In place of a forward pass, each step checks all the KV that the step would
attend to, and writes that of its new tokens.
"""

import copy
import json
import time
import zlib
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import accumulate, count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.core import kv_cache_utils as planning
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

from kvtransfer.client.values import CALL_FIELD, EARLY_FIELD, ticket_params
from kvtransfer.integrations.vllm import connector as ours
from tests.adapter.router_side import RouterSide
from tests.vllm import releases
from tests.vllm.backends import Attention, Indexer, Latent, backend_of
from tests.vllm.instances import free_ports
from tests.waiting import wait_until

planning.init_none_hash(sha256)
_names = map(str, count())


@cache
def _config(model, more):
    given = {"dtype": "bfloat16", "max_model_len": 1024, "enforce_eager": True} | json.loads(more)
    arguments = EngineArgs(model, **given)
    with (
        mock.patch("vllm.triton_utils.HAS_TRITON", releases.NEW),  # Its GPU runner asks.
        # On such a CPU, vLLM would widen recurrent state to float32 for its own kernels.
        mock.patch("torch.cpu._is_avx512_bf16_supported", return_value=False),
    ):
        return arguments.create_engine_config()


def config_of(model, role="kv_both", arguments=None, **extra):
    """`arguments` are vLLM's, and the keywords our connector's options."""
    config = copy.deepcopy(_config(model, json.dumps(arguments or {})))
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="KVTransferConnector",
        kv_connector_module_path="kvtransfer.integrations.vllm",
        kv_role=role,
        kv_port=free_ports(),
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"transport": "local", "lease_ttl": 60, "threads": 1} | extra,
    )
    return config


def _context(request, salt, version):
    lora = request.lora_request
    weights = lora and Path(lora.lora_path, "adapter_model.bin").read_bytes()
    images = [(each.identifier, each.mm_position.offset) for each in request.mm_features]
    return zlib.crc32(repr((salt, weights, images)).encode(), version)


class Engine:
    """With `overlapped`, it keeps two steps in flight and calls the hooks in a drafter's order.

    `layers` gives each layer's caches, in place of the attention that it is passed. `conv` is the
    order of a convolution's state.
    """

    def __init__(
        self,
        model,
        backend="FLASH_ATTN",
        *,
        tp=1,
        pp=1,
        dcp=1,
        interleave=1,
        block=16,
        kernel_block=None,
        blocks=100,
        order="LBNHC",
        dtype="auto",
        window=None,
        isa="vec",
        overlapped=False,
        chunk=200,
        layers=lambda config, layer, rank, attention: attention,
        caching=True,
        conv="SD",
        longest=400,
        **extra,
    ):
        self.config = config = config_of(model, **extra)
        self.parallel = parallel = config.parallel_config
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.decode_context_parallel_size = dcp
        parallel.cp_kv_cache_interleave_size = interleave
        config.model_config.max_model_len = 128 if blocks < 100 else longest
        settings = config.cache_config
        settings.block_size, settings.num_gpu_blocks_override = block, blocks
        settings.kv_cache_layout, settings.enable_prefix_caching = order, caching
        settings.cache_dtype = dtype if dtype == "fp8_ds_mla" else "auto"
        settings.mamba_block_size = block if caching else config.model_config.max_model_len
        settings.mamba_cache_mode = "align" if caching else "none"
        self._conv = mock.patch.object(mamba_utils, "get_conv_state_layout", lambda: conv)
        config.scheduler_config.enable_chunked_prefill = True
        config.scheduler_config.async_scheduling = self._ahead = overlapped and pp == 1
        self._drafts, self._in_flight = overlapped, []
        config.scheduler_config.max_num_batched_tokens = chunk
        config.scheduler_config.max_num_scheduled_tokens = chunk
        self._layer = lambda *place: layers(
            config, *place, dict(self._attention(backend, dtype, window, isa, *place))
        )
        plain = next(self._attention(backend, dtype, None, isa, 0, 0))[1]
        page = releases.cache_of(plain, config)  # As vLLM's platform pads a state to it.
        settings.mamba_page_size_padded = getattr(page, "spec", page).page_size_bytes
        self.ranks = [self._rank(stage, rank) for stage in range(pp) for rank in range(tp)]
        with self._conv:
            caches = [
                {n: releases.cache_of(m, config) for n, m in r.modules.items()} for r in self.ranks
            ]
        scheduler_plan, plans = releases.plan(config, caches)
        self.replies, self.requests, self.computed, self._salts = {}, {}, {}, {}
        self.on_layer = lambda name: None
        self.version, self._versions = 0, {}
        """Stands for the weights. A request's KV is of those under which it began."""
        with ExitStack() as stack:
            for rank, plan in zip(self.ranks, plans, strict=True):
                self._start(stack, rank, plan, KVCacheLayout[order], kernel_block)
            self._start_scheduler(stack, scheduler_plan)
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _attention(self, backend, dtype, window, isa, layer, rank):
        name, model = f"model.layers.{layer}.self_attn", self.config.model_config
        if model.use_mla:
            yield f"{name}.attn", Latent(backend_of(backend), layer, [0], dtype)
            if "SPARSE" in backend:
                yield f"{name}.indexer.k_cache", Indexer(layer, self.config)
            return
        total, tp = model.get_total_num_kv_heads(), self.parallel.tensor_parallel_size
        each = model.get_num_kv_heads(self.parallel)
        first = rank // max(tp // total, 1) * each  # As vLLM shards the weights of K and V.
        window = window if layer % 2 else None
        heads = range(first, first + each)
        yield f"{name}.attn", Attention(backend_of(backend), layer, heads, dtype, window, isa)

    def _rank(self, stage, rank):
        depth = self.config.model_config.hf_text_config.num_hidden_layers
        layers = range(*get_pp_indices(depth, stage, self.parallel.pipeline_parallel_size))
        modules = dict(pair for layer in layers for pair in self._layer(layer, rank).items())
        return SimpleNamespace(stage=stage, rank=rank, modules=modules)

    @contextmanager
    def _as(self, rank):
        last = rank.stage == self.parallel.pipeline_parallel_size - 1
        tp = SimpleNamespace(rank_in_group=rank.rank, world_size=self.parallel.tensor_parallel_size)
        pp = SimpleNamespace(rank_in_group=rank.stage, is_last_rank=last)
        with (
            self._conv,
            mock.patch.multiple(ours, get_tp_group=lambda: tp, get_pp_group=lambda: pp),
            mock.patch.multiple(
                releases.runner,
                get_kv_transfer_group=lambda: rank.connector,
                get_forward_context=dict,
                is_forward_context_available=lambda: True,
                create=True,
            ),
        ):
            yield

    def _start(self, stack, rank, plan, order, kernel_block):
        groups = plan.kv_cache_groups
        rank.groups = {name: at for at, group in enumerate(groups) for name in group.layer_names}
        rank.sizes = [getattr(group, "kv_cache_spec", group).block_size for group in groups]
        states = {n: m for n, m in rank.modules.items() if isinstance(m, MambaBase)}
        whole = {rank.groups[name] for name in states}
        sizes = [
            size if at in whole else kernel_block or size for at, size in enumerate(rank.sizes)
        ]
        rank.views = allocate_kv_cache(plan, torch.device("cpu"), order, sizes)
        rank.zeroed = [view for name, view in rank.views.items() if name not in states]
        storage = next(iter(rank.views.values())).untyped_storage()
        rank.memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        rank.connector = ours.KVTransferConnector(self.config, KVConnectorRole.WORKER, plan)
        stack.callback(rank.connector.shutdown)
        self.config.compilation_config.static_forward_context = rank.modules
        with self._as(rank):
            for name, module in states.items():
                module.bind_kv_cache(rank.views[name])
            rank.hooks = releases.Hooks(self.config, plan, rank.connector, rank.views)

    def _start_scheduler(self, stack, plan):
        self.config.cache_config.num_gpu_blocks = self._pool = plan.num_blocks
        size, hashed = planning.resolve_kv_cache_block_sizes(plan, self.config)
        grammars = mock.Mock(**{"should_advance.return_value": False})
        kind = AsyncScheduler if self._ahead else Scheduler
        self.scheduler = kind(self.config, plan, grammars, size, hashed)
        stack.callback(self.scheduler.shutdown)
        ranks = {(r.stage, r.rank): r.connector.get_handshake_metadata() for r in self.ranks}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(ranks)
        self.core = EngineCore.__new__(EngineCore)
        self.core.scheduler, self.core.model_executor = self.scheduler, mock.MagicMock()
        self._hasher = planning.get_request_block_hasher(hashed, sha256)
        self._aggregator = KVOutputAggregator(len(self.ranks))

    def add(self, prompt, params=None, max_tokens=3, sampling=(), **fields):
        name, extra = next(_names), {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **dict(sampling))
        request = Request(name, list(prompt), sampling, None, block_hasher=self._hasher, **fields)
        self.requests[name], self.computed[name] = request, 0
        self._salts[name] = request.cache_salt  # An update gives a running request another.
        self.scheduler.add_request(request)
        return name

    def update(self, version, name=None):
        self.core.collective_rpc("update_weights")
        self.version = version
        if name:
            self.core.set_weight_version(name)

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """As vLLM's loop, which rests while the scheduler says that it has no work."""
        if busy := self.scheduler.has_requests():
            self._launch()
        while len(self._in_flight) > (busy and self._ahead):
            self._collect(*self._in_flight.pop(0))

    def _launch(self):
        step, outputs = self.scheduler.schedule(), []
        names, last = list(step.num_scheduled_tokens), self.parallel.pipeline_parallel_size - 1
        sampled = [[] if self.requests[name].is_prefill_chunk else [7] for name in names]

        def forward(rank):
            for layer in rank.modules if names else ():
                if isinstance(rank.modules[layer], Attention):
                    rank.connector.wait_for_layer_load(layer)
                    self.on_layer(layer)
                for name, tokens in step.num_scheduled_tokens.items():
                    drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
                    self._forward(rank, layer, self.requests[name], tokens, drafts)

        for rank in self.ranks:
            drafts = self._drafts and rank.stage == last
            for view in rank.zeroed if step.new_block_ids_to_zero else ():
                view.unflatten(0, (self._pool, -1))[step.new_block_ids_to_zero] = 0
            with self._as(rank):
                outputs.append(
                    rank.hooks.step(step, names, sampled, partial(forward, rank), drafts)
                )
        for name, tokens in step.num_scheduled_tokens.items():
            self.computed[name] += tokens - len(step.scheduled_spec_decode_tokens.get(name, ()))
        self._in_flight.append((step, outputs))

    def _collect(self, step, pending):
        outputs = []
        for rank, output in zip(self.ranks, pending, strict=True):
            with self._as(rank):
                outputs.append(output())
        output = self._aggregator.aggregate(outputs)
        for batch in self.scheduler.update_from_output(step, output).values():
            finished = [each for each in batch.outputs if each.finish_reason is not None]
            self.replies |= {each.request_id: each.kv_transfer_params for each in finished}

    def _forward(self, rank, name, request, new, drafts):
        end, dcp = request.num_computed_tokens, self.parallel.decode_context_parallel_size
        tokens = [*request.all_token_ids, 7, 7]  # With those that steps in flight will sample.
        version = self._versions.setdefault(request.request_id, self.version)
        context = _context(request, self._salts[request.request_id], version)
        seeds = accumulate(tokens, lambda a, b: (a * 31 + b) % 999_983, initial=context)
        seeds, interleave = torch.tensor(list(seeds)[1:]), self.parallel.cp_kv_cache_interleave_size
        rows = get_dcp_local_seq_lens(
            torch.arange(end + 1), dcp, rank.rank % dcp, interleave
        ).long()
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        step = SimpleNamespace(request=request, seeds=seeds, rows=rows, pool=self._pool)
        step.start, step.stop, step.end = end - new, end - drafts, end
        step.table, step.size = (
            torch.tensor(tables[rank.groups[name]]),
            rank.sizes[rank.groups[name]],
        )
        right = rank.modules[name].forward(rank.views[name], step)
        assert right, f"{name} has wrong KV in stage {rank.stage}, rank {rank.rank}"

    @cached_property
    def router(self):
        return self._stack.enter_context(RouterSide(self.config.kv_transfer_config.kv_port))

    def early(self, prompt, ticket=None, **fields):
        """Add a prefill whose ticket goes to `router` as soon as it can."""
        params = {"do_remote_decode": True, EARLY_FIELD: 1, CALL_FIELD: self.router.new_call()}
        params |= {"ticket": ticket_params(ticket)["ticket"]} if ticket else {}
        return self.add(prompt, params, **{"max_tokens": 1} | fields)

    def preempt(self, name):
        self.scheduler.running.remove(request := self.requests[name])
        self.scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def until(self, condition):
        return wait_until(lambda: self.step() or condition())

    def finish(self, name):
        """The reply's `kv_transfer_params`."""
        self.until(lambda: name in self.replies)
        return self.replies[name]

    def prefill(self, prompt, **fields):
        return self.finish(self.add(prompt, {"do_remote_decode": True}, max_tokens=1, **fields))

    def decode(self, prompt, params=None, **fields):
        return self.finish(self.add(prompt, params, **fields))["kv_transfer"]

    @property
    def blocks_in_use(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def drain(self):
        """The leases' own deadline is further off than this one's."""
        self.until(lambda: not self.scheduler.has_requests() and not self._in_flight)
        assert self.blocks_in_use == 0


def counts(engine, name):
    return dict(engine.scheduler.connector._adapter.counters[name])


def saved(engine, prompt, **fields):
    before = counts(engine, "store_tokens").get("saved", 0)
    engine.decode(prompt, **fields)
    engine.until(lambda: counts(engine, "store_tokens").get("saved", 0) > before)


def adapter(folder, weights, number):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    (folder / "adapter_model.bin").write_bytes(weights)
    return {"lora_request": LoRARequest("sql", number, str(folder))}
