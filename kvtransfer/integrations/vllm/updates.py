"""Follows vLLM's weights as they are updated in place.

vLLM tells a connector nothing of an update. Every one passes through its engine core, on the
scheduler's thread and between steps, so we wrap three methods of that class.
"""

import logging
import re
import secrets
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Protocol
from urllib.parse import quote

from kvtransfer.model.fingerprint import Fingerprint

_UPDATES = re.compile("weight|param|model(?!_len)")
"""Matches the calls to ranks that may write weights: vLLM's own, and trainers' extensions'."""
_READS = ("has_", "supports_", "get_", "check_", "compute_", "save_", "init_", "shutdown_")
_NO_VERSION = ("", "default")
"""vLLM's words for weights that have none."""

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
        if updated and name == self._last_name:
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
    """Tell the listener of each change to that engine's weights. Returns what ends that."""
    _wrap_engine_core()
    _listeners[manager] = listener
    return lambda: _listeners.pop(manager, None)


_Call = Callable[[], Any]


@cache
def _wrap_engine_core() -> None:
    def collective_rpc(
        listener: Listener, call: _Call, _: Any, method: object, *a: Any, **k: Any
    ) -> Any:
        if is_update(method):  # Before the call, since one that fails may have written some.
            listener.on_weights_update()
        return call()

    def set_weight_version(listener: Listener, call: _Call, _: Any, weight_version: str) -> Any:
        if weight_version not in _NO_VERSION:
            listener.on_weights_name(str(weight_version))
        return call()

    def add_lora(listener: Listener, call: _Call, core: Any, lora_request: Any) -> Any:
        reads = lora_request.load_inplace or lora_request.lora_int_id not in core.list_loras()
        added = call()  # If it fails, the ranks keep the older weights.
        if reads:
            listener.on_adapter_load(lora_request)
        return added

    for hook in (collective_rpc, set_weight_version, add_lora):
        _wrap(hook)


def _wrap(hook: Callable[..., Any]) -> None:
    """The hook takes the place of the method of its name, and is given the call to make."""
    from vllm.v1.engine.core import EngineCore  # Only the scheduler's process needs it.

    method = getattr(EngineCore, hook.__name__)

    @wraps(method)
    def wrapper(core: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, core, *args, **kwargs)
        scheduler = getattr(core, "scheduler", None)  # It calls its ranks before it has one.
        listener = _listeners.get(getattr(scheduler, "kv_cache_manager", None))
        return hook(listener, call, core, *args, **kwargs) if listener else call()

    setattr(EngineCore, hook.__name__, wrapper)
