"""The options in `kv_connector_extra_config`, and the ports that follow from `kv_port`."""

import os
from typing import Any, Self

from pydantic import Field, Json
from vllm.utils.network_utils import get_ip

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Address
from kvtransfer.settings import LAST_PORT, Seconds, Sources, TransferSettings


class Settings(TransferSettings):
    """The connector's options. Trust is not among them, since a command line is public."""

    lease_ttl: Seconds = 30.0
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
        """Whether anything will read this instance's pool: a decode instance, or the store."""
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
        parallel, first = config.parallel_config, config.kv_transfer_config.kv_port
        span = 1 + 2 * parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        port = first + parallel.data_parallel_index * span
        if first < 1 or port + span - 1 > LAST_PORT:
            raise ConfigError(f"kv_port is {first}; this engine needs {span} ports from {port} on")
        return Address(self.host.strip("[]"), port if rank is None else port + 1 + 2 * rank)
