"""vLLM's cache groups, which later releases describe by a manager and earlier ones by a spec."""

from typing import Any

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.layout import Group, Sharding

# By exact class, since each subclass frees or rewrites blocks in a way of its own.
_WHOLE = {"FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}
_SLIDING = {"SlidingWindowSpec", "SlidingWindowMLASpec", "SlidingWindowManager"}


def specs_of(group: Any) -> dict[str, Any]:
    """Each layer's spec, by its name."""
    holder = group if hasattr(group, "manager_config") else group.kv_cache_spec
    specs = getattr(holder, "kv_cache_specs", dict.fromkeys(group.layer_names, holder))
    return {name: specs[name] for name in group.layer_names if name in specs}


def group_of(group: Any, sharding: Sharding, rank: int) -> Group:
    """In the scheduler's blocks. Raises unless each token has one row that never changes."""
    specs = specs_of(group)
    for name, spec in specs.items():
        if manager := getattr(group, "manager_config", None):
            kind, policy, cacheable = manager.manager_cls, manager.params, group.prefix_cacheable
        else:
            kind, policy, cacheable = type(spec), spec, spec.prefix_cacheable
        if kind.__name__.startswith("ChunkedLocal"):
            raise UnsupportedModelError(
                f"{name} frees its blocks chunk by chunk; pass --disable-hybrid-kv-cache-manager"
            )
        ordinary = cacheable and group.enable_kv_transfer and not group.host_resident
        if kind.__name__ not in _WHOLE | _SLIDING or not ordinary or spec.tokens_per_state != 1:
            raise UnsupportedModelError(
                f"kvtransfer cannot move the cache of {name} ({kind.__name__}); it moves full and "
                "sliding-window attention, and no recurrent, compressed or host-resident state"
            )
    window = policy.sliding_window if kind.__name__ in _SLIDING else None
    if sharding.dcp == 1 or not spec.dcp_sharded:
        return Group(spec.block_size, window=window)
    return Group(
        spec.block_size,
        interleave=sharding.interleave,
        ranks=sharding.dcp,
        rank=rank % sharding.dcp,
        window=window,
    )
