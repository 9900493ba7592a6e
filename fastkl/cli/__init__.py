"""The `fastkl` command."""

import typer

from fastkl.cli import runs, studies

app = typer.Typer(
    help="Train one model across sites whose data is skewed, unequal and can't be pooled.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (studies.demo, runs.train, runs.reproduce, runs.report, runs.info):
    app.command()(command)
app.add_typer(studies.study, name="study")
