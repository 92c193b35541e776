"""What users may rely on is in public.txt. A release may add to it, and never take away.

After an addition: python -m tests.test_public > tests/public.txt
"""

import inspect
import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import kvtransfer
from kvtransfer.cache.views import Options
from kvtransfer.layout.arrange import Arrangement
from kvtransfer.rpc.status import kinds
from kvtransfer.rpc.v1 import connector_pb2, layout_pb2, store_pb2, worker_pb2
from kvtransfer_services.cli import app

INTERNAL = {
    **dict.fromkeys(["Handoff", "Logprobs", "Report", "Sampling", "Step"], "from_proto to_proto"),
    "WorkerInfo": "from_proto to_proto",
    "Group": "live owner row rows token",
    "KVLayout": "extent index tensors",
    "Offer": "__init__",
    "Plane": "axes dense end",
    "Prefill": "__init__",
    "AsyncPrefill": "__init__",
    "Prompt": "digest of",
    "Pull": "__init__",
    "Sharding": "heads layers replica",
    "Ticket": "__init__ check_matches check_trusted prompt_digest signed sources",
    "Trust": "accepts allows beyond_loopback certificates check_bind tokens",
}
ATTRIBUTES = {
    "AsyncPrefill": "cached_tokens ticket",
    "Connector": "cache",
    "Offer": "ticket",
    "PagedCache": "blocks device layout tensors",
    "Prefill": "cached_tokens ticket",
}
"""Those that a constructor sets, and so no class shows."""
PROTOCOLS = ("__init__", "__await__", "__bytes__", "__enter__", "__aenter__", "__len__")


def signature(function):
    whole = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return re.sub(r"<function .*? at \w+>", "...", str(inspect.Signature(kept)))


def python():
    errors = sorted(set(kvtransfer.__all__) & set(vars(kvtransfer.errors)))
    for name in sorted(set(kvtransfer.__all__) - {"errors", *errors}):
        kind, internal = getattr(kvtransfer, name), INTERNAL.get(name, "").split()
        values = ATTRIBUTES.get(name, "").split()
        values += [field.name for field in fields(kind)] if is_dataclass(kind) else []
        ours = [base for base in kind.__mro__ if base.__module__.startswith("kvtransfer")]
        for member in sorted({member for base in ours for member in vars(base)}):
            if member not in internal and (member in PROTOCOLS or member[0] != "_"):
                if inspect.isfunction(found := getattr(kind, member)) or inspect.ismethod(found):
                    yield f"{name}.{member}".removesuffix(".__init__") + signature(found)
                else:
                    values.append(member)
        if values := sorted(set(values) - set(internal)):
            yield f"{name}: {' '.join(values)}"
    yield f"**arrangement: {' '.join(sorted(Arrangement.__annotations__))}"
    yield f"**options of from_views: {' '.join(sorted(Options.__annotations__))}"
    yield f"errors in kvtransfer: {' '.join(getattr(kvtransfer, name).__name__ for name in errors)}"
    for kind in kinds(kvtransfer.errors.KVTransferError):
        if kind.__module__ == "kvtransfer.errors":
            yield f"errors.{kind.__name__}({kind.__base__.__name__}): {kind.reason}"


def options(command, path):
    yield f"{path}: {' '.join(sorted(each.opts[0] for each in command.params))}".rstrip()
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from options(below, f"{path} {name}")


def proto():
    def field(each):
        scalar = FieldDescriptorProto.Type.Name(each.type).removeprefix("TYPE_").lower()
        return (
            f"{each.number}={each.name}:{each.message_type.name if each.message_type else scalar}"
        )

    for file in (each.DESCRIPTOR for each in (layout_pb2, connector_pb2, worker_pb2, store_pb2)):
        for service in file.services_by_name.values():
            for rpc in service.methods:
                reply = "stream " * rpc.server_streaming + rpc.output_type.name
                yield f"rpc {rpc.full_name}({rpc.input_type.name}): {reply}"
        for message in file.message_types_by_name.values():
            yield " ".join([f"message {message.name}:", *map(field, message.fields)])


def surface():
    return [*python(), *options(typer.main.get_command(app), "kvtransfer"), *proto()]


def test_the_public_surface_is_the_one_on_record():
    assert surface() == Path(__file__).with_name("public.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
