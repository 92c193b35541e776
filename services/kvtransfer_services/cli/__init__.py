"""The `kvtransfer` program. A command imports what it needs when it runs, to keep --help fast."""

import sys
from typing import Annotated

import typer

from kvtransfer.errors import ConfigError, KVTransferError
from kvtransfer_services.cli import bench, doctor, plan, serving, status
from kvtransfer_services.cli.options import read_environment
from kvtransfer_services.daemon.process import ERROR_PREFIX, die_with_parent

app = typer.Typer(
    help="Layout-aware KV cache transfer for disaggregated LLM serving.",
    epilog="Every option can also come from KVTRANSFER_<OPTION>, such as KVTRANSFER_BLOCK_SIZE.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Plain help starts in half the time, and its errors fit in a log.
    context_settings={"max_content_width": 100},
)
app.command()(serving.demo)
app.command()(serving.up)
app.command()(serving.prefill)
app.command()(serving.decode)
app.command()(serving.router)
app.command()(serving.store)
app.command()(status.status)
app.command()(plan.plan)
app.command()(doctor.doctor)
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"kvtransfer {version('kvtransfer')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Show the version."
)


@app.callback()
def _program(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    die_with_parent()
    program = typer.main.get_command(app)
    read_environment(program)
    try:
        program(prog_name="kvtransfer")
    except KVTransferError as error:
        print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
