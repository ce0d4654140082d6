"""`recolor`, the one command of the colour-sensitive method."""

from typing import Annotated

from typer import Argument, Option, Typer

from greyreid import core
from greyreid.launch.commands.base import Command
from greyreid.launch.commands.options import DataOption, DeviceOption
from greyreid.launch.output import print_line

app = Typer()


@app.command("recolor", cls=Command)
def recolor_dataset(
    model_path: Annotated[
        str, Argument(metavar="MODEL", description="A run or a model of the `ctgan` recipe.")
    ],
    data: DataOption,
    output_directory: Annotated[
        str, Option("--out", metavar="DIR", description="The directory for the generated images.")
    ],
    color_count: Annotated[
        int,
        Option(
            "--colors",
            metavar="N",
            description="The number of outfits (pairs of upper and lower colours) per identity.",
        ),
    ] = 7,
    image_count: Annotated[
        int | None,
        Option(
            "--images",
            metavar="N",
            show_default="all",
            description="The maximum number of images per identity and outfit.",
        ),
    ] = None,
    strength: Annotated[
        float,
        Option(
            metavar="S",
            description=(
                "The fraction of the way from the original colour to the target colour. Below 1, "
                "outfits differ more subtly."
            ),
        ),
    ] = 1,
    keep_lightness: Annotated[
        bool, Option("--keep-lightness", description="Change only the hue.")
    ] = False,
    device: DeviceOption = None,
) -> None:
    """Recolour the training images' clothes with a trained CTGAN."""
    from greyreid.core.methods.color.recolor import generate_fakes

    core.keep_freed_memory()
    fake_count = generate_fakes(
        model_path,
        data,
        output_directory,
        color_count,
        image_count,
        device,
        strength,
        keep_lightness,
    )
    print_line(f"{output_directory} contains {fake_count:,} fakes.")
