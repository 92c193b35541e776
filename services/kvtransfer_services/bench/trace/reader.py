"""Reads a trace in Mooncake's format: a JSON object for each request."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kvtransfer.errors import ConfigError

_GZIP = b"\x1f\x8b"
# Lines, an array and indented objects differ only in what stands between the objects.
_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x1a]*")


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


_Whole = Annotated[int, BeforeValidator(_number)]


class Arrival(BaseModel):
    """One request of a trace."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    timestamp: Annotated[float, BeforeValidator(_number)]
    """In milliseconds."""
    input_length: Annotated[_Whole, Field(ge=1, lt=1 << 32)]
    output_length: Annotated[_Whole, Field(ge=0, lt=1 << 32)]
    hash_ids: list[_Whole]
    """One for each block of the prompt. The last block may be partial, or left out if it is."""


def read_trace(path: Path, block_size: int) -> list[Arrival]:
    """Read a trace's requests, in order of time."""
    arrivals = []
    for line, fields in _objects(path):
        try:
            arrival = Arrival.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"])) or "the request"
            found = "" if problem["type"] == "missing" else f" is {problem['input']!r:.40}"
            raise ConfigError(
                f"{path}, line {line}: {name}{found}: {problem['msg']}; a request is a JSON "
                f"object with {', '.join(Arrival.model_fields)}"
            ) from None
        if abs(len(arrival.hash_ids) * block_size - arrival.input_length) >= block_size:
            raise ConfigError(
                f"{path}, line {line}: {len(arrival.hash_ids)} hash_ids of {block_size} tokens do "
                f"not make an input_length of {arrival.input_length}; set --hash-tokens"
            )
        arrivals.append(arrival)
    if not arrivals:
        raise ConfigError(f"{path} holds no request")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value, with the line on which it starts."""
    text, decoder, line, start, end = _text(path), json.JSONDecoder(), 1, 0, 0
    while (between := _BETWEEN.match(text, end)) and between.end() < len(text):
        line, start = line + text.count("\n", start, between.end()), between.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, line {line}: not valid JSON: {error}") from None
        yield line, value


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {path}: {cause}") from error
    # The fields that we read are ASCII, so the encoding of any other does not matter.
    return data.decode(json.detect_encoding(data), errors="replace")
