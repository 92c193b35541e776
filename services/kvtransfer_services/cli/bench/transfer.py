"""`kvtransfer bench transfer`, `plan` and `overlap`."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from kvtransfer.errors import ConfigError, CorruptDataError
from kvtransfer.settings import Count, Names
from kvtransfer_services.cli.bench.shared import Repeats, load_peers
from kvtransfer_services.cli.options import DEMO_MODEL, Json, Model, Revision

_SHAPES = "mla64, mla16, gqa, vllm-gqa, reshard, short or dcp."
_LinkSpeed = Annotated[float, Field(ge=0.01, le=1000)]
_LINK = "Gbit/s to which a network of the benchmark's own is shaped."


def transfer(
    shape: Annotated[Names, f"{_SHAPES} Or several, with commas."] = ("mla64",),
    transport: Annotated[Literal["auto", "local", "ucx", "zmq"], "What moves the KV."] = "auto",
    device: Annotated[Literal["cpu", "cuda"], "Where both pools are."] = "cpu",
    threads: Annotated[Count, Field(le=1024), "For our copy and for the limit's."] = 2,
    tokens: Annotated[Count | None, "In place of the shape's."] = None,
    run: Annotated[Count, "Blocks come in runs of this many."] = 1,
    repeats: Repeats = 15,
    peers: Annotated[bool, "Also run NIXL, and beside zmq Mooncake."] = False,
    verify_checksums: Annotated[bool, "Compare all pulled KV with its source."] = False,
    link_speed: Annotated[_LinkSpeed | None, _LINK] = None,
    chart: Annotated[Path | None, "Also draw a .png or .svg file."] = None,
    as_json: Json = False,
) -> None:
    """Move one request's KV between two processes, and verify every byte."""
    from kvtransfer_services.bench import network

    names = [_shape(name) for name in shape]
    rivals = ["NIXL"] * peers
    if peers and (transport, device) == ("zmq", "cpu"):
        if find_spec("mooncake"):
            rivals.append("Mooncake")
        else:
            print("Mooncake is left out, since it is not installed.", file=sys.stderr)
    if chart and (chart.suffix.lower() not in (".png", ".svg") or not chart.parent.is_dir()):
        raise ConfigError(f"--chart is {chart}; name a .png or .svg file in a folder that exists")
    if chart and not find_spec("matplotlib"):
        raise ConfigError("--chart needs matplotlib; install kvtransfer's `bench` extra")
    if tokens and tokens % 256:
        raise ConfigError(f"--tokens is {tokens}; make it a multiple of 256, for whole blocks")
    if link_speed and transport != "zmq":
        raise ConfigError("--link-speed shapes a TCP link, so it needs --transport zmq")
    if link_speed or "Mooncake" in rivals:  # Mooncake listens on every address that it finds.
        network.isolate(link_speed)

    from kvtransfer_services.bench.transfer import chart as charts
    from kvtransfer_services.bench.transfer.measure import measure
    from kvtransfer_services.bench.transfer.pools import TransferCase

    if peers:
        load_peers(rivals, tcp=transport == "zmq")
    results, reports = [], list[dict[str, Any]]()
    for name in names:
        setting = TransferCase(
            name, transport, device, threads, repeats, tokens, rivals, verify_checksums, run
        )
        results.append(measure(setting))
        reports.append(asdict(results[-1]))
        if not as_json:
            charts.show(results[-1])
        if link_speed and (best := network.iperf3_gb_per_s()):
            reports[-1]["iperf3_gb_per_s"] = best
            if not as_json:
                print(f" {results[-1].gb_per_s / best:.2f} of iperf3's {best:.2f} GB/s.")
    if as_json:
        print(json.dumps(reports[0] if len(reports) == 1 else {"results": reports}))
    if chart:
        charts.save(results, chart)
    if not all(result.verified for result in results):
        raise CorruptDataError("the destination does not hold exactly the source's bytes")


def plan(
    shape: Annotated[str, _SHAPES] = "mla16",
    repeats: Repeats = 101,
    as_json: Json = False,
) -> None:
    """Time the planning of requests from 4,096 to a million tokens."""
    from kvtransfer_services.bench.transfer.planning import LENGTHS, cost
    from kvtransfer_services.bench.transfer.shapes import SHAPES

    costs = [cost(SHAPES[_shape(shape)], tokens, repeats) for tokens in LENGTHS]
    if as_json:
        print(json.dumps({"shape": shape.lower(), "plans": [asdict(each) for each in costs]}))
        return
    for each in costs:
        print(f"{each.tokens:>9,} tokens {each.median_ms:8.3f} ms {each.peak_bytes:>11,} bytes")


def overlap(
    model: Model = DEMO_MODEL,
    revision: Revision = None,
    tokens: Annotated[Count, Field(ge=2), "The prompt's length."] = 1000,
    link_speed: Annotated[_LinkSpeed, _LINK] = 1,
    repeats: Repeats = 5,
    as_json: Json = False,
) -> None:
    """Measure how much of a transfer over a slow link hides behind prefill."""
    from rich.console import Console

    from kvtransfer import WorkerClient
    from kvtransfer_services.bench import network
    from kvtransfer_services.bench.handoff import overlap as measure
    from kvtransfer_services.cli.local.cluster import ClusterSpec
    from kvtransfer_services.cli.local.up import download, running
    from kvtransfer_services.router.settings import RouterSettings
    from kvtransfer_services.worker.settings import WorkerSettings

    commit = download(model, True, revision)  # The namespace reaches no hub.
    network.isolate(link_speed)
    worker = WorkerSettings(role="decode", model=model, revision=commit, port=0, transport="zmq")
    spec = ClusterSpec(RouterSettings(model=model, revision=commit, port=0), worker)
    with running(spec, Console(stderr=True)) as cluster, ExitStack() as clients:
        at = {member.role: str(member.address) for member in cluster.members}
        prefill, decode = (
            clients.enter_context(WorkerClient(at[r])) for r in ("prefill", "decode")
        )
        result = measure(prefill, decode, tokens, repeats)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"{result.bytes:,} bytes take {result.transfer_ms:,.0f} ms at {link_speed:g} Gbit/s.")
    for way, wait, first in (
        ("Pulled after prefill", result.serial_wait_ms, result.serial_first_token_ms),
        ("Pulled during prefill", result.overlapped_wait_ms, result.overlapped_first_token_ms),
    ):
        print(f"{way}: first token in {first:,.0f} ms, {wait:,.0f} ms after prefill's end.")
    print(f"{result.hidden:.0%} of the transfer is hidden.")


def _shape(name: str) -> str:
    from kvtransfer_services.bench.transfer.shapes import SHAPES

    if name.lower() not in SHAPES:
        raise ConfigError(f"--shape is {name}; choose from {', '.join(SHAPES)}")
    return name.lower()
