"""`kvtransfer bench router`."""

import json
from typing import Annotated, Literal

from pydantic import Field

from kvtransfer.settings import Count, Text
from kvtransfer_services.cli.options import DEMO_MODEL, Json

_COUNTS = {"latency": 1000, "streams": 1000, "decision": 256, "memory": 100_000}


def router(
    work: Annotated[Literal["latency", "streams", "decision", "memory"], "What to measure."],
    /,
    model: Annotated[Text, "Only its tokenizer is loaded."] = DEMO_MODEL,
    tokens: Annotated[Count, Field(ge=64, le=100_000), "In each prompt."] = 1000,
    count: Annotated[Count | None, "Requests, streams, workers or prompts."] = None,
    peer_program: Annotated[str | None, "The vllm-router program, to compare."] = None,
    ssl_certfile: Annotated[str | None, "A self-signed certificate, to compare TLS."] = None,
    ssl_keyfile: Annotated[str | None, "Its key, if not in that file."] = None,
    as_json: Json = False,
) -> None:
    """Measure the router alone, against mock workers."""
    import uvloop

    from kvtransfer.model.checkpoint import Checkpoint
    from kvtransfer_services.bench.router import load, rig
    from kvtransfer_services.router.openai.tokenizer import Tokenizer

    count = count or _COUNTS[work]
    if work == "decision":
        figures = {"kvtransfer": load.decision(tokens, count)}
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
