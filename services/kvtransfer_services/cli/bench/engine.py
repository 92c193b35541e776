"""`kvtransfer bench engine`."""

from typing import Annotated, Literal

from pydantic import Field

from kvtransfer.errors import ConfigError
from kvtransfer.settings import Count, Text, Threads
from kvtransfer_services.cli.bench.shared import Repeats, print_figures
from kvtransfer_services.cli.options import DEMO_MODEL, Device, Json, Revision
from kvtransfer_services.engine.settings import EngineSettings

Work = Literal["prefill", "decode", "attention", "handoff", "memory"]
_TOKENS = {"prefill": 1000, "decode": 129, "attention": 4096, "handoff": 8192, "memory": 32_768}


def engine(
    work: Annotated[Work, "What to measure."],
    /,
    model: Annotated[Text, "A name, a folder, or v2-lite: its shape, random weights."] = DEMO_MODEL,
    revision: Revision = None,
    device: Device = "auto",
    tokens: Annotated[Count | None, "In each prompt."] = None,
    batch: Annotated[Count, Field(le=1 << 16), "Requests at once."] = 8,
    peer_batch: Annotated[Count | None, "transformers' batch, if it is not --batch."] = None,
    compile_peer: Annotated[bool, "Also time transformers with a static cache."] = False,
    threads: Threads = None,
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
