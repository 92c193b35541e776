"""The connector's options, and what it asks of vLLM's configuration, refuses and warns of."""

import logging
import os
import sys
from typing import Annotated, Any, Self

import torch
import vllm
from pydantic import Field, Json
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from kvtransfer.errors import ConfigError
from kvtransfer.layout import KVLayout
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.trust import Address
from kvtransfer.settings import LAST_PORT, Sources, TransferSettings, from_text, parse_seconds
from kvtransfer.transport.ucx import rdma

VERSION = vllm.__version_tuple__[:2]
_NEWEST = (0, 36)
"""The last release of vLLM whose pages and scheduler were checked against this code."""
_Timeout = Annotated[float, Field(gt=0, lt=1e6), from_text(parse_seconds)]
_MULTI = "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector"
"""vLLM imports it only for MultiConnector, and gives a child no other sign of that."""
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"

log = logging.getLogger(__name__)


class Settings(TransferSettings):
    """The connector's options. Trust is not among them, since a command line is public."""

    peer_timeout: _Timeout = PEER_TIMEOUT
    store_timeout: _Timeout = 5.0
    lease_ttl: _Timeout = 30.0
    """Longer than a worker's, since nobody renews a lease while decode fetches a prompt's media."""
    adapter_ids: dict[str, str] | Json[dict[str, str]] = Field(default_factory=dict)
    """For a LoRA adapter's name, the id that takes the place of its files' hash."""

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls.of_connector(config.kv_transfer_config)

    @classmethod
    def of_connector(cls, kv_transfer_config: Any) -> Self:
        with cls.sources(kv_transfer_config).explaining() as sources:
            return sources.build(cls)

    @classmethod
    def sources(cls, kv_transfer_config: Any) -> Sources:
        """Collect the options from vLLM's config, and what it lacks from the environment."""
        given = kv_transfer_config.kv_connector_extra_config
        return Sources(cls.model_fields, given, "option {} of kv_connector_extra_config".format)

    def offers(self, kv_transfer_config: Any) -> bool:
        """Whether most requests have their KV read here: by a decode instance, or by the store."""
        return bool(kv_transfer_config.is_kv_producer or self.store)

    def advertised(self, config: Any) -> str | None:
        """Return the host that this rank's tickets name. Every node gets the same options."""
        parallel, wildcard = config.parallel_config, self.address(config).is_wildcard
        if parallel.nnodes_within_dp > 1 and not wildcard:
            origin = self.sources(config.kv_transfer_config).rename("--host")
            raise ConfigError(
                f"{origin} is {self.host}, but the ranks span nodes; set it to 0.0.0.0, and give "
                "each node its own VLLM_HOST_IP"
            )
        spread = parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray"
        if wildcard and spread:
            return str(get_ip())
        return self.advertise_host or (wildcard and os.environ.get("VLLM_HOST_IP")) or None

    def address(self, config: Any, rank: int | None = None) -> Address:
        """Return where the scheduler or a rank listens. A rank's data takes the next port."""
        port = self.first_port(config, config.parallel_config.data_parallel_index)
        return Address(self.host.strip("[]"), port if rank is None else port + 1 + 2 * rank)

    def first_port(self, config: Any, engine: int) -> int:
        """Return the first port of one data-parallel engine."""
        parallel, first = config.parallel_config, config.kv_transfer_config.kv_port
        span = 1 + 2 * parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        port: int = first + engine * span
        if first < 1 or port + span - 1 > LAST_PORT:
            raise ConfigError(f"kv_port is {first}; this engine needs {span} ports from {port} on")
        return port


def check_supported(config: Any) -> None:
    if VERSION > _NEWEST:
        log.warning(
            "kvtransfer knows the pages of vLLM up to %d.%d; with %s, compare its answers with "
            "a single instance's before you serve",
            *_NEWEST,
            vllm.__version__,
        )
    if config.model_config.enable_sleep_mode:
        raise ConfigError(
            "sleep mode takes away memory that peers have mapped; drop --enable-sleep-mode"
        )
    if config.cache_config.use_replayssm and config.kv_transfer_config.is_kv_producer:
        raise ConfigError(
            "ReplaySSM may write a state only after its step has been published; drop "
            "--use-replayssm on an instance that prefills"
        )
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise ConfigError(
            "prefill context parallelism is not supported; drop --prefill-context-parallel-size"
        )


