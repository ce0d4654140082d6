"""The pixel scalings that exported and imported graphs can take as input."""

from typing import Literal

from greyreid.core.runtime.errors import UserError
from greyreid.kernels import Palette

InputFormat = Literal["normalized", "raw", "unit", "signed"]

INPUT_FORMATS: dict[InputFormat, Palette] = {
    "normalized": Palette(("rgb",)),  # by ImageNet's mean and standard deviation
    "raw": Palette(("rgb",), (0, 0, 0), (1 / 255, 1 / 255, 1 / 255)),  # 0…255
    "unit": Palette(("rgb",), (0, 0, 0), (1, 1, 1)),  # 0…1
    "signed": Palette(("rgb",), (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),  # −1…1
}


def validate_input_format(name: str) -> None:
    """Raise `UserError` unless `name` is a key of `INPUT_FORMATS`."""
    if name not in INPUT_FORMATS:
        raise UserError(f"input must be one of {', '.join(INPUT_FORMATS)}, not {name!r}")
