"""Prompts, and the keys that identify their KV: cryptographic hashes, equal in every process."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from kvtransfer.errors import InvalidRequestError

_HELD_BYTES = 1984
"""hashlib gives up Python's lock for 2 KiB or more, and beside a busy thread that costs 5 ms."""


@dataclass(frozen=True)
class Prompt:
    """Tokens, and all else that their KV depends on. Every call also accepts plain tokens."""

    tokens: Sequence[int]
    _: KW_ONLY
    salt: str = ""
    adapter: str = ""
    media: Sequence[str] = ()
    """A hash of each image or clip, since their placeholder tokens are all alike."""

    def __post_init__(self) -> None:
        tokens = self.tokens.tolist() if hasattr(self.tokens, "tolist") else self.tokens
        object.__setattr__(self, "tokens", tuple(tokens))
        object.__setattr__(self, "media", tuple(self.media))

    @classmethod
    def of(cls, prompt: "Prompt | Sequence[int]") -> "Prompt":
        return prompt if isinstance(prompt, Prompt) else cls(prompt)

    def __len__(self) -> int:
        return len(self.tokens)

    def prefix(self, length: int) -> "Prompt":
        return self if length >= len(self) else replace(self, tokens=self.tokens[:length])

    @cached_property
    def digest(self) -> bytes:
        return _digest(self.tokens, _context(self.salt, self.adapter, self.media))


PromptLike = Prompt | Sequence[int]


def digest_of(prompt: PromptLike) -> bytes:
    """Hash a prompt. Plain tokens are not copied first, which would take as long again."""
    if isinstance(prompt, Prompt):
        return prompt.digest
    return _digest(prompt.tolist() if hasattr(prompt, "tolist") else prompt, _NO_CONTEXT)


def _context(*context: object) -> bytes:
    return hashlib.sha256(json.dumps(context).encode()).digest()


_NO_CONTEXT = _context("", "", ())


def _digest(tokens: Sequence[int], context: bytes) -> bytes:
    digest, packed = hashlib.sha256(context), _pack(tokens)
    for start in range(0, len(packed), _HELD_BYTES):
        digest.update(packed[start : start + _HELD_BYTES])
    return digest.digest()


def root_key(model: str, dtype: str, prompt: Prompt) -> bytes:
    """Return the first key of a prompt's chain. It covers everything but the tokens."""
    context = [model, dtype, prompt.salt, prompt.adapter, prompt.media]
    return hashlib.sha256(json.dumps(context).encode()).digest()


def block_keys(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Return a key for each whole block of the tokens after `parent`, a root or a block's key.

    Each hashes the one before it, so equal keys mean equal prefixes, and not just equal blocks.
    """
    packed, width, keys = _pack(tokens), 4 * block_size, []
    for stop in range(width, len(packed) + 1, width):
        parent = hashlib.sha256(parent + packed[stop - width : stop]).digest()
        keys.append(parent)
    return keys


def _pack(tokens: Sequence[int]) -> bytes:
    try:  # An array would take the bytes of a `bytes` as they are.
        return array("I", tokens if isinstance(tokens, list | tuple) else [*tokens]).tobytes()
    except (TypeError, OverflowError):
        raise InvalidRequestError("token ids must be integers from 0 to 2**32 - 1") from None
