"""A model's fingerprint, and how two of them differ. Pure.

    llama/3f6c1d0a9b7e2c44@12fd25f7...+vllm-91c0aa3e+drafter-5be0c2d417a9f3e1
    the config             the revision: which weights, then tags: what the engine adds

KV moves only between equal fingerprints. conventions.py says what the tags stand for.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple, Self

from kvtransfer.errors import ConfigError, ModelMismatchError

DRAFTER = "drafter"
"""The name of the tag, and of the field, for a speculative model whose KV moves."""
UNSET = "not set"
_INCIDENTAL = {"_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache"}
"""Config fields that say how a checkpoint was saved or is run, and not what it computes."""
_MAX_ID, _MAX_VALUE, _MAX_NESTED, _MAX_NAMED = 128, 120, 100, 4

Fields = Mapping[str, str]
"""What a fingerprint covers, as JSON text by name, so that a refusal can say what differs."""


class Fingerprint(NamedTuple):
    """The three parts of a fingerprint. `str` joins them."""

    config: str
    revision: str
    tags: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Mapping[str, object], revision: str) -> Self:
        kept = {key: value for key, value in config.items() if key not in _INCIDENTAL}
        return cls(f"{config.get('model_type')}/{digest(kept)}", revision)

    @classmethod
    def parse(cls, text: str) -> Self:
        config, _, rest = text.partition("@")
        revision, *tags = rest.split("+")
        return cls(config, revision, tuple(tags))

    def __str__(self) -> str:
        return "+".join([f"{self.config}@{self.revision}", *self.tags])


def digest(value: object) -> str:
    """Hash a JSON value to 16 hex digits."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def check_weights_id(name: str | None, option: str) -> None:
    if name is None:
        return
    if not (name.strip() and name.isprintable() and len(name) <= _MAX_ID):
        raise ConfigError(f"{option} must be 1 to {_MAX_ID} printable characters")
    if "+" in name or "@" in name:
        raise ConfigError(
            f"{option} is {name!r}, and may have no + or @; of a fingerprint, give only the "
            "revision, which is after the @ and before any +"
        )


def fields_of(config: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    """Flatten a config to dotted names. A long value is cut, and ends in a hash of the whole."""
    fields: dict[str, str] = {}
    for key, value in config.items():
        if key in _INCIDENTAL:
            continue
        if isinstance(value, dict) and 0 < len(value) <= _MAX_NESTED and prefix.count(".") < 2:
            fields |= fields_of(value, f"{prefix}{key}.")
        else:
            text = json.dumps(value, sort_keys=True, default=str)
            cut = text if len(text) <= _MAX_VALUE else f"{text[:80]}... ({digest(value)})"
            fields[f"{prefix}{key}"] = cut
    return fields


class Side(NamedTuple):
    """One of two models that are compared. `where` follows a value, as in "at the source"."""

    where: str
    model: str
    fields: Fields | None = None


def difference(first: Side, second: Side) -> str:
    """Say which parts of two fingerprints differ, and which fields if both sides give theirs."""
    one, other = Fingerprint.parse(first.model), Fingerprint.parse(second.model)
    drafters = [tag.startswith(DRAFTER) for tag in {*one.tags} ^ {*other.tags} if "=" not in tag]
    parts = {
        "the weights differ": one.revision != other.revision,
        "the config differs": one.config != other.config,
        "the engine or its settings differ": not all(drafters),
        "the drafter differs": any(drafters),
    }
    said = [part for part, differs in parts.items() if differs]
    whole = " and ".join([*said, *_convention_differences(first, second)])
    return ": ".join(filter(None, [whole, _field_differences(first, second)]))


def _convention_differences(first: Side, second: Side) -> list[str]:
    ones, others = (
        dict(tag.split("=", 1) for tag in Fingerprint.parse(side.model).tags if "=" in tag)
        for side in (first, second)
    )
    return [
        f"the convention {name} is {ones.get(name, 'standard')} {first.where} "
        f"and {others.get(name, 'standard')} {second.where}"
        for name in sorted({name for name, _ in ones.items() ^ others.items()})
    ]


def _field_differences(first: Side, second: Side) -> str:
    if not ((ones := first.fields) and (others := second.fields)):
        return ""
    names = sorted({name for name, _ in ones.items() ^ others.items()})
    shown = [
        f"{name} is {ones.get(name, UNSET)} {first.where} "
        f"and {others.get(name, UNSET)} {second.where}"
        for name in names[:_MAX_NAMED]
    ]
    more = [f"{len(names) - _MAX_NAMED} more differ"] * (len(names) > _MAX_NAMED)
    return "; ".join(shown + more).encode("unicode_escape").decode()  # A peer wrote some of it.


def mismatch(
    source: str,
    destination: str,
    source_fields: Fields | None = None,
    destination_fields: Fields | None = None,
) -> ModelMismatchError:
    why = difference(
        Side("at the source", source, source_fields),
        Side("at the destination", destination, destination_fields),
    )
    because = f": {why}" if "@" in source + destination else ""  # A user's own name has no parts.
    return ModelMismatchError(
        f"the KV is of model {source!r}, not {destination!r}{because}; "
        "load the same checkpoint on both sides"
    )
