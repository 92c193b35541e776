"""`kvtransfer bench`: its commands. What they measure is in `kvtransfer_services.bench`."""

import typer

from kvtransfer_services.cli.bench import engine, router, store, trace, transfer
from kvtransfer_services.cli.options import add_commands

app = typer.Typer(help="Measure speed against a limit in the same run.", no_args_is_help=True)
add_commands(app, transfer.transfer, transfer.plan, transfer.overlap, engine.engine)
add_commands(app, router.router, store.store, trace.trace)
