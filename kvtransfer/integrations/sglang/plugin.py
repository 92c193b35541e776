"""Hooks into SGLang. Each process of SGLang runs `register`, whether or not it will use us.

The hooks' targets are private to SGLang, and it only logs what goes wrong in a plugin. So they are
looked up before the backend is offered, and the backend and the linker check that they were hooked.
"""

import enum
import logging
import pkgutil
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvtransfer.errors import ConfigError

if TYPE_CHECKING:
    from kvtransfer.integrations.sglang.scheduler import SglangAdapter

NAME, VERSION = "kvtransfer", "1.0.1"
"""The backend's name, and the release of SGLang that this code was checked against."""
STARTED = time.time_ns()

_SCHEDULER = "managers.scheduler.Scheduler"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_RETIRER = "managers.scheduler_components.request_retirer.RequestRetirer"
_LINKER = "mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinkerWrapper"
_UPDATES = (
    *(f"update_weights_from_{each}" for each in ("disk", "distributed", "tensor", "ipc")),
    *("begin_weight_update", "plugin_weight_update"),
)
_BEFORE = {
    f"{_SCHEDULER}.ingest_requests": "on_loop",
    f"{_SCHEDULER}.on_idle": "on_loop",
    f"{_SCHEDULER}.run_batch": "on_batch",
    f"{_SCHEDULER}.record_weight_version_change": "on_version",
    f"{_SCHEDULER}.release_host_resources": "on_shutdown",
    f"{_RETIRER}.release": "on_release",
    f"{_RETIRER}.abort_retracted": "on_release",
    f"{_LINKER}.prefetch": "on_prefetch",
    f"{_LINKER}._offload_node": "on_offload",
    **{f"{_UPDATER}.{name}": "on_update" for name in _UPDATES},
}
"""The method of `SglangAdapter` that runs before each target, with its arguments after `self`."""
_AFTER = {
    "disaggregation.prefill.PrefillBootstrapQueue.create_sender": "on_sender",
    "disaggregation.decode.DecodePreallocQueue._create_receiver_and_enqueue": "on_receiver",
}
"""The same after each target. The method gets the result first."""
_START, _CLASSES = f"{_SCHEDULER}.init_disaggregation", "disaggregation.utils.get_kv_class"
_BACKENDS = "disaggregation.utils.TransferBackend"
_HOOKED = *_BEFORE, *_AFTER, _START, _CLASSES, _BACKENDS
_CALLED = (
    "server_args.add_disagg_transfer_backend_choices",
    "disaggregation.decode.DecodeTransferQueue.resolve_deferred_releases",
    "mem_cache.static_kv_storage.StaticKVStorage.retained_window_lengths",
    "mem_cache.unified_radix_cache.UnifiedRadixCache.path_device_indices",
    "mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinker.select_prefetch_path",
)

log = logging.getLogger(__name__)
_adapter: "SglangAdapter | None" = None


def register() -> None:
    """Offer the backend. A command line that asks for it ends here if SGLang lacks a hook."""
    if missing := [name for name in (*_HOOKED, *_CALLED) if not _find(name)]:
        if any(each.rpartition("=")[2] == NAME for each in sys.argv[1:]):
            raise SystemExit(f"{NAME}: {_refusal(missing)}")  # SGLang would catch an Exception.
        log.warning("%s is not available: %s", NAME, _refusal(missing))
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hook(target: str, function: Callable[..., object], kind: object) -> None:
        HookRegistry.register(f"sglang.srt.{target}", function, kind)

    for target, method in _BEFORE.items():
        hook(target, _before(method), HookType.BEFORE)
    for target, method in _AFTER.items():
        hook(target, _after(method), HookType.AFTER)
    hook(_START, _start, HookType.AFTER)
    hook(_CLASSES, _kv_class, HookType.AROUND)
    names = {each.name: each.value for each in _find(_BACKENDS)} | {NAME.upper(): NAME}
    hook(_BACKENDS, enum.Enum("TransferBackend", names), HookType.REPLACE)  # type: ignore[arg-type]
    _find(_CALLED[0])([NAME])


def check_hooked() -> None:
    """Refuse to start unless every hook is in place in this process."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    if missing := [name for name in _HOOKED if f"sglang.srt.{name}" not in HookRegistry._patched]:
        raise ConfigError(
            f"{_refusal(missing)}, and let SGLANG_PLUGINS include {NAME} if it is set"
        )


def adapter() -> "SglangAdapter":
    """Return this scheduler's adapter, once it has started."""
    assert _adapter
    return _adapter


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"sglang.srt.{name}")
    except (ImportError, AttributeError):
        return None


def _refusal(missing: list[str]) -> str:
    more = f" and {len(missing) - 1} more" * (len(missing) > 1)
    return f"it cannot hook sglang.srt.{missing[0]}{more}; install SGLang {VERSION}"


def _before(method: str) -> Callable[..., None]:
    def hook(owner: object, *args: Any, **kwargs: Any) -> None:
        if _adapter:
            getattr(_adapter, method)(*args, **kwargs)

    return hook


def _after(method: str) -> Callable[..., None]:
    def hook(result: object, owner: object, *args: Any, **kwargs: Any) -> None:
        if _adapter:
            getattr(_adapter, method)(result, *args, **kwargs)

    return hook


def _start(result: object, scheduler: Any) -> None:
    """Start the adapter in a scheduler that has our backend or our linker."""
    global _adapter
    wrapper = getattr(scheduler.tree_cache, "linker", None)
    has_linker = wrapper and type(wrapper.cache_linker).__module__.startswith(__package__)
    is_split = scheduler.disaggregation_mode.value != "null"
    has_backend = is_split and scheduler.transfer_backend.value == NAME
    if has_linker and is_split and not has_backend:  # Both would listen on the bootstrap port.
        raise ConfigError(f"our linker needs --disaggregation-transfer-backend {NAME}")
    if has_backend or has_linker:
        from kvtransfer.integrations.sglang.scheduler import SglangAdapter

        _adapter = SglangAdapter(scheduler, has_backend, bool(has_linker))


def _kv_class(original: Callable[..., object], backend: Any, kind: Any) -> object:
    if backend.value != NAME or kind.value == "kvargs":
        return original(backend, kind)
    return import_module(f"{__package__}.backend").CLASSES[kind.value]
