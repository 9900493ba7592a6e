"""The `fastkl` command."""

import logging
from typing import Annotated

import typer

from fastkl.cli import checking, network, runs, studies, using
from fastkl.cli.messages import showing_log

app = typer.Typer(
    help="Train one model across sites whose data is skewed, unequal and can't be pooled.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(studies.demo, runs.train, using.predict, using.evaluate, using.export),
    *(checking.check, network.serve, network.join, runs.compare),
    *(runs.reproduce, runs.report, runs.info),
):
    app.command()(command)
app.add_typer(network.network, name="network")
app.add_typer(studies.study, name="study")


@app.callback()
def _options(
    context: typer.Context,
    verbose: Annotated[
        int,
        typer.Option(
            "--verbose",
            "-v",
            count=True,
            metavar="",
            show_default=False,
            help="Show the log. Give it twice to see every round.",
        ),
    ] = 0,
) -> None:
    if verbose:
        context.with_resource(showing_log(logging.INFO if verbose == 1 else logging.DEBUG))
