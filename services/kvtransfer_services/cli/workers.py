"""`kvtransfer workers`: changes a running router's fleet. The router forgets it at a restart."""

import json
import time
from contextlib import suppress
from typing import Annotated, Literal

import typer

from kvtransfer.errors import ConfigError
from kvtransfer.rpc.trust import Trust
from kvtransfer.settings import Text
from kvtransfer_services.cli.options import Json, add_commands
from kvtransfer_services.daemon.logs import escape

_Address = Annotated[Text, "The worker's host:port or URL, or a name of many."]
_Role = Annotated[Literal["prefill", "decode"], "Its role."]
_Router = Annotated[str, "The router's URL."]
_TokenFile = Annotated[str | None, "A file with the cluster token."]
_Wait = Annotated[bool, "Return only once its requests have ended."]
_ROUTER = "http://127.0.0.1:8000"
_POLL_SECONDS = 0.2


def add(
    role: _Role,
    address: _Address,
    /,
    router: _Router = _ROUTER,
    token_file: _TokenFile = None,
    as_json: Json = False,
) -> None:
    """Add a worker, or take back one that was drained or removed."""
    _change("add", {"address": address, "role": role}, router, token_file, as_json)


def drain(
    address: _Address,
    /,
    wait: _Wait = False,
    router: _Router = _ROUTER,
    token_file: _TokenFile = None,
    as_json: Json = False,
) -> None:
    """Give a worker no new requests."""
    _change("drain", {"address": address}, router, token_file, as_json, wait)


def remove(
    address: _Address,
    /,
    wait: _Wait = False,
    router: _Router = _ROUTER,
    token_file: _TokenFile = None,
    as_json: Json = False,
) -> None:
    """Drain a worker, and forget it once its requests have ended."""
    _change("remove", {"address": address}, router, token_file, as_json, wait)


def role(
    role: _Role,
    address: _Address,
    /,
    router: _Router = _ROUTER,
    token_file: _TokenFile = None,
    as_json: Json = False,
) -> None:
    """Change the role of a worker that can take both, such as vLLM's kv_both."""
    _change("role", {"address": address, "role": role}, router, token_file, as_json)


def _change(
    action: str,
    body: dict[str, str],
    url: str,
    token_file: str | None,
    as_json: bool,
    wait: bool = False,
) -> None:
    from kvtransfer_services.cli.router_client import RouterClient

    client = RouterClient.at(url, None, Trust.from_environment(token_file=token_file))
    if wait:
        drained = []
        with suppress(ConfigError):  # A name may have no workers. Any other refusal comes again.
            drained = client.post("/workers/drain", body)["workers"]
        while any(w["calls"] or w["requests"] for w in client.workers() if w["address"] in drained):
            time.sleep(_POLL_SECONDS)
    changed = client.post(f"/workers/{action}", body)["workers"]
    now = body.get("role") or ("idle" if wait else "draining")
    lines = (f"{escape(address)}: {now}" for address in changed)
    print(json.dumps({"workers": changed}) if as_json else "\n".join(lines))


app = typer.Typer(help="Add, drain or remove a router's workers.", no_args_is_help=True)
add_commands(app, add, drain, remove, role)
