"""`kvtransfer bench`: its commands. What they measure is in `kvtransfer_services.bench`."""

import typer

from kvtransfer_services.cli.bench import engine, router, store, trace, transfer

app = typer.Typer(help="Measure speed against a limit in the same run.", no_args_is_help=True)
app.command()(transfer.transfer)
app.command()(transfer.plan)
app.command()(transfer.overlap)
app.command()(engine.engine)
app.command()(router.router)
app.command()(store.store)
app.command()(trace.trace)
