"""The contract of a backend's client."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Protocol

from kvtransfer.errors import ConfigError

TIMEOUT = 4.0
"""The timeout of one call, in seconds."""


class Backend(Protocol):
    """A key-value store's client. It connects on first use. A call may block or raise anything.

    A name has only letters, digits, "_", "%" and "/", so no pattern needs to escape one.
    """

    def has(self, names: Sequence[str], touch: bool = False) -> list[bool]:
        """Return which are there. With `touch`, those become the most recently used."""

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, pieces: Sequence[bytes | memoryview], replace: bool = False) -> None:
        """Store the joined pieces. Without `replace`, a value that is there already may stay."""

    def delete(self, names: Sequence[str]) -> None: ...

    def delete_under(self, prefix: str) -> None:
        """Delete every value whose name begins with the prefix."""

    def sizes_under(self, prefix: str) -> dict[str, int] | None:
        """Return the sizes of those values by name, or None if the backend cannot list them."""

    def check_health(self) -> None:
        """Raise unless all of the backend answers."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"--backend cannot load {module} ({error}); install kvtransfer's `{extra}` extra"
        ) from None
