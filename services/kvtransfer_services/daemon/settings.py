"""What the daemons' settings have in common."""

import math

from kvtransfer.errors import ConfigError

SHUTDOWN_TIMEOUT = 25.0
"""Within the 30 s that Kubernetes gives a pod by default."""
LAST_PORT = 65_535
_DAY = 86_400


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_range(
    settings: object, *names: str, least: float, most: float = math.inf, unit: str = ""
) -> None:
    """A setting that is None is left open, and passes."""
    for name in names:
        if (value := getattr(settings, name)) is not None and not least <= value <= most:
            rule = f"from {least} to {most}{unit}" if most < math.inf else f"{least} or more"
            raise ConfigError(f"{flag(name)} is {value}; it must be {rule}")


def check_seconds(settings: object, *names: str, least: float = 0.001) -> None:
    check_range(settings, *names, least=least, most=_DAY, unit=" seconds")