def pass_variables_to_ray() -> None:
    """Have vLLM copy KVTRANSFER_* to the engines and ranks that it starts through Ray."""
    prefixes = [each for each in os.environ.get(_RAY_PREFIXES, "").split(",") if each]
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "KVTRANSFER_"]))


def cache_access(kv_transfer_config: Any) -> Any:
    """Return what the pool must allow. Fewer demands favour vLLM's extensible cache."""
    from vllm.config.kv_transfer import KVCacheAccess  # It is as new as the hook that asks.

    settings = Settings.of_connector(kv_transfer_config)
    if _is_mapped(settings, kv_transfer_config):
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC
    if settings.transport == "ucx" and settings.offers(kv_transfer_config):
        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC  # For UCX within a host.
    return KVCacheAccess.REGISTERS


def _is_mapped(settings: Settings, kv_transfer_config: Any) -> bool:
    """Whether readers on this host are meant to map the pool, which takes legacy CUDA IPC."""
    return settings.offers(kv_transfer_config) and settings.transport in ("auto", "local")


def preferred_layout(config: Any) -> str | None:
    """Prefer block-outer where `ucx` is expected, so one descriptor moves a block of every layer.

    In a pool that has served for a while, few blocks are neighbours, so nothing else joins them.
    Pages keep their usual order, so they still match those of a peer with vLLM's default layout.
    """
    transport, cache = Settings.of(config).transport, config.cache_config
    over_ucx = transport == "ucx" or (transport == "auto" and rdma.active_ports())
    on_cuda = config.device_config.device_type == "cuda" and not torch.version.hip
    # vLLM cannot split such blocks for its kernels, and MultiConnector refuses unlike preferences.
    large = cache.user_specified_block_size and cache.block_size > cache.DEFAULT_BLOCK_SIZE
    may_split = large or config.model_config.is_hybrid  # Its blocks grow to the size of a state.
    if VERSION < (0, 36) or not (over_ucx and on_cuda) or may_split or _MULTI in sys.modules:
        return None
    return "BLHNC" if config.model_config.use_mla else "BLNHC"


def prefer_whole_blocks(config: Any) -> None:
    """Under DCP, deal tokens to the ranks in whole blocks, unless the user chose an interleave.

    Call it where vLLM does the same for NixlConnector: in the engine core, before the core sends
    the interleave to its ranks, which it does from 0.36 on.
    """
    parallel, size = config.parallel_config, config.cache_config.block_size
    if VERSION < (0, 36) or not _may_interleave(config):
        return
    if parallel._allow_auto_resolve_cp_interleave_size:
        log.info("setting --cp-kv-cache-interleave-size to %d, to read whole blocks", size)
        parallel.cp_kv_cache_interleave_size = size


def _may_interleave(config: Any) -> bool:
    """Some drafters need an interleave of 1, as does the default MLA backend on Blackwell."""
    if config.parallel_config.decode_context_parallel_size == 1 or config.speculative_config:
        return False
    return not (config.model_config.use_mla and current_platform.has_device_capability(100))


def warn_of_opaque_pages(layout: KVLayout) -> None:
    for order in dict.fromkeys(plane.opaque for plane in layout.planes if plane.opaque):
        log.warning("pages of %s are opaque: they move only between equal geometries", order)


def warn_of_costs(config: Any, settings: Settings) -> None:
    """Say what this configuration loses, and how to get it back."""
    cache, parallel = config.cache_config, config.parallel_config
    transfer = config.kv_transfer_config
    if transfer.kv_load_failure_policy != "recompute":
        log.warning(
            "a request whose pull fails will get an error; to compute its prompt instead, "
            'add "kv_load_failure_policy": "recompute" to --kv-transfer-config'
        )
    measured = cache.kv_cache_memory_bytes is None and cache.num_gpu_blocks_override is None
    extensible = hasattr(cache, "enable_extensible_kv_cache") and measured
    on_gpu = config.device_config.device_type == "cuda"
    if extensible and on_gpu and _is_mapped(settings, transfer):
        log.warning(
            "vLLM's extensible KV cache is off, since readers on this host could not map it, so "
            "the pool is sized from an estimate and may be smaller; if every reader is on another "
            'host, set the option "transport" to ucx or zmq and pass --enable-extensible-kv-cache'
        )
    if _may_interleave(config) and parallel.cp_kv_cache_interleave_size < cache.block_size:
        log.warning(
            "with an interleave of %d, KV from an instance with another DCP moves in small pieces; "
            "to read whole blocks, pass --cp-kv-cache-interleave-size %d",
            parallel.cp_kv_cache_interleave_size,
            cache.block_size,
        )
