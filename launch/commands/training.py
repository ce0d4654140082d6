"""`recipes`, `train` and `sweep`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NewType

from typer import Argument, BadParameter, Option, Typer

from greyreid import core
from greyreid.core.runtime.errors import escape_control_characters
from greyreid.launch.commands.base import Command
from greyreid.launch.commands.options import (
    DataListOption,
    OverridesArgument,
    RecipeArgument,
    TrustCodeOption,
    list_recipe_names,
)
from greyreid.launch.output import print_line, print_scores, print_table
from greyreid.launch.spaces import list_space_names, load_space

if TYPE_CHECKING:
    from greyreid.cluster.sweeps.plan import Sweep

Seeds = NewType("Seeds", list[int])

app = Typer()


def _parse_seeds(text: str) -> Seeds:
    """Return the distinct integers of the comma-separated `text`, in order."""
    try:
        return Seeds(list(dict.fromkeys(int(seed) for seed in text.split(","))))
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of integers, such as 0,1,2") from None


@app.command("recipes", cls=Command)
def print_recipes(
    name: Annotated[
        str | None,
        Argument(
            metavar="NAME",
            autocompletion=list_recipe_names,
            description="A recipe's name or YAML file, to print with all its settings.",
        ),
    ] = None,
) -> None:
    """List the built-in recipes, or print one as YAML."""
    from greyreid.core.config.loading import (
        RECIPE_DIRECTORY,
        format_recipe,
        list_yaml_files,
        load_recipe,
    )

    if name:
        print(format_recipe(load_recipe(name)), end="")
        return
    rows = [
        [recipe_name, path.read_text("utf-8").split("\n")[0].removeprefix("# ")]
        for recipe_name, path in list_yaml_files(RECIPE_DIRECTORY).items()
    ]
    print_table(rows, left_aligned_count=2)


@app.command("train", cls=Command)
def train_model(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    *,
    data: DataListOption,
    run_directory: Annotated[str, Option("--out", metavar="RUN", description="The run directory.")],
    trust_code: TrustCodeOption = False,
) -> None:
    """Train a model, or resume an unfinished run.

    The same command resumes from the run's last checkpoint. The model is written to `RUN/model`.
    For several GPUs, start it with `deepspeed --module greyreid.launch train`.
    """
    from greyreid.cluster.runs import records
    from greyreid.core.runtime.progress import is_first_rank

    # Validate the recipe before DeepSpeed's slow import.
    overrides = _collect_overrides(overrides, trust_code)
    config = records.load_job_config(Path(run_directory), recipe, overrides)

    from greyreid.cluster import train

    core.keep_freed_memory()
    scores = train(config, data, run_directory)
    if is_first_rank():
        if scores:
            print_scores({"": scores})
        print_line(f"The model is in {Path(run_directory, 'model')}.")


@app.command("sweep", cls=Command)
def sweep_settings(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    *,
    data: DataListOption,
    sweep_directory: Annotated[
        str, Option("--out", metavar="DIR", description="The sweep directory.")
    ],
    space: Annotated[
        str,
        Option(
            metavar="SPACE",
            autocompletion=list_space_names,
            description=(
                "The settings to vary: a YAML file, the built-in search `lambda-margin`, or a "
                "GreyReID paper's grid from `table-4` to `table-14`."
            ),
        ),
    ],
    trial_count: Annotated[
        int | None,
        Option(
            "--trials",
            metavar="N",
            show_default="20",
            description="The number of trials in a search.",
        ),
    ] = None,
    seeds: Annotated[
        Seeds | None,
        Option(
            metavar="0,1,2",
            parser=_parse_seeds,
            description="Run each combination of a grid's settings once with each of these seeds.",
        ),
    ] = None,
    gpus_per_trial: Annotated[
        float | None,
        Option(
            metavar="G",
            show_default="1 per worker",
            description=(
                "GPUs for each trial. A fraction shares a GPU. 0, the default without GPUs, uses "
                "one CPU core per worker."
            ),
        ),
    ] = None,
    worker_count: Annotated[
        int | None,
        Option(
            "--workers",
            metavar="W",
            show_default="one per GPU",
            description="The number of training processes for each trial, on one node.",
        ),
    ] = None,
    report_test_scores: Annotated[
        bool,
        Option(
            "--test",
            description="For a grid: train on all training identities, report test scores, and "
            "select no best settings.",
        ),
    ] = False,
    print_commands: Annotated[
        bool,
        Option("--print", description="For a grid: print its `train` commands, and run none."),
    ] = False,
    trust_code: TrustCodeOption = False,
) -> None:
    """Run a hyperparameter search, or a grid of settings, on Ray.

    Trials are compared by mAP on validation identities, and the best settings are written to
    `DIR/best.yaml`. The same command resumes an interrupted sweep.
    """
    from greyreid.cluster.sweeps.plan import Sweep

    sweep = Sweep.from_arguments(
        recipe,
        data,
        sweep_directory,
        load_space(space),
        _collect_overrides(overrides, trust_code),
        trial_count,
        seeds,
        report_test_scores or print_commands,
    )
    if print_commands:
        _print_train_commands(sweep, sweep_directory)
        return

    from greyreid.cluster.sweeps.search import run_sweep
    from greyreid.launch.run_table import print_run_table

    rows = run_sweep(sweep, gpus_per_trial, worker_count, cli_module="greyreid.launch")
    print_run_table(rows)
    if not sweep.reports_test:
        print_line(f"The best settings are in {Path(sweep_directory, 'best.yaml')}.")


def _collect_overrides(overrides: list[str] | None, trust_code: bool) -> list[str]:
    all_overrides = list(overrides or [])
    if trust_code:
        all_overrides.append("model.trust_code=true")
    return all_overrides


def _print_train_commands(sweep: "Sweep", sweep_directory: str) -> None:
    for arguments in sweep.list_train_commands():
        print(shlex.join(["greyreid", *arguments]))
    if sweep.base_config.tracking.enabled and not sweep.has_tracking_server:
        note = (
            "Jobs on several nodes cannot share an SQLite file, so afterwards run: "
            f"greyreid sync {shlex.quote(sweep_directory)}"
        )
        print(escape_control_characters(note), file=sys.stderr)
