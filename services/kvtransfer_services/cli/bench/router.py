"""`kvtransfer bench router`."""

import json
from typing import Annotated, Literal

import typer

from kvtransfer_services.cli.options import DEMO_MODEL, Json

_COUNTS = {"latency": 1000, "streams": 1000, "decision": 256, "memory": 100_000}


def router(
    work: Annotated[
        Literal["latency", "streams", "decision", "memory"], typer.Argument(help="What to measure.")
    ],
    model: Annotated[str, typer.Option(help="Only its tokenizer is loaded.")] = DEMO_MODEL,
    tokens: Annotated[int, typer.Option(min=64, max=100_000, help="In each prompt.")] = 1000,
    count: Annotated[
        int | None, typer.Option(min=1, help="Requests, streams, workers or prompts.")
    ] = None,
    peer_program: Annotated[
        str | None, typer.Option(help="The vllm-router program, to compare.")
    ] = None,
    ssl_certfile: Annotated[
        str | None, typer.Option(help="A self-signed certificate, to compare TLS.")
    ] = None,
    ssl_keyfile: Annotated[str | None, typer.Option(help="Its key, if not in that file.")] = None,
    as_json: Json = False,
) -> None:
    """Measure the router alone, against mock workers."""
    import uvloop

    from kvtransfer.model.checkpoint import Checkpoint
    from kvtransfer_services.bench.router import decision, load, rig
    from kvtransfer_services.router.openai.tokenizer import Tokenizer

    count = count or _COUNTS[work]
    if work == "decision":
        figures = {"kvtransfer": decision.decision(tokens, count)}
    else:
        tokenizer = Tokenizer(Checkpoint.open(model))
        measure = {"latency": load.latency, "streams": load.streams, "memory": load.memory}[work]
        certificate = (ssl_certfile, ssl_keyfile or ssl_certfile) if ssl_certfile else None
        with rig.subjects(model, peer_program, certificate) as subjects:
            figures = {
                name: uvloop.run(measure(subject, tokenizer, tokens, count))
                for name, subject in subjects.items()
            }
    if as_json:
        print(json.dumps(figures))
        return
    print(f"{'':20}", *(f"{name:>12}" for name in figures))
    for row in figures["kvtransfer"]:
        print(f"{row:20}", *(f"{column[row]:12,.2f}" for column in figures.values()))
