"""The one settings mechanism.

A setting is a field of a frozen dataclass, which gives its type, its default and its checks. Here
it becomes the option `--field-name` and the variable `KVTRANSFER_FIELD_NAME`. A `Trust` stands for
its own fields.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from kvtransfer.rpc.trust import Trust
from kvtransfer_services.daemon.settings import flag

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Command = TypeVar("_Command", bound=Callable[..., None])
_Settings = TypeVar("_Settings", bound="DataclassInstance")

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]

# A command line is public, so the token has no option. Trust reads it from the environment.
_NOT_OPTIONS = ("role", "token")
_HELP = {
    "model": "A Hugging Face name or a folder.",
    "revision": "The branch, tag or commit of a Hugging Face name. A commit pins the weights.",
    "weights_id": "Your name for these weights, in place of a commit or a hash of the folder.",
    "served_model_name": "The name that clients ask for, in place of --model. It can repeat.",
    "host": "The address to listen on. Beyond loopback, needs KVTRANSFER_TOKEN or --insecure.",
    "port": "The port to listen on; 0 picks a free one.",
    "advertise_host": "The host by which other workers reach this one, if it is not --host.",
    "data_port": "The port for packed KV, over zmq or ucx; 0 picks a free one.",
    "http_port": "A port for /health, /ready and /metrics, over plain HTTP.",
    "insecure": "Go beyond loopback without a cluster token.",
    "token_file": "A file with the cluster token, or in a rotation two. Changes apply at once.",
    "tls_cert": "This daemon's certificate, in PEM. With it, calls and KV must be encrypted.",
    "tls_key": "The certificate's private key.",
    "tls_ca": "The authority that signed the other daemons' certificates.",
    "tls_name": "The name in the other daemons' certificates, if not the host that is dialled.",
    "tls_mutual": "Refuse gRPC callers without a certificate from --tls-ca.",
    "ssl_certfile": "The certificate for HTTPS, in PEM.",
    "ssl_keyfile": "That certificate's private key.",
    "ssl_ca_certs": "Refuse HTTPS clients without a certificate from this authority.",
    "prefill": "A prefill worker's host:port or vLLM's URL, or a name of many. It can repeat.",
    "decode": "A decode worker's host:port or vLLM's URL, or a name of many. It can repeat.",
    "policy": "cache-aware, least-load or round-robin.",
    "min_remote_tokens": "With fewer uncached tokens, decode prefills; 0 always disaggregates.",
    "max_queued": "The most requests that wait while every decode worker is full. More get 429.",
    "queue_timeout": "Seconds that a request may wait there.",
    "shutdown_timeout": "Seconds after SIGTERM in which requests in progress may finish.",
    "api_key": "The bearer token that clients must send.",
    "device": "auto, cpu, cuda or cuda:N.",
    "dtype": "auto, float32, bfloat16 or float16. auto is float32 on a CPU, else the model's.",
    "block_size": "Tokens in a KV block.",
    "num_blocks": "Blocks in the KV pool. By default, sized from the device's memory.",
    "max_model_len": "The most tokens of a prompt and its answer. By default, the model's.",
    "max_num_seqs": "The most sequences that run at once.",
    "max_num_batched_tokens": "The most tokens computed in one step.",
    "load_format": "auto, or dummy for random weights.",
    "threads": "CPU threads of each worker or store.",
    "transport": "auto, local, ucx or zmq. auto takes the fastest that works.",
    "ucx_devices": "The devices that ucx may use, such as mlx5_0:1,mlx5_1:1. By default, all.",
    "nixl_backend": "What carries the ucx transport: UCX, or LIBFABRIC for AWS's EFA.",
    "allow_lossy": "Accept KV whose conversion to this worker's dtype loses precision.",
    "verify_checksums": "Compare all pulled KV with its source by checksum, on any transport.",
    "max_requests": "The most requests that a worker holds, running or waiting.",
    "stall_timeout": "Seconds that a request may wait for space, its KV or its next token.",
    "peer_timeout": "Seconds of silence after which a worker is given up.",
    "lease_ttl": "Seconds for which offered KV outlives the last renewal of its lease.",
    "store": "A store's host:port.",
    "store_timeout": "Seconds that a request may wait for the store.",
    "via_store": "Hand KV from prefill to decode through the store alone.",
    "no_store": "Start no store.",
    "memory": "The store's memory tier, all taken at start-up. By default 4GiB, or half the free.",
    "disk": "A folder for the store's disk tier.",
    "disk_size": "The most that the disk tier may hold.",
    "backend": "A store that several share: valkey://HOST:PORT or mooncake://HOST:PORT.",
    "pool_port": "The first of 16 ports for KV, two for each model in use; 0 picks free ones.",
    "log_format": "json writes an object on each line.",
    "log_level": "debug adds a line for each request, without its text.",
    "prefill_workers": "How many prefill workers to start.",
    "decode_workers": "How many decode workers to start.",
    "prompt": "What to ask. By default, a question about a page of text.",
    "max_tokens": "The most tokens of the answer.",
}

Revision = Annotated[str | None, typer.Option(help=_HELP["revision"])]


def variable(name: str) -> str:
    return f"KVTRANSFER_{name.removeprefix('--').replace('-', '_').upper()}"


def option(
    name: str, kind: Any, default: object = MISSING, spelled: str | None = None
) -> Parameter:
    info = typer.Option(spelled or flag(name), help=_HELP[name])
    if kind == Sequence[str]:
        kind, default = list[str], []
    default = Parameter.empty if default is MISSING else default
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _fields(settings: "type[DataclassInstance]") -> Iterator[Field[Any]]:
    for field in fields(settings):
        yield from fields(Trust) if field.type is Trust else [field]


def options_of(settings: "type[DataclassInstance]", omit: Collection[str] = ()) -> list[Parameter]:
    return [
        option(field.name, field.type, field.default)
        for field in _fields(settings)
        if field.name not in (*_NOT_OPTIONS, *omit)
    ]


def takes(*options: Parameter) -> Callable[[_Command], _Command]:
    """Give options to a command that takes `**values`. Of two with one name, the last counts."""
    by_name = {option.name: option for option in options}

    def declare(command: _Command) -> _Command:
        vars(command)["__signature__"] = Signature(list(by_name.values()))
        command.__annotations__ = {name: by_name[name].annotation for name in by_name}
        return command

    return declare


def settings_from(kind: type[_Settings], values: Mapping[str, Any], **fixed: Any) -> _Settings:
    def given(kind: "type[DataclassInstance]") -> dict[str, Any]:
        return {field.name: values[field.name] for field in fields(kind) if field.name in values}

    if any(field.type is Trust for field in fields(kind)):
        fixed = {"trust": Trust.from_environment(**given(Trust))} | fixed
    return kind(**given(kind) | fixed)


def read_environment(command: Any) -> None:
    """Let every option of a command, and of those under it, also come from its variable."""
    for parameter in command.params:
        if parameter.param_type_name == "option" and not parameter.is_eager:  # As --version is.
            parameter.envvar = variable(max(parameter.opts, key=len))
            parameter.show_envvar = False
    for subcommand in getattr(command, "commands", {}).values():
        read_environment(subcommand)


def invocation(settings: "DataclassInstance") -> tuple[list[str], dict[str, str]]:
    """The arguments, and for secrets the variables, that give another process these settings."""
    arguments, secrets = [], {}
    flat = vars(settings) | vars(getattr(settings, "trust", settings))
    for field in _fields(type(settings)):
        value = flat[field.name]
        if value is None or value == field.default or field.name == "role":
            continue
        if field.name in ("token", "api_key", "backend"):
            secrets[variable(field.name)] = value
        elif value is True:
            arguments.append(flag(field.name))
        else:
            values = value if isinstance(value, list | tuple) else [value]
            arguments += [f"{flag(field.name)}={each}" for each in values]
    return arguments, secrets
