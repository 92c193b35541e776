"""What a model caches, read from its config.json, layer by layer. It runs no model's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kvtransfer.errors import UnsupportedModelError
from kvtransfer.model.families.base import FULL, INDEXED, LINEAR, Config, Family, Layer, Part
from kvtransfer.model.families.table import FAMILIES

__all__ = ["Config", "Part", "parts_of", "size_of"]

_MAX_LAYERS = 4096
_OLDER_KINDS = {"attention": FULL, "mamba": LINEAR}
_OLDER_KINDS |= dict.fromkeys(["deepseek_sparse_attention", "qwen_sparse_attention"], INDEXED)


def parts_of(config: Config, dtype: str, *, served: bool = False) -> list[Part]:
    """Return what each layer caches. With `served`, only what an engine keeps of it."""
    parts = []
    with _read(config, dtype, served) as (family, model):
        listed = model.get("layer_types")
        for index in range(_own_layers(model)):
            layer = replace(model, index=index)
            if not listed:
                kind = family.schedule(layer)
            else:
                kind = listed[index] if index < len(listed) else "missing"
            if (cache := family.caches.get(usual := _OLDER_KINDS.get(kind, kind))) is None:
                raise UnsupportedModelError(
                    f"layer {index} of this {config['model_type']} model has type {kind!r}, "
                    "whose cache cannot be derived; declare it with KVLayout.from_parts"
                )
            parts += cache(replace(layer, kind=usual))
    if not parts:
        raise UnsupportedModelError(f"this {config['model_type']} model has no cache of its own")
    return parts


def size_of(config: Config) -> tuple[int, int | None]:
    """Return what ranks share out: the layers, and the query heads if the config names them."""
    with _read(config, "float32", False) as (_, model):
        heads = model.get("num_attention_heads")
        return _own_layers(model), heads if type(heads) is int else None


def _own_layers(model: Layer) -> int:
    """The last layers of some models attend to an earlier layer's cache, and keep none."""
    layers, shared = model["num_hidden_layers"], model.get("num_kv_shared_layers") or 0
    if not 0 <= shared <= layers <= _MAX_LAYERS:
        raise ValueError(
            f"it has {layers:,} layers, of which {shared:,} share KV; the most is {_MAX_LAYERS:,}"
        )
    return int(layers - shared)


@contextmanager
def _read(config: Config, dtype: str, served: bool) -> Iterator[tuple[Family, Layer]]:
    """Give a config's family, and the config in the usual fields. Report a malformed field."""
    try:
        if thinker := config.get("thinker_config"):  # A model that speaks nests its text twice.
            config = {**config, **thinker["text_config"]}
        name = config["model_type"]
        if (family := FAMILIES.get(name) or FAMILIES.get(f"{name}_text")) is None:
            raise UnsupportedModelError(
                f"the cache of architecture {name!r} cannot be derived from its config.json; "
                "docs/layouts.md lists those that can, and KVLayout.from_parts declares any other"
            )
        defaults = {**family.defaults, **(family.served_defaults if served else {})}
        model = Layer({**defaults, **config}, dtype, served)
        yield family, model.having(**family.rename(model))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"config.json of this {config['model_type']} model has a malformed field: {error}"
        ) from error
