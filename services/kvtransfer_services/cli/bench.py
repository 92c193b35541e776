"""`kvtransfer bench`: its options and its output. The measuring is in `bench/`."""

import json
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import DirectoryPath, Field

from kvtransfer.errors import ConfigError, CorruptDataError
from kvtransfer.settings import Count, Integer, Names, Rate, Text, Threads, Word
from kvtransfer_services.bench.harness import Figures, iperf3_gb_per_s, isolate
from kvtransfer_services.cli.options import DEMO_MODEL, Device, Json, Model, Revision, add_commands
from kvtransfer_services.engine.settings import EngineSettings
from kvtransfer_services.router.scheduling.policy import POLICIES, policy_named
from kvtransfer_services.router.settings import RouterSettings
from kvtransfer_services.worker.settings import WorkerSettings

_SHAPES = "mla64, mla16, gqa, vllm-gqa, reshard, short or dcp."
_LinkSpeed = Annotated[float, Field(ge=0.01, le=1000)]
_LINK = "Gbit/s to which a network of the benchmark's own is shaped."
_Work = Literal["prefill", "decode", "attention", "handoff", "memory"]
_StoreWork = Literal["memory", "gpu", "disk", "readers", "lookup", "busy", "ttft"]
_TOKENS = {"prefill": 1000, "decode": 129, "attention": 4096, "handoff": 8192, "memory": 32_768}
_RouterWork = Literal["latency", "streams", "fairness", "decision", "memory"]
_COUNTS = {"latency": 1000, "streams": 1000, "fairness": 1000, "decision": 256, "memory": 100_000}
_OVERLAP = """\
{bytes:,} bytes take {transfer_ms:,.0f} ms at {link_speed:g} Gbit/s.
Pulled after prefill: first token in {serial_first_token_ms:,.0f} ms, \
{serial_wait_ms:,.0f} ms after prefill's end.
Pulled during prefill: first token in {overlapped_first_token_ms:,.0f} ms, \
{overlapped_wait_ms:,.0f} ms after prefill's end.
{hidden:.0%} of the transfer is hidden."""
_Repeats = Annotated[Count, Field(le=1 << 20), "Timed runs."]


def transfer(
    shape: Annotated[Names, f"{_SHAPES} Or several, with commas."] = ("mla64",),
    transport: Annotated[Literal["auto", "local", "ucx", "zmq"], "What moves the KV."] = "auto",
    device: Annotated[Literal["cpu", "cuda"], "Where both pools are."] = "cpu",
    threads: Annotated[Count, Field(le=1024), "For our copy and for the limit's."] = 2,
    tokens: Annotated[Count | None, "In place of the shape's."] = None,
    run: Annotated[Count, "Blocks come in runs of this many."] = 1,
    load: Annotated[
        Literal["idle", "ops", "python"],
        "What else both processes do: small torch calls, or Python.",
    ] = "idle",
    repeats: _Repeats = 15,
    peers: Annotated[bool, "Also run NIXL, and beside zmq Mooncake."] = False,
    verify_checksums: Annotated[bool, "Compare all pulled KV with its source."] = False,
    link_speed: Annotated[_LinkSpeed | None, _LINK] = None,
    chart: Annotated[Path | None, "Also draw a .png or .svg file."] = None,
    as_json: Json = False,
) -> None:
    """Move one request's KV between two processes, and verify every byte."""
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
        isolate(link_speed)

    from kvtransfer_services.bench.transfer import chart as charts
    from kvtransfer_services.bench.transfer.baselines import load_peers
    from kvtransfer_services.bench.transfer.measure import measure

    if peers:
        load_peers(rivals, tcp=transport == "zmq")
    options = {"transport": transport, "threads": threads, "verify_checksums": verify_checksums}
    results = []
    for name in names:
        results.append(
            result := measure(name, tokens, device, rivals, run, repeats, load, **options)
        )
        if link_speed and (best := iperf3_gb_per_s()):
            result["iperf3_gb_per_s"] = best
        if not as_json:
            charts.show(result)
    if as_json:
        print(json.dumps(results[0] if len(results) == 1 else {"results": results}))
    if chart:
        charts.save(results, chart)
    if not all(result["verified"] for result in results):
        raise CorruptDataError("the destination does not hold exactly the source's bytes")


def plan(
    shape: Annotated[str, _SHAPES] = "mla16",
    repeats: _Repeats = 101,
    as_json: Json = False,
) -> None:
    """Time the planning of requests from 4,096 to a million tokens."""
    from kvtransfer_services.bench.transfer.measure import planning
    from kvtransfer_services.bench.transfer.shapes import SHAPES

    plans = [planning(SHAPES[_shape(shape)], 4096 * 4**power, repeats) for power in range(5)]
    row = "{tokens:>9,} tokens {median_ms:8.3f} ms {peak_bytes:>11,} bytes"
    lines = [row.format_map(each) for each in plans]
    print(json.dumps({"shape": shape.lower(), "plans": plans}) if as_json else "\n".join(lines))


