"""The terms in which an architecture is described: parts, layers and families."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from kvtransfer.errors import UnsupportedModelError

Config = Mapping[str, Any]

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, INDEXED = "linear_attention", "indexed_attention"
"""Kinds of layer, as transformers names them."""


@dataclass(frozen=True)
class Part:
    """What one layer caches of one kind, per token and over all ranks."""

    layer: int
    name: str
    heads: int
    channels: int
    dtype: str
    _: KW_ONLY
    window: int | None = None
    state: bool = False
    """Recurrent state: cached once per sequence instead of once per token."""
    side: str = ""
    """Names a side cache: a tensor per layer, whose blocks hold its parts one after another."""
    chunk: int | None = None
    """Chunked attention: a token attends only within its own chunk of this many tokens."""
    compression: int = 1
    """The tokens that one cached row sums up."""


@dataclass(frozen=True)
class Layer:
    """One layer's view of a config. `layer[name]` is a size that the config must give."""

    config: Config
    dtype: str
    """The dtype of attention's cache."""
    served: bool
    """Whether to keep only what an engine keeps."""
    index: int = 0
    kind: str = FULL

    def __getitem__(self, name: str) -> int:
        value = self.config.get(name)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not 1 <= value <= 1 << 24:
            raise UnsupportedModelError(
                f"config.json of this {self.config['model_type']} model has {name} = {value!r}; "
                "it must be a positive integer"
            )
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self.config.get(name, default)

    def first(self, *names: str) -> int:
        """Return the size in the first of these fields that is set."""
        return self[next((name for name in names if self.get(name) is not None), names[-1])]

    def having(self, **fields: object) -> "Layer":
        return replace(self, config={**self.config, **fields})


Cache = Callable[[Layer], list[Part]]
"""Returns what a layer caches."""
Schedule = Callable[[Layer], str]
"""Returns a layer's kind."""


@dataclass(frozen=True)
class Family:
    """How an architecture's config says what each layer caches."""

    caches: Mapping[str, Cache]
    """By kind of layer. A layer of any other kind is refused."""
    schedule: Schedule
    """Gives the kinds where the config does not list them."""
    defaults: Config = field(default_factory=dict)
    """What the architecture means by a missing field."""
    rename: Callable[[Layer], Config] = lambda model: {}
    """Returns the usual fields, for an architecture that has names or rules of its own."""
    served_defaults: Config = field(default_factory=dict)
    """Defaults that only a served layout takes, since a default layout never changes."""
