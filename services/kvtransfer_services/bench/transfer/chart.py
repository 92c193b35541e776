"""Draws the transfer benchmark's results as bars, on a terminal or into a file."""

from collections.abc import Sequence
from pathlib import Path

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from kvtransfer_services.bench.transfer.measure import OURS, Timing, TransferResult

_COLOURS = {OURS: "#0b7285", "NIXL": "#e8890c", "Mooncake": "#9c36b5"}
_GREY = "#868e96"


def _label(timing: Timing, result: TransferResult) -> str:
    return timing.name if timing.name == result.limit else f"{timing.name}, {timing.blocks} blocks"


def show(result: TransferResult) -> None:
    where = f"{result.threads} threads" if result.device == "cpu" else result.device
    print(f"{result.shape}: {result.bytes:,} bytes over {result.transport}, {where}")
    table = Table(box=None, show_header=False)
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    fastest = max(timing.gb_per_s for timing in result.contenders)
    for timing in result.contenders:
        bar = Bar(fastest, 0, timing.gb_per_s, width=14, color=_COLOURS.get(timing.name, _GREY))
        times = f"{timing.median_ms:,.3f} ms", f"{timing.gb_per_s:,.2f} GB/s"
        table.add_row(_label(timing, result), *times, bar)
    Console().print(table)
    if result.kernel_ms and result.limit_kernel_ms:
        share = result.limit_kernel_ms / result.kernel_ms
        took = f"{result.kernel_ms:.3f} ms"
        print(f" The kernel alone takes {took}, {share:.2f} of the copy's speed.")
    checked = "Every byte verified" if result.verified else "NOT VERIFIED"
    staging = f"{result.staging_bytes / 2**20:.0f} MiB of staging"
    print(f" {result.of_limit:.2f} of the limit, with {staging}. {checked}.")


def save(results: Sequence[TransferResult], path: Path) -> None:
    from matplotlib.timing import Figure

    first = results[0]
    size = 2.2 + 2.1 * len(results), 0.9 + 0.3 * len(first.contenders)
    canvas = Figure(figsize=size, layout="constrained")
    canvas.suptitle(f"GB/s over {first.transport} ({first.device})", fontsize=11)
    panels = canvas.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results, strict=True):
        speeds = [timing.gb_per_s for timing in result.contenders]
        colours = [_COLOURS.get(timing.name, _GREY) for timing in result.contenders]
        labels = [_label(timing, result) for timing in result.contenders]
        bars = panel.barh(labels, speeds, color=colours)
        panel.bar_label(bars, fmt=lambda v: f"{v:,.0f}" if v >= 100 else f"{v:.3g}", padding=2)
        panel.set(title=result.shape, xticks=[], xlim=(0, 1.3 * max(speeds)))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    canvas.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)
