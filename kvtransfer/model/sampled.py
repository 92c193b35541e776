"""Prints the sampled revision of a model's or an adapter's folder.

The first release keyed stored KV by it. Nothing serves under it now unless it is given as an id,
since a sample misses most changes.

    python -m kvtransfer.model.sampled FOLDER
"""

import hashlib
import json
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from kvtransfer.errors import ConfigError

_SAMPLE = 1024
_MAX_HEADER = 100 << 20  # safetensors' own limit


def sampled_revision(folder: Path) -> str:
    if (adapter := folder / "adapter_config.json").exists() and not (
        folder / "config.json"
    ).exists():
        return f"{hashlib.sha256(adapter.read_bytes()).hexdigest()[:16]}-{_sample(folder)}"
    return f"local-{_sample(folder)}"


def _sample(folder: Path) -> str:
    """A digest of the files' sizes, and of a sample from the middle of every tensor."""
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


if __name__ == "__main__":
    parser = ArgumentParser("python -m kvtransfer.model.sampled")
    parser.add_argument("folder", type=Path, help="a model's or an adapter's")
    try:
        sys.stdout.write(sampled_revision(parser.parse_args().folder) + "\n")
    except (ConfigError, OSError) as error:
        parser.error(str(error))
