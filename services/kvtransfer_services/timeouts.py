"""What the daemons' settings in seconds have in common."""

from kvtransfer.errors import ConfigError

SHUTDOWN_TIMEOUT = 25.0
"""Within the 30 s that Kubernetes gives a pod by default."""
_DAY = 86_400


def check_seconds(settings: object, *names: str, least: float = 0.001) -> None:
    for name in names:
        if not least <= (seconds := getattr(settings, name)) <= _DAY:
            flag = f"--{name.replace('_', '-')}"
            raise ConfigError(f"{flag} is {seconds}; it must be from {least:g} to {_DAY} seconds")
