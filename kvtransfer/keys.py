"""What identifies KV. Keys are cryptographic hashes, equal in every process."""

import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kvtransfer.errors import InvalidRequestError

# Config fields that say how a checkpoint was saved or is run, and not what it computes.
_INCIDENTAL = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class Prompt:
    """Tokens, and all else that their KV depends on. Plain tokens do wherever one is taken."""

    tokens: Sequence[int]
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

    @cached_property
    def digest(self) -> bytes:
        try:
            packed = struct.Struct(f"<{len(self)}I").pack(*self.tokens)
        except struct.error:
            raise InvalidRequestError("token ids must be integers from 0 to 2**32 - 1") from None
        context = json.dumps([self.salt, self.adapter, self.media]).encode()
        return hashlib.sha256(hashlib.sha256(context).digest() + packed).digest()


def fingerprint(config: Mapping[str, object], revision: str) -> str:
    """Name a model as `type/config-hash@revision`, so that a mismatch shows what differs."""
    kept = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()
    return f"{config.get('model_type')}/{digest[:16]}@{revision}"
