"""`kvtransfer plan`: its options and its tables. The work is in `preview/`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import Field

from kvtransfer.errors import IncompatibleLayoutsError
from kvtransfer.settings import Count, Text
from kvtransfer_services.cli.options import Json, Revision
from kvtransfer_services.daemon.logs import escape

if TYPE_CHECKING:
    from kvtransfer_services.preview.summary import RankRead

_SPEC = "key=value,... over tp, pp, dcp, interleave, block, order and dtype."


def plan(
    model: Annotated[Text, "A Hugging Face name, a folder or a config.json."],
    revision: Revision = None,
    source: Annotated[str, Field(alias="from"), f"Prefill's shape: {_SPEC}"] = "",
    destination: Annotated[str, Field(alias="to"), "Decode's shape, written alike."] = "",
    tokens: Annotated[Count, Field(le=1 << 24), "The prompt's length."] = 4096,
    link_speed: Annotated[float, Field(ge=1e-6, le=1e6), "Gbit/s of each rank's link."] = 100,
    allow_lossy: Annotated[bool, "Accept a conversion that loses precision."] = False,
    verify: Annotated[bool, "Run the plan on real tensors, against a reference."] = False,
    as_json: Json = False,
) -> None:
    """Say whether two deployments are compatible, and which rank would read what from whom."""
    from kvtransfer.model.checkpoint import Checkpoint
    from kvtransfer_services.preview.summary import layouts_of, seconds, summarise

    checkpoint = Checkpoint.open(model, revision, weights_id="unread")  # No plan depends on them.
    sides = layouts_of(checkpoint, source, "--from"), layouts_of(checkpoint, destination, "--to")
    try:
        reads = summarise(*sides, tokens, allow_lossy)
    except IncompatibleLayoutsError as error:
        refusal = {"compatible": False, "reason": str(error), "bytes": 0}
        print(json.dumps(refusal) if as_json else escape(f"Not compatible: {error}"))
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


def _show(reads: "Sequence[RankRead]") -> None:
    from rich import box
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Table

    from kvtransfer_services.preview.summary import traffic

    headings = "Decode", "Reads prefill", "Layers", "Heads", "Tokens", "Bytes", "In all"
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    received = traffic(reads, "destination")
    for rank, own in groupby(reads, lambda read: read.destination):
        first = [str(rank), decimal(received[rank])]
        for (_, heads, tokens), group in groupby(own, _likeness):
            alike = list(group)
            layers = sorted({layer for read in alike for layer in read.layers})
            how = " in turn" if layers != alike[0].layers else ""
            cells = _numbers([read.source for read in alike]) + how, *map(_numbers, (layers, heads))
            size = decimal(sum(read.bytes_read for read in alike))
            count = tokens if how else sum(read.tokens for read in alike)
            table.add_row(first[0], *cells, f"{count:,}", size, first[1])
            first = ["", ""]
    senders = Table("Prefill", "Each sends", box=box.SIMPLE_HEAD, show_edge=False)
    sent = traffic(reads, "source")
    for size, ranks in groupby(sorted(sent), lambda rank: decimal(sent[rank])):
        senders.add_row(_numbers(list(ranks)), size)
    Console().print(table, "", senders, "")


def _likeness(read: "RankRead") -> tuple[list[int], list[int], int]:
    """Return what the reads of one row share. Replicas, which take layers in turn, share a row."""
    spread = any(b - a > 1 for a, b in pairwise(read.layers))
    return [] if spread else read.layers, read.heads, read.tokens


def _numbers(numbers: list[int]) -> str:
    """Abbreviate sorted numbers, as in "0-7" or "1, 5, ... 57"."""
    steps = {b - a for a, b in pairwise(numbers)}
    if len(steps) == 1 and steps != {1} and len(numbers) > 3:
        return f"{numbers[0]}, {numbers[1]}, ... {numbers[-1]}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
