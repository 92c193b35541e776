"""The options in `kv_connector_extra_config`, and the ports that follow from `kv_port`."""

import os
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError
from vllm.utils.network_utils import get_ip

from kvtransfer.errors import ConfigError
from kvtransfer.model.fingerprint import check_weights_id
from kvtransfer.rpc.channel import PEER_TIMEOUT
from kvtransfer.rpc.trust import Address

_LAST_PORT = 65535


class Settings(BaseModel):
    """Trust is not among them: it comes from the environment, and never from a command line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = "127.0.0.1"
    advertise_host: str | None = None
    transport: str = "auto"
    ucx_devices: str | None = None
    nixl_backend: str = "UCX"
    allow_lossy: bool = False
    verify_checksums: bool = False
    threads: int | None = Field(None, ge=1)
    peer_timeout: float = PEER_TIMEOUT
    lease_ttl: float = 30.0
    """Nobody renews a lease while decode's API server fetches and prepares a request's media."""
    weights_id: str | None = None
    adapter_ids: dict[str, str] | Json[dict[str, str]] = {}
    store: str | None = None
    store_timeout: float = Field(5.0, gt=0, lt=1e6)

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls.of_connector(config.kv_transfer_config)

    @classmethod
    def of_connector(cls, kv_transfer_config: Any) -> Self:
        """What vLLM's config does not give comes from KVTRANSFER_<OPTION>."""
        found = {name: os.environ.get(f"KVTRANSFER_{name.upper()}") for name in cls.model_fields}
        given = {name: text for name, text in found.items() if text}
        try:
            settings = cls(**given | kv_transfer_config.kv_connector_extra_config)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ConfigError(
                f"option {problem['loc'][0]} of kv_connector_extra_config: {problem['msg']}; "
                f"the options are {', '.join(cls.model_fields)}"
            ) from None
        check_weights_id(settings.weights_id, "option weights_id")
        if settings.store:
            Address.parse(settings.store)
        return settings

    def offers(self, kv_transfer_config: Any) -> bool:
        """Whether anything will read this instance's pool: a decode instance, or the store."""
        return bool(kv_transfer_config.is_kv_producer or self.store)

    def advertised(self, config: Any) -> str | None:
        """The host that this rank's tickets name. Options reach the ranks of every node alike."""
        parallel, wildcard = config.parallel_config, self.address(config).is_wildcard
        if parallel.nnodes_within_dp > 1 and not wildcard:
            raise ConfigError(
                f"host is {self.host}, but the ranks span nodes; set it to 0.0.0.0, and give each "
                "node its own VLLM_HOST_IP"
            )
        spread = parallel.nnodes_within_dp > 1 or parallel.distributed_executor_backend == "ray"
        if wildcard and spread:
            return str(get_ip())
        return self.advertise_host or (wildcard and os.environ.get("VLLM_HOST_IP")) or None

    def address(self, config: Any, rank: int | None = None) -> Address:
        """The scheduler's, or a rank's for its leases. The rank's data takes the next port."""
        parallel, first = config.parallel_config, config.kv_transfer_config.kv_port
        span = 1 + 2 * parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        port = first + parallel.data_parallel_index * span
        if first < 1 or port + span - 1 > _LAST_PORT:
            raise ConfigError(f"kv_port is {first}; this engine needs {span} ports from {port} on")
        return Address(self.host.strip("[]"), port if rank is None else port + 1 + 2 * rank)
