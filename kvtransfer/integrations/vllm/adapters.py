"""Names each LoRA adapter by its contents, since a store outlives a retraining in place."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from kvtransfer.errors import ConfigError
from kvtransfer.model.fingerprint import digest
from kvtransfer.model.weights import hash_weights, stamp_weights

_CONFIG = "adapter_config.json"

log = logging.getLogger(__name__)


@dataclass
class _Adapter:
    files: object
    """Their stamps and the config, when it was last looked at."""
    revision: str | None
    """None if the ranks may hold other weights than the files do, or those cannot be read."""


class Adapters:
    """`vouched` gives revisions by adapter name, each for the first files seen under that name."""

    def __init__(self, vouched: Mapping[str, str]) -> None:
        self._vouched = dict(vouched)
        # vLLM's prefix cache tells adapters apart by name and path, and its ranks by number.
        self._known: dict[tuple[str, str], _Adapter] = {}
        self._numbers: dict[int, tuple[str, str]] = {}

    def name(self, lora: Any) -> str | None:
        """What a prompt's key has of its adapter. None keeps the request's KV on this instance."""
        if lora is None:
            return ""
        key, files = (lora.lora_name, lora.lora_path), _files(lora)
        if key not in self._known:
            self._known[key] = _Adapter(files, self._revision(lora))
        adapter = self._known[key]
        if adapter.revision and (
            self._numbers.setdefault(lora.lora_int_id, key) != key
            or (files != adapter.files and self._revision(lora) != adapter.revision)
        ):
            log.warning("adapter %r has changed, so its KV stays here until it is reloaded", key[0])
            adapter.revision = None
        adapter.files = files
        return adapter.revision and f"{lora.lora_name}@{adapter.revision}"

    def on_load(self, lora: Any) -> bool:
        """The ranks have just read it. Returns whether cached KV may be of its older weights."""
        key = self._numbers[lora.lora_int_id] = lora.lora_name, lora.lora_path
        if stale := key in self._known and not (self.name(lora) and self._known[key].files):
            del self._known[key]
        self.name(lora)
        return stale

    def _revision(self, lora: Any) -> str | None:
        if vouched := self._vouched.pop(lora.lora_name, None):
            return vouched
        with suppress(OSError, ValueError, ConfigError):
            if weights := hash_weights(folder := _folder(lora)):
                return f"{digest((folder / _CONFIG).read_text('latin-1'))}-{weights}"
        log.warning(
            "the scheduler cannot read adapter %r, so its KV stays here; mount its folder, or name "
            'its weights in the option "adapter_ids"',
            lora.lora_name,
        )
        return None


def _folder(lora: Any) -> Path:
    """The path itself, or where the hub's client keeps that name."""
    if (path := Path(lora.lora_path).expanduser()).exists() or path.is_absolute():
        return path
    cached = try_to_load_from_cache(lora.lora_path, _CONFIG)
    return Path(cached).parent if isinstance(cached, str) else path


def _files(lora: Any) -> object:
    with suppress(OSError, ValueError, ConfigError):
        return stamp_weights(folder := _folder(lora)), (folder / _CONFIG).read_bytes()
    return None