def overlap(
    model: Model = DEMO_MODEL,
    revision: Revision = None,
    tokens: Annotated[Count, Field(ge=2), "The prompt's length."] = 1000,
    link_speed: Annotated[_LinkSpeed, _LINK] = 1,
    repeats: _Repeats = 5,
    as_json: Json = False,
) -> None:
    """Measure how much of a transfer over a slow link hides behind prefill."""
    from kvtransfer import WorkerClient
    from kvtransfer_services.bench.engine import overlap as measure
    from kvtransfer_services.cli.local.cluster import ClusterSpec, download, running

    commit = download(model, True, revision)  # The namespace reaches no hub.
    isolate(link_speed)
    worker = WorkerSettings(role="decode", model=model, revision=commit, port=0, transport="zmq")
    spec = ClusterSpec(RouterSettings(model=model, revision=commit, port=0), worker)
    with running(spec) as cluster:
        at = {member.role: str(member.address) for member in cluster.members}
        with WorkerClient(at["prefill"]) as prefill, WorkerClient(at["decode"]) as decode:
            result = measure(prefill, decode, tokens, repeats)
    print(json.dumps(result) if as_json else _OVERLAP.format(**result, link_speed=link_speed))


def _shape(name: str) -> str:
    """Return the name of a shape as the benchmarks spell it."""
    from kvtransfer_services.bench.transfer.shapes import SHAPES

    if name.lower() not in SHAPES:
        raise ConfigError(f"--shape is {name}; choose from {', '.join(SHAPES)}")
    return name.lower()


def engine(
    work: Annotated[_Work, "What to measure."],
    /,
    model: Annotated[Text, "A name, a folder, or v2-lite: its shape, random weights."] = DEMO_MODEL,
    revision: Revision = None,
    device: Device = "auto",
    tokens: Annotated[Count | None, "In each prompt."] = None,
    batch: Annotated[Count, Field(le=1 << 16), "Requests at once."] = 8,
    peer_batch: Annotated[Count | None, "transformers' batch, if it is not --batch."] = None,
    compile_peer: Annotated[bool, "Also time transformers with a static cache."] = False,
    threads: Threads = None,
    repeats: _Repeats = 5,
    as_json: Json = False,
) -> None:
    """Time the embedded engine against transformers, or against a limit."""
    from kvtransfer_services.bench import engine as bench
    from kvtransfer_services.engine.startup import resolve_device

    settings = EngineSettings(
        model=model, revision=revision, device=device, threads=threads, max_num_seqs=batch
    )
    tokens, peer_batch = tokens or _TOKENS[work], peer_batch or batch
    where = resolve_device(device)
    if work in ("attention", "memory") and where.type != "cuda":
        raise ConfigError(f"--device is {where}, but the {work} benchmark needs a CUDA device")
    figures = {
        "prefill": lambda: bench.prefill(settings, tokens, repeats),
        "decode": lambda: bench.decode(settings, tokens, repeats, peer_batch, compile_peer),
        "attention": lambda: bench.attention(where, settings.block_size, tokens, batch),
        "handoff": lambda: bench.handoff(settings, tokens, repeats),
        "memory": lambda: bench.memory(settings, tokens),
    }[work]()
    _print_figures({"hardware": bench.hardware(where)} | figures, as_json)


def router(
    work: Annotated[_RouterWork, "What to measure."],
    /,
    model: Annotated[Text, "Only its tokenizer is loaded."] = DEMO_MODEL,
    tokens: Annotated[Count, Field(ge=64, le=100_000), "In each prompt."] = 1000,
    count: Annotated[Count | None, "Requests, streams, workers or prompts."] = None,
    peer_program: Annotated[str | None, "The vllm-router program, to compare."] = None,
    ssl_certfile: Annotated[str | None, "A self-signed certificate, to compare TLS."] = None,
    ssl_keyfile: Annotated[str | None, "Its key, if not in that file."] = None,
    as_json: Json = False,
) -> None:
    """Measure the router alone, against mock workers."""
    import uvloop

    from kvtransfer.model.checkpoint import Checkpoint
    from kvtransfer_services.bench import router as bench
    from kvtransfer_services.router.openai.tokenizer import Tokenizer

    count = count or _COUNTS[work]
    if work == "decision":
        figures = {"kvtransfer": bench.decision(tokens, count)}
    else:
        tokenizer = Tokenizer(Checkpoint.open(model))
        measure = getattr(bench, work)
        certificate = (ssl_certfile, ssl_keyfile or ssl_certfile) if ssl_certfile else None
        seats = bench.SEATS if work == "fairness" else 1 << 20
        with bench.subjects(model, peer_program, certificate, seats) as subjects:
            figures = {
                name: uvloop.run(measure(subject, tokenizer, tokens, count))
                for name, subject in subjects.items()
            }
    if as_json:
        print(json.dumps(figures))
        return
    print(f"{'':20}", *(f"{name:>12}" for name in figures))
    for row in figures["kvtransfer"]:
        print(f"{row:20}", *(f"{column[row]:12,.2f}" for column in figures.values()))


