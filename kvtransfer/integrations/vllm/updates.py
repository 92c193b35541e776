"""Follows vLLM's weights as they are updated in place.

vLLM tells a connector nothing of an update. Every one passes through its engine core, on the
scheduler's thread and between steps, so we wrap three methods of that class.
"""

import logging
import re
import secrets
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Protocol
from urllib.parse import quote

from kvtransfer.model.fingerprint import Fingerprint

_UPDATES = re.compile(
    r"(update|load|reset|sync|set|swap|apply)_(\w+_)?(weight|param)|weights?_(update|sync)$"
    r"|^apply_model$"
)
"""Matches the calls to ranks that write weights: vLLM's own, and those of trainers' extensions."""
_READS = ("has_", "supports_", "get_", "check_")

log = logging.getLogger(__name__)


def is_update(method: object) -> bool:
    """Whether a `collective_rpc` may change the weights. A function could do anything."""
    if not isinstance(method, str):
        return True
    return bool(_UPDATES.search(method)) and not method.startswith(_READS)


class Weights:
    """The fingerprint of the weights that an instance holds now. Pure, but for its log."""

    def __init__(self, model: str) -> None:
        self._fingerprint = Fingerprint.parse(model)
        self.is_named = True
        self._last_name, self._updated = self._fingerprint.revision, False

    @property
    def model(self) -> str:
        return str(self._fingerprint)

    def update(self) -> None:
        """Weights that have changed and have no name yet are equal to no others."""
        self._updated = True
        if self.is_named:
            log.warning(
                "the weights are changing, so no KV will be transferred or stored until they have "
                "a name; give a weight_version to /finish_weight_update or /update_weight_version"
            )
            self._become(f"unnamed-{secrets.token_hex(8)}", is_named=False)

    def name(self, version: str) -> None:
        name, updated, self._updated = quote(version, safe="/:= "), self._updated, False
        if name in ("", "default"):  # vLLM's word for none.
            self._updated = updated
        elif updated and name == self._last_name:
            log.warning(
                "weight_version %r named the weights before this update, so it is not taken; give "
                "a new one, or give it once more if they are the same weights",
                name,
            )
        else:
            log.info("the weights are now named %r", name)
            self._last_name = name
            self._become(name, is_named=True)

    def _become(self, revision: str, is_named: bool) -> None:
        self._fingerprint, self.is_named = self._fingerprint._replace(revision=revision), is_named


class Listener(Protocol):
    def on_weights_update(self) -> None: ...
    def on_weights_name(self, version: str) -> None: ...
    def on_adapter_load(self, lora: Any) -> None: ...


_listeners: dict[object, Listener] = {}
"""By the KV cache manager of their engine, since one process may run several."""


def listen(manager: Any, listener: Listener) -> Callable[[], object]:
    """Tell the listener before each change to that engine's weights. Returns what ends that."""
    _wrap_engine_core()
    _listeners[manager] = listener
    return lambda: _listeners.pop(manager, None)


@cache
def _wrap_engine_core() -> None:
    def collective_rpc(listener: Listener, _: Any, method: object, *a: Any, **k: Any) -> None:
        if is_update(method):
            listener.on_weights_update()

    def set_weight_version(listener: Listener, _: Any, weight_version: str) -> None:
        listener.on_weights_name(str(weight_version))

    def add_lora(listener: Listener, core: Any, lora_request: Any) -> None:
        if lora_request.load_inplace or lora_request.lora_int_id not in core.list_loras():
            listener.on_adapter_load(lora_request)

    for hook in (collective_rpc, set_weight_version, add_lora):
        _call_before(hook)


def _call_before(hook: Callable[..., None]) -> None:
    from vllm.v1.engine.core import EngineCore  # Only the scheduler's process needs it.

    method = getattr(EngineCore, hook.__name__)

    @wraps(method)
    def wrapper(core: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = getattr(core, "scheduler", None)  # It calls its ranks before it has one.
        if listener := _listeners.get(getattr(scheduler, "kv_cache_manager", None)):
            hook(listener, core, *args, **kwargs)
        return method(core, *args, **kwargs)

    setattr(EngineCore, hook.__name__, wrapper)
