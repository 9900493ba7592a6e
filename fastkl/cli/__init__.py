"""The `fastkl` command."""

import logging
from typing import Annotated, Any

import typer
import typer.rich_utils
from typer.core import TyperGroup

import fastkl
from fastkl.cli import checking, members, network, runs, studies, terminal, using
from fastkl.cli.messages import showing_log

# Help and usage errors pass through the filter too, which would show their styles as text.
typer.rich_utils.COLOR_SYSTEM = None


class _PlainGroup(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        with terminal.plain_output():
            return super().main(*arguments, **options)


app = typer.Typer(
    cls=_PlainGroup,
    # Or echo would drop some escape codes from a name, where the filter shows them.
    context_settings={"color": True},
    help="Train one model across sites whose data is skewed, unequal and can't be pooled.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(studies.demo, runs.train, using.predict, using.evaluate, using.export),
    *(checking.check, members.serve, members.join, runs.compare),
    *(runs.reproduce, runs.report, runs.info),
):
    app.command()(command)
app.add_typer(network.network, name="network")
app.add_typer(studies.study, name="study")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fastkl {fastkl.__version__}")
        raise typer.Exit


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
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    if verbose:
        context.with_resource(showing_log(logging.INFO if verbose == 1 else logging.DEBUG))
