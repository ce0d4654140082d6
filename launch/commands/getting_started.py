"""`demo` and `doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from greyreid.launch.commands.base import Command
from greyreid.launch.commands.options import OverridesArgument

app = Typer()


@app.command("demo", cls=Command)
def run_demo(
    overrides: OverridesArgument = None,
    output_directory: Annotated[
        str, Option("--out", metavar="DIR", description="The output directory.")
    ] = "runs/demo",
) -> None:
    """Train, adapt and link on synthetic data, with no download.

    Trains a small model and writes its HTML report. Then adapts it to a second synthetic site
    without labels, and links that site's tracks into identities.
    """
    from greyreid.launch import demo

    demo.run_demo(Path(output_directory), overrides or [])


@app.command("doctor", cls=Command)
def check_installation() -> None:
    """Check the devices, libraries and kernels.

    Prints versions and devices, and compares each kernel with its PyTorch reference. Exits with
    1 if a comparison fails.
    """
    from greyreid.launch import doctor

    if not doctor.run_diagnostics():
        raise Exit(1)
