"""`kvtransfer plan`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvtransfer.errors import ConfigError, IncompatibleLayoutsError
from kvtransfer_services.cli.bench import Json

if TYPE_CHECKING:
    from kvtransfer_services.preview.survey import Read

_SPEC = "key=value,... over tp, pp, dcp, interleave, block, order and dtype."


def plan(
    model: Annotated[str, typer.Option(help="A Hugging Face name, a folder or a config.json.")],
    source: Annotated[str, typer.Option("--from", metavar="SPEC", help=f"Prefill: {_SPEC}")] = "",
    destination: Annotated[str, typer.Option("--to", metavar="SPEC", help="Decode, alike.")] = "",
    tokens: Annotated[int, typer.Option(min=1, max=1 << 24, help="The prompt's length.")] = 4096,
    link_speed: Annotated[float, typer.Option(help="Gbit/s of each rank's link.")] = 100,
    allow_lossy: Annotated[
        bool, typer.Option("--allow-lossy", help="Accept a conversion that loses precision.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run the plan on real tensors, against a reference.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether two deployments are compatible, and which rank would read what from whom."""
    from kvtransfer.layout import Checkpoint
    from kvtransfer_services.preview.spec import layouts_of
    from kvtransfer_services.preview.survey import seconds, survey

    if not 0 < link_speed < float("inf"):
        raise ConfigError(f"--link-speed is {link_speed}; it must be above 0")
    checkpoint = Checkpoint.open(model)
    sides = layouts_of(checkpoint, source, "--from"), layouts_of(checkpoint, destination, "--to")
    try:
        reads = survey(*sides, tokens, allow_lossy)
    except IncompatibleLayoutsError as error:
        refusal = {"compatible": False, "reason": str(error), "bytes": 0}
        print(json.dumps(refusal) if as_json else f"Not compatible: {error}")
        raise typer.Exit(1) from None
    report: dict[str, Any] = {
        "compatible": True,
        "bytes": sum(read.bytes for read in reads),
        "bytes_read": sum(read.bytes_read for read in reads),
        "seconds": seconds(reads, link_speed),
    }
    if not as_json:
        _show(reads)
        print(f"Compatible. {tokens:,} tokens make {report['bytes']:,} bytes at the destination.")
        print(
            f"At {link_speed:g} Gbit/s for each rank, that takes {report['seconds'] * 1e3:,.2f} ms."
        )
    if verify:
        from kvtransfer_services.preview.verify import verify as run

        report["verified"] = run(*sides, tokens, allow_lossy)
    if as_json:
        print(json.dumps(report | {"reads": [asdict(read) for read in reads]}))
    elif verify:
        print("Verified, byte for byte." if report["verified"] else "NOT VERIFIED: bytes differ.")
    raise typer.Exit(0 if report.get("verified", True) else 1)


def _show(reads: "Sequence[Read]") -> None:
    from rich import box
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Table

    from kvtransfer_services.preview.survey import traffic

    headings = "Decode rank", "Prefill ranks", "Layers", "Heads", "Tokens", "From each", "In all"
    table, received = Table(*headings, box=box.SIMPLE_HEAD), traffic(reads, "destination")
    for rank, own in groupby(reads, lambda read: read.destination):
        first = [str(rank), decimal(received[rank])]
        for alike, group in groupby(own, lambda r: (r.layers, r.heads, r.tokens, r.bytes_read)):
            layers, heads, tokens, size = alike
            cells = _numbers([read.source for read in group]), _numbers(layers), _numbers(heads)
            table.add_row(first[0], *cells, f"{tokens:,}", decimal(size), first[1])
            first = ["", ""]
    senders = Table("Prefill ranks", "Each sends", box=box.SIMPLE_HEAD)
    for size, ranks in groupby(sorted(traffic(reads, "source").items()), lambda item: item[1]):
        senders.add_row(_numbers([rank for rank, _ in ranks]), decimal(size))
    Console().print(table, senders)


def _numbers(numbers: list[int]) -> str:
    """Such as "0-7", or "1, 5, ... 57"."""
    steps = {b - a for a, b in pairwise(numbers)}
    if len(steps) == 1 and steps != {1} and len(numbers) > 3:
        return f"{numbers[0]}, {numbers[1]}, ... {numbers[-1]}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
