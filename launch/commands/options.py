"""Arguments and options that several commands share, with their parsers and completions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NewType

from typer import Argument, BadParameter, Option

from greyreid import core
from greyreid.launch.commands.base import reject_repetition

if TYPE_CHECKING:
    from greyreid.core.inference.model import Model

TIME_FORMATS = "seconds, or an ISO date and time"
_RECIPE_DIRECTORY = Path(core.__file__).parent / "config" / "recipes"

# Typer would read a plain `tuple` or `list` annotation as an option with several values.
ImageSize = NewType("ImageSize", tuple[int, int])
BranchNames = NewType("BranchNames", list[str])

# The library's own aliases are in modules that import torch. mypy checks that these match.
InputForm = Literal["normalized", "raw", "unit", "signed"]
ComputePrecision = Literal["auto", "fp32"]


def parse_image_size(text: str) -> ImageSize:
    """Return the (height, width) in `text`, such as `256x128`."""
    try:
        height, width = text.lower().replace("×", "x").split("x")
        return ImageSize((int(height), int(width)))
    except ValueError:
        raise BadParameter(f"{text!r} is not HEIGHTxWIDTH, such as 256x128") from None


def _parse_branches(text: str) -> BranchNames:
    return BranchNames(text.split(","))


def list_recipe_names() -> list[str]:
    """Return the built-in recipes' names, for shell completion."""
    return sorted(path.stem for path in _RECIPE_DIRECTORY.glob("*.yaml"))


ModelArgument = Annotated[
    str, Argument(metavar="MODEL", description="A run directory or a model directory.")
]
RecipeArgument = Annotated[
    str,
    Argument(
        metavar="RECIPE",
        autocompletion=list_recipe_names,
        description="A name from `greyreid recipes`, or a YAML file.",
    ),
]
OverridesArgument = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", description="Settings to override, such as `train.steps=1000`."),
]
DataOption = Annotated[
    str,
    Option(
        "--data",
        metavar="DATA",
        callback=reject_repetition,
        description="A dataset's directory, or a CSV table.",
    ),
]
DataListOption = Annotated[
    list[str],
    Option(
        "--data",
        metavar="DATA",
        description="A dataset's directory, or a CSV table. Repeat it to use several.",
    ),
]
BranchesOption = Annotated[
    BranchNames | None,
    Option(
        "--branches",
        metavar="A,B",
        parser=_parse_branches,
        show_default="all",
        description="Use only these branches (named parts of the embedding), such as `rgb,joint`.",
    ),
]
DeviceOption = Annotated[
    str | None,
    Option(
        "--device",
        metavar="DEVICE",
        show_default="the GPU, if there is one",
        description="`cpu`, `cuda` or `cuda:N`.",
    ),
]
PrecisionOption = Annotated[
    ComputePrecision,
    Option(
        "--precision",
        metavar="auto|fp32",
        description=(
            "Floating-point precision. `auto` is fp16 on a GPU, and bf16 on a CPU where that is "
            "native and accurate."
        ),
    ),
]
NoFlipOption = Annotated[
    bool,
    Option(
        "--no-flip",
        description="Disable flip averaging. A model that uses it then takes half the time.",
    ),
]
TrustCodeOption = Annotated[
    bool,
    Option(
        "--trust-code",
        description=(
            "Allow loading a model with a custom network class. This imports and runs that class's "
            "code."
        ),
    ),
]
JsonOption = Annotated[bool, Option("--json", description="Print the result as JSON.")]


def load_inference_model(
    path: str,
    branches: BranchNames | None,
    no_flip: bool,
    device: str | None,
    precision: ComputePrecision,
    trust_code: bool,
) -> "Model":
    """Load the model at `path` with the shared options, and tune the allocator for inference."""
    core.keep_freed_memory()
    return core.load_model(
        path,
        device=device,
        branches=branches,
        trust_code=trust_code,
        precision=precision,
        flip=not no_flip,
    )
