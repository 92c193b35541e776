"""Hooks into vLLM's engine core, for what vLLM gives a connector no hook.

It tells a connector nothing of an update of the weights. Every one passes through the core, on the
scheduler's thread and between steps, so we wrap three methods of that class. We also wrap its step,
since the core sleeps after each empty one, and a pull that has ended would wait out two sleeps.
And we wrap the scheduler's last word on a chunk's length, to end a step where a state is stored.
"""

import logging
import re
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol

_UPDATES = re.compile("weight|param|model(?!_len)")
"""Matches the calls to ranks that may write weights: vLLM's own, and trainers' extensions'."""
_READS = ("has_", "supports_", "get_", "check_", "compute_", "save_", "init_", "shutdown_")
_NO_VERSION = ("", "default")
"""vLLM's words for weights that have none."""
_CLIPS = "_clip_prefill_chunk_end", "_reserve_prefill_lookahead"
"""The method that last shortens a chunk, in later releases and in earlier ones."""

log = logging.getLogger(__name__)


def is_update(method: object) -> bool:
    """Whether a `collective_rpc` may change the weights. A function could do anything."""
    if not isinstance(method, str):
        return True
    return bool(_UPDATES.search(method)) and not method.startswith(_READS)


class CoreListener(Protocol):
    """Is told of each step of an engine, and of each change to its weights."""

    def on_core_step(self, core: Any) -> bool:
        """Return whether the core should go on at once, although it may have computed nothing."""

    def next_stop(self, request_id: str, start: int, count: int) -> int:
        """Return how many of the `count` tokens from `start` on a step should compute."""

    def on_weights_update(self) -> None: ...
    def on_weights_name(self, version: str) -> None: ...
    def on_lora_load(self, lora: Any) -> None: ...


_listeners: dict[object, CoreListener] = {}
"""By the KV cache manager of their engine, since one process may run several."""


def listen(manager: Any, listener: CoreListener) -> Callable[[], object]:
    """Tell the listener of that engine's steps and updates. Returns what ends that."""
    _wrap_engine_core()
    _wrap_scheduler()
    _listeners[manager] = listener
    return lambda: _listeners.pop(manager, None)


_Call = Callable[[], Any]


def after_step(listener: CoreListener, call: _Call, core: Any) -> tuple[object, bool]:
    """Run a step, and return its outputs and whether the core should go on without a sleep."""
    outputs, executed = call()
    return outputs, listener.on_core_step(core) or executed


@cache
def _wrap_engine_core() -> None:
    def collective_rpc(
        listener: CoreListener, call: _Call, _: Any, method: object, *a: Any, **k: Any
    ) -> Any:
        if is_update(method):  # Before the call, since one that fails may have written some.
            listener.on_weights_update()
        return call()

    def set_weight_version(listener: CoreListener, call: _Call, _: Any, weight_version: str) -> Any:
        if weight_version not in _NO_VERSION:
            listener.on_weights_name(str(weight_version))
        return call()

    def add_lora(listener: CoreListener, call: _Call, core: Any, lora_request: Any) -> Any:
        reads = lora_request.load_inplace or lora_request.lora_int_id not in core.list_loras()
        added = call()  # If it fails, the ranks keep the older weights.
        if reads:
            listener.on_lora_load(lora_request)
        return added

    for hook in (collective_rpc, set_weight_version, add_lora):
        _wrap(hook.__name__, hook)
    for name in ("step", "step_with_batch_queue"):
        _wrap(name, after_step)


@cache
def _wrap_scheduler() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    name = next(filter(partial(hasattr, Scheduler), _CLIPS), "")
    if not (clip := getattr(Scheduler, name, None)):
        log.warning("this vLLM cannot be told where to end a step, so few states will be stored")
        return

    @wraps(clip)
    def wrapper(scheduler: Any, request: Any, start: int, count: int) -> Any:
        listener = _listeners.get(scheduler.kv_cache_manager)
        if listener and scheduler.scheduler_config.enable_chunked_prefill:
            ours = listener.next_stop(request.request_id, start, count)
            if ours < count and clip(scheduler, request, start, ours) == ours:  # It may end there.
                return ours
        return clip(scheduler, request, start, count)

    setattr(Scheduler, name, wrapper)


def _wrap(name: str, hook: Callable[..., Any]) -> None:
    """Put the hook in place of a method. It is given the call to make."""
    from vllm.v1.engine.core import EngineCore  # Only the scheduler's process needs it.

    method = getattr(EngineCore, name)

    @wraps(method)
    def wrapper(core: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, core, *args, **kwargs)
        scheduler = getattr(core, "scheduler", None)  # It calls its ranks before it has one.
        listener = _listeners.get(getattr(scheduler, "kv_cache_manager", None))
        return hook(listener, call, core, *args, **kwargs) if listener else call()

    setattr(EngineCore, name, wrapper)
