"""`kvtransfer demo`: one answer through a real cluster, and the KV that moved to make it."""

import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from kvtransfer.errors import KVTransferError
from kvtransfer_services.cli.local.cluster import ClusterSpec, running
from kvtransfer_services.cli.router_client import RouterClient
from kvtransfer_services.daemon.logs import escape

# Long, so that the transfer is more than its fixed costs.
PROMPT = """\
Read this story, then answer the question.

The island of Marrow had one lighthouse and two keepers. Ada worked by day. She climbed the \
hundred and twelve steps each morning, cleaned the great lens, filled the lamp with oil, and \
watched the sea through a brass telescope. She wrote down everything that she saw in a green \
notebook: which ships had passed, where the wind came from, and how the sandbanks had shifted \
since the last storm. It was slow work, and by evening she had filled many pages.

Tom worked by night. His job was to guide the ships, one signal at a time, and each signal \
depended on all that had happened during the day. In his first winter he tried to find everything \
out again for himself. He rowed out to the sandbanks in the dark, measured the wind, and asked \
the fishermen about the ships. By the time he was ready it was past midnight, and the captains \
were cold and angry.

One evening Ada stopped him on the stairs. She said that it was foolish to do the same work \
twice, and she handed him the green notebook. Her writing was small and she kept her notes in \
columns, while Tom liked his in rows, so she also drew him a little map that showed where each \
fact could be found. Tom copied what he needed in a few minutes, checked with her that no page \
had been changed while he was reading, and gave the notebook back.

That night the first signal went out just as the sun set. From then on Ada handed over her \
notebook every evening, Tom never had to repeat her work, and no ship waited outside the harbour \
again. The captains were so pleased that they sent the two keepers a barrel of apples every \
autumn.

Question: What colour was Ada's notebook, and what did she write in it?"""


def show(spec: ClusterSpec, prompt: str, max_tokens: int) -> None:
    """Start the cluster, print one answer and its KV transfer, and stop."""
    console = Console(highlight=False)
    prompt = prompt or PROMPT
    with running(spec, console) as cluster:
        console.print(
            "\nWarming up with a small request: the first pull also connects and maps the pool.",
            style="dim",
        )
        list(cluster.client.complete("/v1/completions", {"prompt": [0] * 32, "max_tokens": 2}))
        _heading(console, "Prompt")
        console.print(Text(escape(_abridged(prompt), "\n")))
        _heading(console, "Answer")
        last, first_token = _stream(console, cluster.client, prompt, max_tokens)
        _heading(console, "KV transfer")
        console.print(_summary(last, first_token))
    console.print("\nStopped. To keep serving, run [bold]kvtransfer up --model MODEL[/].")


def _heading(console: Console, title: str) -> None:
    console.print(f"\n{title}", style="bold cyan")


def _abridged(prompt: str) -> str:
    words = prompt.split()
    if len(words) <= 48:
        return prompt
    return " ".join([*words[:24], f"[... {len(words) - 37} more words ...]", *words[-13:]])


def _stream(
    console: Console, client: RouterClient, prompt: str, max_tokens: int
) -> tuple[Mapping[str, Any], float]:
    """Print the answer as it comes. Returns the last chunk, and the seconds to the first."""
    messages = [{"role": "user", "content": prompt}]
    request = {"messages": messages, "max_tokens": max_tokens, "temperature": 0}
    start, first_token = time.perf_counter(), None
    for chunk in client.complete("/v1/chat/completions", request):
        first_token = first_token or time.perf_counter() - start
        for choice in chunk["choices"]:
            console.out(escape(choice["delta"]["content"].expandtabs(), "\n"), end="")
        if "kv_transfer" in chunk:
            console.print()
            return chunk, first_token
    raise KVTransferError("the answer broke off before its last chunk")


def _summary(last: Mapping[str, Any], first_token: float) -> Table:
    moved, prompt_tokens = last["kv_transfer"], last["usage"]["prompt_tokens"]
    if moved["route"] != "disaggregated":
        raise KVTransferError("no KV moved: decode had to compute the prompt; see the warnings")
    speed = moved["bytes"] / moved["seconds"] / 1e9
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_row("route", "disaggregated, from the prefill worker to the decode worker")
    table.add_row("transport", f"[bold]{moved['transport']}")
    table.add_row(
        "tokens", f"[bold]{moved['tokens']:,}[/] of {prompt_tokens:,}; decode computes the last"
    )
    table.add_row("bytes", f"[bold]{moved['bytes']:,}[/] ({decimal(moved['bytes'])})")
    table.add_row("time", f"[bold]{moved['seconds'] * 1e3:.2f} ms[/], moved and confirmed")
    table.add_row("speed", f"[bold green]{speed:.2f} GB/s")
    table.add_row("first token", f"after {first_token * 1e3:,.0f} ms, prefill included")
    return table
