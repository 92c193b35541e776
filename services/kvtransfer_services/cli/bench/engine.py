"""`kvtransfer bench engine`."""

from typing import Annotated, Literal

import typer

from kvtransfer.errors import ConfigError
from kvtransfer_services.cli.bench.shared import Repeats, print_figures
from kvtransfer_services.cli.options import DEMO_MODEL, Json, Revision
from kvtransfer_services.engine.settings import EngineSettings

Work = Literal["prefill", "decode", "attention", "handoff", "memory"]
_TOKENS = {"prefill": 1000, "decode": 129, "attention": 4096, "handoff": 8192, "memory": 32_768}


def engine(
    work: Annotated[Work, typer.Argument(help="prefill, decode, attention, handoff or memory.")],
    model: Annotated[
        str, typer.Option(help="A name, a folder, or v2-lite: that shape with random weights.")
    ] = DEMO_MODEL,
    revision: Revision = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    tokens: Annotated[int | None, typer.Option(min=1, help="In each prompt.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 8,
    peer_batch: Annotated[
        int | None, typer.Option(min=1, help="transformers' batch, if it is not --batch.")
    ] = None,
    compile_peer: Annotated[
        bool, typer.Option("--compile-peer", help="Also time transformers with a static cache.")
    ] = False,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads.")] = None,
    repeats: Repeats = 5,
    as_json: Json = False,
) -> None:
    """Time the embedded engine against transformers, or against a limit."""
    from kvtransfer_services.bench import engine as bench
    from kvtransfer_services.bench import handoff
    from kvtransfer_services.engine.startup import resolve_device

    settings = EngineSettings(
        model=model, revision=revision, device=device, threads=threads, max_num_seqs=batch
    )
    tokens, where = tokens or _TOKENS[work], resolve_device(device)
    if work in ("attention", "memory") and where.type != "cuda":
        raise ConfigError(f"--device is {where}, but the {work} benchmark needs a CUDA device")
    batches = (batch, peer_batch or batch)
    figures = {
        "prefill": lambda: bench.prefill(settings, tokens, repeats),
        "decode": lambda: bench.decode(settings, tokens, repeats, batches, compile_peer),
        "attention": lambda: bench.attention(where, settings.block_size, tokens, batch),
        "handoff": lambda: handoff.handoff(settings, tokens, repeats),
        "memory": lambda: bench.memory(settings, tokens),
    }[work]()
    print_figures(figures, as_json)
