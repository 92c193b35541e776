"""Draws the benchmark's added times against the prompt's length.

`python -m tests.vllm_gpu.chart figures.jsonl docs/added.png` takes what the benchmark printed.
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

LINES = {
    "NixlConnector, block-outer": ("NixlConnector, with a block-outer cache", "#e8890c"),
    "ucx": ("Ours, ucx", "#66b8c7"),
    "local": ("Ours, local", "#0b7285"),
}


def main(figures, picture):
    rows = [json.loads(line) for line in Path(figures).read_text().splitlines() if line[:1] == "{"]
    rows = [row for row in rows if row["model"] == "8b" and "added" in row]
    rows.sort(key=lambda row: row["tokens"])
    canvas = Figure(figsize=(6.4, 3.4), layout="constrained")
    panel = canvas.subplots()
    for contender, (label, colour) in LINES.items():
        own = [row for row in rows if row["contender"] == contender]
        tokens = [row["tokens"] for row in own]
        low, median, high = zip(*(row["added"] for row in own), strict=True)
        panel.plot(tokens, median, "o-", color=colour, label=label)
        panel.fill_between(tokens, low, high, color=colour, alpha=0.15, linewidth=0)
    panel.set_xscale("log", base=2)
    panel.set_xticks(tokens, [f"{each:,}" for each in tokens])
    panel.set(xlabel="The prompt's tokens", ylabel="ms; median and quartiles")
    panel.set_ylim(bottom=min(panel.get_ylim()[0], 0))
    panel.set_title("Time that disaggregation adds to the first token, for Llama-3-8B", fontsize=11)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    canvas.savefig(picture, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
