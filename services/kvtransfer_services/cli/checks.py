"""The commands that check a deployment before it serves: `plan` and `doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from pydantic import Field

from kvtransfer.errors import IncompatibleLayoutsError
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.settings import Addresses, Count, Sources, Text, TransportSettings, checked_by
from kvtransfer_services.cli.options import Device, Json, Revision, pick
from kvtransfer_services.daemon.logs import escape
from kvtransfer_services.daemon.settings import TrustSettings

_Peers = Annotated[Addresses, checked_by(lambda texts: [*map(Address.parse, texts)])]
_SPEC = "key=value,... over tp, pp, dcp, interleave, block, order and dtype."


def plan(
    model: Annotated[Text, "A Hugging Face name, a folder or a config.json."],
    revision: Revision = None,
    source: Annotated[str, Field(alias="from"), f"Prefill's shape: {_SPEC}"] = "",
    destination: Annotated[str, Field(alias="to"), "Decode's shape, written alike."] = "",
    tokens: Annotated[Count, Field(le=1 << 24), "The prompt's length."] = 4096,
    link_speed: Annotated[float, Field(ge=1e-6, le=1e6), "Gbit/s of each rank's link."] = 100,
    allow_lossy: Annotated[bool, "Accept a conversion that loses precision."] = False,
    verify: Annotated[bool, "Run the plan on real tensors, against a reference."] = False,
    as_json: Json = False,
) -> None:
    """Say whether two deployments are compatible, and which rank would read what from whom."""
    from kvtransfer.model.checkpoint import Checkpoint
    from kvtransfer_services.preview.caches import caches_of
    from kvtransfer_services.preview.summary import deployment_of, show, summarise, totals

    checkpoint = Checkpoint.open(model, revision, weights_id="unread")  # No plan depends on them.
    prefill = deployment_of(checkpoint, source, "--from")
    decode = deployment_of(checkpoint, destination, "--to")
    sides, warnings = (prefill.ranks, decode.ranks), prefill.warnings + decode.warnings
    try:
        reads = summarise(*sides, tokens, allow_lossy)
    except IncompatibleLayoutsError as error:
        refusal = {"compatible": False, "reason": str(error), "bytes": 0}
        print(json.dumps(refusal) if as_json else escape(f"Not compatible: {error}"))
        raise typer.Exit(1) from None
    report = {"compatible": True, **totals(reads, link_speed)}
    caches = caches_of(decode.ranks, tokens)
    if not as_json:
        show(caches, reads)
        verdict = (
            f"The layouts fit, but {'; and '.join(warnings)}.\n" if warnings else "Compatible. "
        )
        print(f"{verdict}{tokens:,} tokens make {report['bytes']:,} bytes at the destination.")
        milliseconds = report["seconds"] * 1e3
        print(f"At {link_speed:g} Gbit/s for each rank, that takes {milliseconds:,.2f} ms.")
    if verify:
        from kvtransfer_services.preview.verify import verify as run

        report["verified"] = run(*sides, tokens, allow_lossy)
    if as_json:
        print(json.dumps(report | {"warnings": warnings, "caches": caches, "reads": reads}))
    elif verify:
        print("Verified, byte for byte." if report["verified"] else "NOT VERIFIED: bytes differ.")
    raise typer.Exit(0 if report.get("verified", True) else 1)


def doctor(
    given: Annotated[Sources, pick(TransportSettings, only="ucx_devices nixl_backend")],
    peer: Annotated[_Peers, "A worker's host:port to try. It can repeat."] = (),
    device: Device = "auto",
    insecure: Annotated[bool, TrustSettings.model_fields["insecure"].description] = False,
    as_json: Json = False,
) -> None:
    """Say which transports work within this host or towards a peer, and why the others don't."""
    trust, settings = Trust.from_environment(insecure=insecure), given.build(TransportSettings)

    from kvtransfer_services.doctor import host, show, towards, within_host
    from kvtransfer_services.engine.startup import resolve_device

    device = str(resolve_device(device))
    addresses = map(Address.parse, peer)
    tried = {f"towards {at}": towards(at, device, trust, settings) for at in addresses}
    tried = tried or {"within this host": within_host(device)}
    if as_json:
        print(json.dumps({"host": host(), "transports": tried}, default=asdict))
    else:
        show({"This host": host()} | {f"Transports {at} ({device})": tried[at] for at in tried})
    raise typer.Exit(0 if all(any(each.ok for each in found) for found in tried.values()) else 1)
