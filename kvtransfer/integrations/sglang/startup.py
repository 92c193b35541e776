"""The options under SGLang, its ports, and what is refused as it starts."""

import logging
import os
from typing import Any, Self

import sglang
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.utils.network import get_local_ip_auto

from kvtransfer.errors import ConfigError
from kvtransfer.integrations.sglang.plugin import VERSION
from kvtransfer.rpc.trust import Address
from kvtransfer.settings import LAST_PORT, Seconds, Sources, TransferSettings, variable

_LINKER = (
    "--enable-unified-cache-external-linker --unified-cache-external-linker-backend dynamic "
    "--unified-cache-external-linker-config "
    """'{"linker": "StoreLinker", "linker_module_path": "kvtransfer.integrations.sglang"}'"""
)

log = logging.getLogger(__name__)


class Settings(TransferSettings):
    """The options, which all come from KVTRANSFER_<NAME>. `host` defaults to SGLang's own."""

    lease_ttl: Seconds = 30.0
    """Longer than a worker's, since nobody renews a lease while decode fetches a prompt's media."""

    @classmethod
    def sources(cls) -> Sources:
        host = {} if os.environ.get(variable("host")) else {"host": context.get_serving().host}
        return Sources(
            cls.model_fields, host, lambda name: "--host" if name in host else variable(name)
        )

    @classmethod
    def read(cls) -> Self:
        settings = cls.sources().build(cls)
        if settings.advertise_host or not Address(settings.host, 0).is_wildcard:
            return settings
        return settings.replace(advertise_host=get_local_ip_auto())

    def address(self, rank: int | None = None) -> Address:
        """Return where the first scheduler or a rank listens. A rank's data takes the next port."""
        parallel, first = context.get_parallel(), context.get_disagg().disaggregation_bootstrap_port
        span = 1 + 2 * parallel.attn_tp_size
        port = first + span * (parallel.attn_dp_rank or parallel.dp_rank or 0)
        if first < 1 or port + span - 1 > LAST_PORT:
            raise ConfigError(
                f"--disaggregation-bootstrap-port is {first}; this engine needs {span} ports from "
                f"{port} on"
            )
        return Address(self.host, port if rank is None else port + 1 + 2 * rank)


def check_supported(scheduler: Any, role: str) -> None:
    if sglang.__version__ != VERSION:
        log.warning(
            "kvtransfer knows the pools and hooks of SGLang %s; with %s, compare its answers with "
            "a single instance's before you serve",
            *(VERSION, sglang.__version__),
        )
    parallel, disagg, memory = context.get_parallel(), context.get_disagg(), context.get_memory()
    replicas = max(parallel.dp_size, parallel.attn_dp_size)
    drafter = scheduler.draft_worker
    refused = {
        "--pp-size above 1": parallel.pp_size > 1,
        "context parallelism": max(parallel.attn_cp_size, parallel.dcp_size) > 1,
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "data parallelism on prefill": role == "prefill" and replicas > 1,
        "a draft model": drafter is not None and not scheduler.spec_algorithm.is_ngram(),
        "--enable-lora": context.get_lora().enable_lora,
        "--enable-unified-memory": memory.enable_unified_memory,
        "--enable-hisparse": memory.enable_hisparse,
        "--enable-memory-saver": scheduler.server_args.enable_memory_saver,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--disaggregation-enable-kv-checksum": disagg.disaggregation_enable_kv_checksum,
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "SGLANG_MOONCAKE_CUSTOM_MEM_POOL": envs.SGLANG_MOONCAKE_CUSTOM_MEM_POOL.get(),
    }
    if feature := next((name for name, is_used in refused.items() if is_used), None):
        raise ConfigError(f"kvtransfer does not support {feature} under SGLang; start without it")


def check_store(settings: Settings, has_linker: bool, kinds: list[str]) -> None:
    """Refuse half of a store's set-up, and a cache that no entry can hold."""
    if settings.store and not has_linker:
        raise ConfigError(f"KVTRANSFER_STORE is set, but SGLang will not use it without {_LINKER}")
    if has_linker and not settings.store:
        raise ConfigError("the linker needs a store; set KVTRANSFER_STORE to its host:port")
    if has_linker and kinds:
        raise ConfigError(
            "under SGLang, the store cannot keep a cache that has a window or recurrent state; "
            "drop KVTRANSFER_STORE and the linker"
        )
