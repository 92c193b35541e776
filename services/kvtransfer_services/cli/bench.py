"""`kvtransfer bench`."""

import json
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from kvtransfer.errors import CorruptDataError

app = typer.Typer(help="Measure speed against a limit in the same run.", no_args_is_help=True)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


@app.command()
def transfer(
    shape: Annotated[str, typer.Option(help="mla64, mla16, gqa, reshard, short or dcp.")] = "mla64",
    transport: Annotated[str, typer.Option(help="auto, local or zmq.")] = "auto",
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where both pools are.")] = "cpu",
    threads: Annotated[int, typer.Option(min=1, help="For our copy and for the limit's.")] = 2,
    repeats: Annotated[int, typer.Option(min=1, help="Timed pulls.")] = 15,
    as_json: Json = False,
) -> None:
    """Move one request's KV between two processes, and verify every byte."""
    from kvtransfer_services.bench.transfer import measure

    result = measure(shape, transport, device, threads, repeats)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        where = f"{threads} threads" if device == "cpu" else result.device
        print(f"{shape}: {result.bytes:,} bytes over {result.transport}, {where}")
        print(f"  pull, confirmed  {result.median_ms:9.3f} ms {result.gb_per_s:8.1f} GB/s")
        print(f"  contiguous copy  {result.limit_ms:9.3f} ms {result.limit_gb_per_s:8.1f} GB/s")
        if result.kernel_ms and result.limit_kernel_ms:
            share = result.limit_kernel_ms / result.kernel_ms
            print(f"  kernel alone     {result.kernel_ms:9.3f} ms, {share:.2f} of the copy's speed")
        checked = "every byte verified" if result.verified else "NOT VERIFIED"
        print(f"  {result.of_limit:.2f} of the limit; median of {repeats}; {checked}")
    if not result.verified:
        raise CorruptDataError("the destination does not hold exactly the source's bytes")
