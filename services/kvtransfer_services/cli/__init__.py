"""The `kvtransfer` program. A command imports what it needs when it runs, to keep --help fast."""

import errno
import logging
import os
import sys
from typing import Annotated

import typer

from kvtransfer.errors import ConfigError
from kvtransfer_services.cli import bench, cache, checks, serving, status, workers
from kvtransfer_services.cli.local.child import die_with_parent
from kvtransfer_services.cli.options import add_commands
from kvtransfer_services.daemon.logs import TextFormatter
from kvtransfer_services.daemon.process import report

app = typer.Typer(
    help="Layout-aware KV cache transfer for disaggregated LLM serving.",
    epilog="Every option can also come from KVTRANSFER_<OPTION>, such as KVTRANSFER_BLOCK_SIZE.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Plain help starts in half the time.
    context_settings={"max_content_width": 100},
)
add_commands(app, serving.demo, serving.up, serving.prefill, serving.decode, serving.router)
add_commands(app, serving.store, status.status, checks.plan, checks.doctor)
app.add_typer(workers.app, name="workers")
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def _program(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"kvtransfer {metadata.version('kvtransfer')}")
        raise typer.Exit


def main() -> None:
    """Run the program, and end it with one message if it fails."""
    die_with_parent()
    if logging.lastResort:  # It prints the warnings of the commands that start no log.
        logging.lastResort.setFormatter(TextFormatter(colour=False))
    try:
        status = typer.main.get_command(app)(prog_name="kvtransfer", standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        if (message := error.format_message()).startswith("Usage:"):  # No command was given.
            print(message, file=sys.stderr)
            sys.exit(2)
        status = report(ConfigError(f"{message.rstrip('.')}; see --help"))
    except Exception as error:
        status = report(error)
        if getattr(error, "errno", None) == errno.ENOSPC:  # Python's last flush would fail again.
            os._exit(status)
    sys.exit(status or 0)
