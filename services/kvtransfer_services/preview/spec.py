"""A deployment's shape in one word, such as `tp=8,dcp=8,block=64`."""

from kvtransfer.errors import ConfigError, UnsupportedModelError
from kvtransfer.layout import Checkpoint, KVLayout, Sharding

_DEFAULTS = {
    "tp": "1",
    "pp": "1",
    "dcp": "1",
    "interleave": "1",
    "block": "16",
    "order": "nhd",
    "dtype": "auto",
}
_MOST_RANKS = 1024


def layouts_of(checkpoint: Checkpoint, spec: str, flag: str) -> list[KVLayout]:
    """The layout of each rank. `pp` is a number of stages, or their layers, as in `pp=20+21+20`."""
    try:
        values = _DEFAULTS | _pairs(spec)
        tp, dcp, interleave, block = (
            _number(key, values[key]) for key in ("tp", "dcp", "interleave", "block")
        )
        stages = tuple(_number("pp", size) for size in values["pp"].split("+"))
        sharding = Sharding(
            tp=tp, pp=stages if len(stages) > 1 else stages[0], dcp=dcp, interleave=interleave
        )
        if sharding.ranks > _MOST_RANKS:
            raise ConfigError(f"it has {sharding.ranks} ranks, and the limit is {_MOST_RANKS}")
        return [
            KVLayout.from_model(
                checkpoint,
                dtype=None if values["dtype"] == "auto" else values["dtype"],
                block_size=block,
                order=values["order"],
                sharding=sharding,
                rank=rank,
            )
            for rank in range(sharding.ranks)
        ]
    except UnsupportedModelError:
        raise
    except ConfigError as error:
        raise ConfigError(f"{flag} {spec}: {error}") from None


def _pairs(spec: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in filter(str.strip, spec.lower().split(",")):
        key, equals, value = (text.strip() for text in item.partition("="))
        if not (equals and value) or key not in _DEFAULTS:
            raise ConfigError(f"{item!r} is not key=value with a key from {', '.join(_DEFAULTS)}")
        if key in pairs:
            raise ConfigError(f"{key} is given twice")
        pairs[key] = value
    return pairs


def _number(key: str, text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 9 or not int(text):
        raise ConfigError(f"{key} is {text}; it must be a whole number, 1 or more")
    return int(text)
