"""`table` and `sync`, which read existing runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from greyreid import core
from greyreid.launch.commands.base import Command
from greyreid.launch.commands.options import JsonOption, TrustCodeOption
from greyreid.launch.output import print_json, print_line
from greyreid.launch.spaces import list_space_names, load_space

RunsArgument = Annotated[
    list[str], Argument(metavar="RUN", description="Run directories or sweep directories.")
]

app = Typer()


@app.command("table", cls=Command)
def compare_runs(
    directories: RunsArgument,
    space: Annotated[
        str | None,
        Option(
            metavar="SPACE",
            autocompletion=list_space_names,
            description="The sweep's grid, which supplies the row names and the paper's results.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="DATA",
            description=(
                "The dataset on which to compute the grid's `scorings` rows, which evaluate single "
                "branches or several models together. Repeat it to use several."
            ),
        ),
    ] = None,
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare runs in a table, averaged over seeds.

    Runs that differ only in their seed form one row, with the mean and the sample standard
    deviation of each score.
    """
    from greyreid.cluster.sweeps.tables import build_result_table
    from greyreid.launch.run_table import print_run_table

    core.keep_freed_memory()
    grid = load_space(space) if space else None
    rows = build_result_table(
        [Path(directory) for directory in directories], grid, data, trust_code
    )
    if as_json:
        print_json(rows)
    else:
        print_run_table(rows)


@app.command("sync", cls=Command)
def sync_runs(
    directories: RunsArgument,
    uri: Annotated[
        str | None,
        Option(
            metavar="URI",
            show_default="the run's own",
            description="The MLflow tracking URI to send to.",
        ),
    ] = None,
) -> None:
    """Upload runs' missing settings and metrics to MLflow."""
    from greyreid.cluster.tracking.mlflow_sync import sync_directory

    for directory in directories:
        sync_directory(Path(directory), uri)
        print_line(f"MLflow is up to date with {directory}.")
