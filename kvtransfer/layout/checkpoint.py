"""Find a model by hub name or folder, and read its config without running any of its code."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer.keys import fingerprint

_SAMPLE = 1024
_MAX_HEADER = 100 << 20  # safetensors' own limit


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Mapping[str, Any]
    """The language model's config, taken out of a multimodal one where it is nested."""
    commit: str | None
    """The hub's revision. None for a local folder."""

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Fetches nothing but config.json. A path may name the folder or the file."""
        name = os.fspath(model)
        path, commit = Path(name).expanduser(), None
        if path.is_dir():
            path /= "config.json"
        elif not path.exists():
            from huggingface_hub import hf_hub_download

            with _hub_errors(name):
                path = Path(hf_hub_download(name, "config.json", revision=revision))
            commit = path.parent.name
        return cls(name, path.parent, _text_config(path), commit)

    @property
    def dtype(self) -> str:
        """The dtype that the weights were saved in; like transformers, float32 if none is named."""
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.config, self.commit or f"local-{weights_digest(self.folder)}")

    def download(self, patterns: Sequence[str]) -> Path:
        """The folder, once it holds the matching files of this revision."""
        if self.commit is None:
            return self.folder
        from huggingface_hub import snapshot_download

        with _hub_errors(self.name):
            found = snapshot_download(self.name, revision=self.commit, allow_patterns=[*patterns])
        return Path(found)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors, and its HTTP client's, share no base class.
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise ConfigError(
            f"model {name!r} is not a folder, and could not be fetched from Hugging Face: {cause}"
        ) from error


def _text_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())  # From bytes, json detects a BOM and UTF-16.
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path} must hold a JSON object, not a {type(config).__name__}")
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            inherited = ("model_type", "dtype", "torch_dtype", "quantization_config")
            nested = {k: v for k, v in config[key].items() if v is not None or k not in inherited}
            config = {name: config[name] for name in inherited if name in config} | nested
    if not isinstance(config.get("model_type"), str):
        raise UnsupportedModelError(f"{path} names no model_type, so its architecture is unknown")
    return dict(config)


def weights_digest(folder: Path) -> str:
    """A cheap digest of the weights: their sizes, and a sample from the middle of every tensor."""
    digest = hashlib.sha256()
    paths = sorted(folder.glob("*.safetensors")) or sorted(
        path for path in folder.iterdir() if path.suffix in (".bin", ".gguf", ".pt", ".pth")
    )
    for path in paths:
        try:
            with path.open("rb") as file:
                size = path.stat().st_size
                digest.update(size.to_bytes(8, "little"))
                for offset in _sample_points(file, size, path.suffix):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path} is damaged or incomplete: {error}") from error
    return digest.hexdigest()[:16] if paths else "no-weights"


def _sample_points(file: BinaryIO, size: int, suffix: str) -> Sequence[int]:
    if suffix != ".safetensors":  # A pickle is never opened, so its tensors cannot be found.
        return range(0, size, max(_SAMPLE, size // 4096))
    length = int.from_bytes(file.read(8), "little")
    if length > min(size, _MAX_HEADER):
        raise ValueError("it has no safetensors header; is it a Git LFS pointer?")
    header = json.loads(file.read(length))
    spans = [header[name]["data_offsets"] for name in sorted(header) if name != "__metadata__"]
    return [8 + length + max(start, (start + stop - _SAMPLE) // 2) for start, stop in spans]
