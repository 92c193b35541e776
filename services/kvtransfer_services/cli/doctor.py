"""`kvtransfer doctor`: its options and its report. The checks are in `doctor/`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from kvtransfer.errors import PeerUnavailableError, UnauthenticatedError
from kvtransfer.rpc.trust import Address, Trust
from kvtransfer.settings import Addresses, Sources, TransportSettings, checked_by
from kvtransfer_services.cli.options import Device, Json, pick
from kvtransfer_services.daemon.logs import escape
from kvtransfer_services.daemon.settings import TrustSettings
from kvtransfer_services.doctor import Finding

_Peers = Annotated[Addresses, checked_by(lambda texts: [*map(Address.parse, texts)])]


def doctor(
    given: Annotated[Sources, pick(TransportSettings, only="ucx_devices nixl_backend")],
    peer: Annotated[_Peers, "A worker's host:port to try. It can repeat."] = (),
    device: Device = "auto",
    insecure: Annotated[bool, TrustSettings.model_fields["insecure"].description] = False,
    as_json: Json = False,
) -> None:
    """Say which transports work within this host or towards a peer, and why the others don't."""
    addresses = [Address.parse(each) for each in peer]
    trust, settings = Trust.from_environment(insecure=insecure), given.build(TransportSettings)

    from kvtransfer.transport.manager import resolve_nixl_backend, resolve_ucx_devices
    from kvtransfer_services.doctor import host, links
    from kvtransfer_services.engine.startup import resolve_device

    device = str(resolve_device(device))
    tried = {} if addresses else {"within this host": links.within_host(device)}
    for address in addresses:
        devices = resolve_ucx_devices(settings.ucx_devices, address, trust)
        backend = resolve_nixl_backend(settings.nixl_backend, trust)
        try:
            found = links.towards(address, device, trust, devices, backend)
        except (PeerUnavailableError, UnauthenticatedError) as error:
            found = [Finding("gRPC", False, str(error))]
        tried[f"towards {address}"] = found
    facts = host.findings()
    if as_json:
        transports = {where: [*map(asdict, found)] for where, found in tried.items()}
        print(json.dumps({"host": [*map(asdict, facts)], "transports": transports}))
    else:
        _show({"This host": facts} | {f"Transports {at} ({device})": tried[at] for at in tried})
    raise typer.Exit(0 if all(any(each.ok for each in found) for found in tried.values()) else 1)


def _show(sections: dict[str, list[Finding]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False)
    for title, findings in sections.items():
        table = Table.grid(padding=(0, 2))
        for finding in findings:
            mark = Text(" yes", "green") if finding.ok else Text(" no", "red")
            table.add_row(mark, Text(finding.subject), Text(escape(finding.detail)))
        console.print(Text(title, "bold"), table)
