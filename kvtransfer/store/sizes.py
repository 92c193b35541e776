"""Numbers of bytes, as people write them."""

import re

from kvtransfer.errors import ConfigError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?")


def parse_size(name: str, text: str, least: int = 1) -> int:
    """Such as "4GiB", Kubernetes' "4Gi", the decimal "500MB", or a plain number."""
    if match := _SIZE.fullmatch(text.strip().lower()):
        unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
        if (size := int(float(match[1]) * unit)) >= least:
            return size
    raise ConfigError(f"{name} is {text}; write a size such as 4GiB or 500MB")
