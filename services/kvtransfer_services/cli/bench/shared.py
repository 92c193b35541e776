"""What the benchmarks' commands have in common."""

import json
from collections.abc import Mapping
from typing import Annotated

import typer

from kvtransfer.errors import ConfigError, TransportUnavailableError

Repeats = Annotated[int, typer.Option(min=1, help="Timed runs.")]


def print_figures(figures: Mapping[str, str | float], as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}} ", f"{value:,.3f}" if isinstance(value, float) else value)


def load_peers(names: list[str], tcp: bool) -> None:
    from kvtransfer_services.bench.transfer.baselines import PEERS, tune

    tune(tcp)
    try:
        for name in names:
            PEERS[name].load()
    except TransportUnavailableError as error:
        raise ConfigError(f"--peers cannot run: {error}") from None
