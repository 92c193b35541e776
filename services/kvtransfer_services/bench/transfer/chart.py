"""Draws the transfer benchmark's results as bars, on a terminal or into a file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from kvtransfer_services.bench.harness import Figures
from kvtransfer_services.bench.transfer.measure import OURS

_COLOURS = {OURS: "#0b7285", "NIXL": "#e8890c", "Mooncake": "#9c36b5"}
_GREY = "#868e96"


def _bars(result: Figures) -> Iterator[tuple[str, str, float, float]]:
    """Yield each contender's label, colour, milliseconds and speed."""
    for each in result["contenders"]:
        name = each["name"]
        label = name if name == result["limit"] else f"{name}, {each['blocks']} blocks"
        yield label, _COLOURS.get(name, _GREY), each["median_ms"], each["gb_per_s"]


def show(result: Figures) -> None:
    where = f"{result['threads']} threads" if result["device"] == "cpu" else result["device"]
    print(f"{result['shape']}: {result['bytes']:,} bytes over {result['transport']}, {where}")
    table = Table(box=None, show_header=False)
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    fastest = max(each["gb_per_s"] for each in result["contenders"])
    for label, colour, milliseconds, speed in _bars(result):
        bar = Bar(fastest, 0, speed, width=14, color=colour)
        table.add_row(label, f"{milliseconds:,.3f} ms", f"{speed:,.2f} GB/s", bar)
    Console().print(table)
    if took := result["kernel_ms"]:
        share = result["limit_kernel_ms"] / took
        print(f" The kernel alone takes {took:.3f} ms, {share:.2f} of the copy's speed.")
    if progress := result["load_progress"]:
        print(
            f" Beside the pulls, the load ({result['load']}) kept {progress['source']:.0%} of its "
            f"pace in the source, and {progress['reader']:.0%} in the reader."
        )
    checked = "Every byte verified" if result["verified"] else "NOT VERIFIED"
    staging = f"{result['staging_bytes'] / 2**20:.0f} MiB of staging"
    print(f" {result['of_limit']:.2f} of the limit, with {staging}. {checked}.")
    if best := result.get("iperf3_gb_per_s"):
        print(f" {result['gb_per_s'] / best:.2f} of iperf3's {best:.2f} GB/s.")


def save(results: Sequence[Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    first = results[0]
    size = 2.2 + 2.1 * len(results), 0.9 + 0.3 * len(first["contenders"])
    canvas = Figure(figsize=size, layout="constrained")
    canvas.suptitle(f"GB/s over {first['transport']} ({first['device']})", fontsize=11)
    panels = canvas.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results, strict=True):
        labels, colours, _, speeds = zip(*_bars(result), strict=True)
        bars = panel.barh(labels, speeds, color=colours)
        panel.bar_label(bars, fmt=lambda v: f"{v:,.0f}" if v >= 100 else f"{v:.3g}", padding=2)
        panel.set(title=result["shape"], xticks=[], xlim=(0, 1.3 * max(speeds)))
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    canvas.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)
