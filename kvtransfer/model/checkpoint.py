"""Find a model by hub name or folder, and read its config without running any of its code."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer.model.fingerprint import Fingerprint, check_weights_id, digest, fields_of
from kvtransfer.model.mistral import from_mistral
from kvtransfer.model.weights import hash_weights, stamp_weights

CONFIGS = ("config.json", "params.json")
"""The names of a config, in Hugging Face's format and in Mistral's."""
_MAX_JSON = 64 << 20
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder or hub snapshot, with its config."""

    name: str
    folder: Path
    config: Mapping[str, Any]
    """The language model's config, taken out of a multimodal one where it is nested."""
    commit: str | None
    """The hub's revision. None for a local folder."""
    weights_id: str | None = None
    """The operator's name for the weights, which takes the place of the revision."""
    outer_config: Mapping[str, Any] = field(default_factory=dict)
    """The rest of a multimodal config, such as its vision tower's."""

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        weights_id: str | None = None,
    ) -> "Checkpoint":
        """Find a model, and fetch only its config. A path may name the folder or the file.

        As in vLLM, a path ignores `revision`. Without a config.json, Mistral's params.json counts.
        """
        check_weights_id(weights_id, "weights_id")
        name = os.fspath(model)
        path, commit = Path(name).expanduser(), None
        if not path.exists():
            path = _fetch_config(name, revision)
            commit = path.parent.name
        elif path.is_dir():
            found = chain(*map(path.glob, (*CONFIGS, "*.gguf")))
            path = next(found, path / CONFIGS[0])
        if path.suffix.lower() == ".gguf":
            raise UnsupportedModelError(
                f"{path} is in the GGUF format, which is not supported; name a checkpoint in "
                "Hugging Face's format or Mistral's"
            )
        whole = read_json(path)
        whole = from_mistral(whole) if path.name == CONFIGS[1] else whole
        outer = {key: value for key, value in whole.items() if key not in _TEXT_CONFIGS}
        config = _text_config(whole, path)
        return cls(name, path.parent, config, commit, weights_id, {} if outer == whole else outer)

    @property
    def dtype(self) -> str:
        """The dtype that the weights were saved in; like transformers, float32 if none is named."""
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")

    @cached_property
    def fingerprint(self) -> str:
        """The model's identity. It hashes a folder's weights, unless they have an id."""
        revision = self.weights_id or self.commit or f"local-{self._hash() or 'no-weights'}"
        return str(Fingerprint.of(self.config, revision))

    def _hash(self) -> str | None:
        """Hash the weights and, as a commit would, the config of any other towers."""
        weights, outer = hash_weights(self.folder), fields_of(self.outer_config)
        return f"{weights}-{digest(outer)}" if weights and outer else weights

    def download(self, patterns: Sequence[str]) -> Path:
        """Return the folder, once it holds the matching files of this revision."""
        return _download(self.name, self.commit, patterns) if self.commit else self.folder


def loaded_files(folder: Path, *, weights: bool) -> list[Path]:
    """Return a folder's configs, and if asked its weights."""
    paths = [folder / name for name in stamp_weights(folder)] if weights else []
    return [*paths, *(each for name in CONFIGS for each in folder.glob(name))]


def find_folder(
    name: str, revision: str | None, patterns: Sequence[str]
) -> tuple[Path, str | None]:
    """Return a folder as it is, or a hub name's matching files and commit. It reads no config."""
    if (folder := Path(name).expanduser()).exists():
        return folder, None
    folder = _download(name, revision, patterns)
    return folder, folder.name


def _fetch_config(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    with _hub_errors(name, revision):
        try:
            return Path(hf_hub_download(name, CONFIGS[0], revision=revision))
        except errors.EntryNotFoundError:
            with suppress(errors.EntryNotFoundError):  # The first name is the one to complain of.
                return Path(hf_hub_download(name, CONFIGS[1], revision=revision))
            raise


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(name, revision):
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors, and its HTTP client's, share no base class.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        at = f" at revision {revision!r}" if revision else ""
        raise ConfigError(
            f"model {name!r} is not a folder, and could not be fetched from Hugging Face{at}: "
            f"{cause}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON:
            raise ConfigError(f"{path} has more than {_MAX_JSON >> 20} MiB, so it is no config")
        config = json.loads(path.read_bytes())  # From bytes, json detects a BOM and UTF-16.
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(config).__name__}")
    return config


def _text_config(config: dict[str, Any], path: Path) -> dict[str, Any]:
    for key in _TEXT_CONFIGS:
        if isinstance(config.get(key), dict):
            inherited = ("model_type", "dtype", "torch_dtype", "quantization_config")
            nested = {k: v for k, v in config[key].items() if v is not None or k not in inherited}
            config = {name: config[name] for name in inherited if name in config} | nested
    if not isinstance(config.get("model_type"), str):
        raise UnsupportedModelError(f"{path} names no model_type, so its architecture is unknown")
    return dict(config)
