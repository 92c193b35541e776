"""What the benchmarks' commands have in common."""

import json
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from kvtransfer.errors import ConfigError, TransportUnavailableError
from kvtransfer.settings import Count

Repeats = Annotated[Count, Field(le=1 << 20), "Timed runs."]


def print_figures(figures: Mapping[str, str | float], as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}} ", f"{value:,.3f}" if isinstance(value, float) else value)


def load_peers(names: list[str], tcp: bool) -> None:
    """Import the libraries that a benchmark compares ours with."""
    from kvtransfer_services.bench.transfer.baselines import PEERS, tune

    tune(tcp)
    try:
        for name in names:
            PEERS[name].load()
    except TransportUnavailableError as error:
        raise ConfigError(f"--peers cannot run: {error}") from None
