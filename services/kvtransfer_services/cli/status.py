"""`kvtransfer status`: a router's workers and latest requests, in a terminal."""

import json
import time
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

from kvtransfer.errors import KVTransferError
from kvtransfer.rpc.trust import Trust
from kvtransfer_services.cli.options import Json
from kvtransfer_services.daemon.logs import escape
from kvtransfer_services.router.settings import ApiKey

if TYPE_CHECKING:
    from rich.console import RenderableType

_EVERY_SECONDS = 1.0
_STYLES = {"ready": "green", "draining": "yellow", "unreachable": "red", "incompatible": "red"}
_STYLES |= {"disaggregated": "green", "decode-only": "yellow", "waiting": "yellow"}


def status(
    url: Annotated[str, "The router's URL."] = "http://127.0.0.1:8000",
    /,
    api_key: Annotated[ApiKey, "The router's, if the cluster has no token."] = None,
    token_file: Annotated[str | None, "A file with the cluster token."] = None,
    as_json: Json = False,
) -> None:
    """Show a router's workers and its latest requests: live on a terminal, and otherwise once."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from kvtransfer_services.cli.router_client import RouterClient

    client = RouterClient.at(url, api_key, Trust.from_environment(token_file=token_file))
    console = Console(highlight=False, markup=False)

    def look() -> dict[str, Any]:
        return client.get("/cluster") | client.get("/requests")

    if as_json:
        print(json.dumps(look()))
    elif not console.is_terminal:
        Console(highlight=False, markup=False, width=200).print(_view(look()))
    else:
        with suppress(KeyboardInterrupt), Live(_view(look()), console=console) as live:
            while True:
                time.sleep(_EVERY_SECONDS)
                try:
                    live.update(_view(look()))
                except KVTransferError as error:
                    live.update(Text(escape(str(error)), "red"))


def _escaped(value: Any) -> Any:
    """Escape every text in a JSON value. Names and reasons are not the router's own words."""
    if isinstance(value, dict):
        return {name: _escaped(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_escaped, value)]
    return escape(value) if isinstance(value, str) else value


def _view(seen: dict[str, Any]) -> "RenderableType":
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    seen = _escaped(seen)
    table, reasons = Table(box=None, header_style="dim", pad_edge=False), []
    for name in ("role", "address", "state", "group"):
        table.add_column(name, overflow="fold")
    for name in ("blocks", "leases", "running", "served"):
        table.add_column(name, justify="right", no_wrap=True)
    groups = seen.get("groups", [])  # The first release's router has none.
    numbers = {group["fingerprint"]: str(number) for number, group in enumerate(groups, 1)}
    for worker in seen["workers"]:
        style, cells = _STYLES.get(worker["state"], "dim"), [numbers.get(worker["fingerprint"], "")]
        if worker["blocks_total"] is not None:
            cells += [f"{worker['blocks_in_use']:,} of {worker['blocks_total']:,}"]
            cells += [f"{worker[name]:,}" for name in ("leases", "requests", "requests_total")]
        table.add_row(worker["role"], Text(worker["address"]), Text(worker["state"], style), *cells)
        if worker["reason"]:
            reasons.append(Text(f"{worker['address']}: {worker['reason']}", style))
    lines = [
        Text.assemble(
            f"Group {numbers[group['fingerprint']]}: ",
            (group["state"], _STYLES[group["state"]]),
            f", {len(group['prefill'])} prefill and {len(group['decode'])} decode, ",
            (group["fingerprint"], "dim"),
        )
        for group in groups
    ]
    latest = Text(_latest(seen["requests"]))
    return Group(Text(seen["model"], "bold"), *lines, "", table, *reasons, "", latest)


def _latest(requests: list[dict[str, Any]]) -> str:
    from rich.filesize import decimal

    if not requests:
        return "No request has come yet."
    moved = [each["kv_transfer"] for each in requests if each["kv_transfer"]]
    ways = Counter(each["route"] for each in moved)
    ways.update(f"with status {each['status']}" for each in requests if (each["status"] or 0) > 200)
    lines = [
        f"Of the latest {len(requests)}: " + ", ".join(f"{n} {way}" for way, n in ways.items())
    ]
    if waits := [each["first_token"] for each in requests if each["first_token"]]:
        lines.append(f"First token: {median(waits) * 1e3:,.0f} ms at the median")
    if seconds := sum(each["seconds"] for each in moved):
        size = sum(each["bytes"] for each in moved)
        lines.append(f"KV moved: {decimal(size)} at {decimal(int(size / seconds))}/s")
    return "\n".join(lines)