def store(
    work: Annotated[_StoreWork, "What to measure."],
    /,
    folder: Annotated[DirectoryPath | None, "A folder on the disk to time."] = None,
    peers: Annotated[bool, "With memory: also Mooncake."] = False,
    tokens: Annotated[Count | None, "In the prefix: 4,096 for memory, or else 20,480."] = None,
    repeats: _Repeats = 9,
    as_json: Json = False,
) -> None:
    """Time the store's gets, puts and lookups, or a stored prefix's first token."""
    tokens = tokens or (4096 if work == "memory" else 20_480)
    if tokens % (step := 256 if work in ("memory", "gpu") else 2560):
        raise ConfigError(f"--tokens is {tokens}; make it a multiple of {step}, for whole entries")
    if peers:
        isolate(None)  # Mooncake listens on every address that it finds.
    from kvtransfer_services.bench import store as bench
    from kvtransfer_services.engine.startup import resolve_device

    if work == "gpu" and resolve_device("auto").type != "cuda":
        raise ConfigError("the gpu benchmark needs a CUDA device")
    figures = {
        "memory": lambda: bench.from_memory(tokens, repeats, peers),
        "gpu": lambda: bench.with_gpu(tokens, repeats),
        "disk": lambda: bench.from_disk(folder, tokens, repeats),
        "readers": lambda: bench.cold_readers(folder, tokens),
        "busy": lambda: bench.busy_lookups(folder, tokens, repeats),
        "lookup": lambda: bench.lookups(repeats),
        "ttft": lambda: bench.first_token(DEMO_MODEL, repeats),
    }[work]()
    _print_figures(figures, as_json)


def trace(
    file: Annotated[Path, "Requests in Mooncake's JSON Lines format."],
    /,
    prefill: Annotated[Count, Field(le=1 << 16), "Prefill workers."] = 8,
    decode: Annotated[Count, Field(le=1 << 16), "Decode workers."] = 8,
    cache_tokens: Annotated[Integer, "In each worker's cache."] = 3_000_000,
    prefill_rate: Annotated[Rate, Field(ge=1), "Tokens/s of a prefill worker."] = 10_000,
    hash_tokens: Annotated[Count, "Tokens for each of hash_ids."] = 512,
    store_tokens: Annotated[Integer, "In a store that all workers share. 0 is no store."] = 0,
    store_rate: Annotated[Rate, Field(ge=1), "Tokens/s that a worker loads from it."] = 160_000,
    policy: Annotated[Word | None, f"{', '.join(POLICIES)}. By default, each of them."] = None,
    as_json: Json = False,
) -> None:
    """Replay a trace in simulated time through the router's policy and index."""
    from kvtransfer_services.bench.trace import Scenario, read_trace, simulate

    policies = POLICIES if policy is None else {policy: policy_named(policy)}
    arrivals = read_trace(file, hash_tokens)
    scenario = Scenario(
        prefill, decode, cache_tokens, prefill_rate, hash_tokens, store_tokens, store_rate
    )
    outcomes = {name: simulate(arrivals, scenario, each) for name, each in policies.items()}
    if as_json:
        first = next(iter(outcomes))
        about = {"simulated": True, "cost_model": scenario.cost_model, "policy": first}
        print(json.dumps(about | outcomes[first] | {"policies": outcomes}))
        return
    print(f"A simulation of {len(arrivals):,} requests on {prefill}P{decode}D. No model ran.\n")
    print("policy       hit rate   skew  TTFT mean   TTFT p99  decode hit rate   skew")
    row = "{:12} {hit_rate:8.1%} {load_skew:6.2f} {ttft_mean_s:8.2f} s {ttft_p99_s:8.2f} s "
    row += "{decode_hit_rate:16.1%} {decode_load_skew:6.2f}"
    for name, outcome in outcomes.items():
        print(row.format(name, **outcome))
        if store_tokens:
            print(f"{'  the store':12} {outcome['store_hit_rate']:8.1%}")
    print("", textwrap.fill(f"Cost model: {scenario.cost_model}", 80), sep="\n")


def _print_figures(figures: Figures, as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures))
        return
    width = max(map(len, figures))
    for name, value in figures.items():
        print(f"{name:{width}} ", f"{value:,.3f}" if isinstance(value, float) else value)


app = typer.Typer(help="Measure speed against a limit in the same run.", no_args_is_help=True)
add_commands(app, transfer, plan, overlap, engine, router, store, trace)
