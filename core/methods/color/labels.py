"""Clothing colour labels: from an attribute file, from a table's columns, or estimated."""

import re
import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from greyreid.core.data.readers.csv_files import read_columns
from greyreid.core.data.table import COLORS_FILE, DataSet, ImageTable
from greyreid.core.methods.color.estimate import estimate_colors
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import open_input
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

GARMENTS = ("upper", "lower")

# Maps an identity to its upper and lower colour names, each empty if unknown.
Outfits = dict[str, tuple[str, str]]

_MISSING_VALUES = {"unknown", "n/a", "na", "nan", "none", "null", "-", "?"}
_MAT_TRUE = 2  # the attribute files encode false as 1


def add_color_labels(
    datasets: list[DataSet], attributes_path: str | None
) -> tuple[list[ImageTable], dict[str, str]]:
    """Fill the colour columns of each dataset's training split.

    The first available source is used: `attributes_path`, the split's existing columns, the
    dataset's `colors.csv`, or an estimate from the images.

    Returns:
        The training splits, and metadata whose `colors` is `labelled` or `estimated`.
    """
    if attributes_path and len(datasets) > 1:
        raise UserError(
            f"data.attributes applies to one dataset, but there are {len(datasets)}; "
            f"put a {COLORS_FILE} in each instead"
        )
    tables, label_source = [], "labelled"
    for dataset in datasets:
        train, path = dataset.train, Path(attributes_path or dataset.directory / COLORS_FILE)
        if not attributes_path and (any(train.upper_colors) or any(train.lower_colors)):
            tables.append(normalize_colors(train))
            continue
        if attributes_path or path.is_file():
            outfits = _match_attributes(path, set(train.identities))
        else:
            logger.info(
                "The data has no colour labels, so they are estimated. "
                "Set data.attributes to supply labels."
            )
            outfits, label_source = estimate_colors(train), "estimated"
        row_outfits = np.array([outfits[identity] for identity in train.identities], object)
        upper, lower = row_outfits.reshape(-1, 2).T
        tables.append(normalize_colors(replace(train, upper_colors=upper, lower_colors=lower)))
    return tables, {"colors": label_source}


def normalize_colors(table: ImageTable) -> ImageTable:
    """Return `table` with canonical colour names: `Grey` becomes `gray`, and `n/a` empty."""
    upper, lower = (
        np.array(list(map(_normalize_color_name, column)), object)
        for column in (table.upper_colors, table.lower_colors)
    )
    return replace(table, upper_colors=upper, lower_colors=lower)


def get_garment_colors(table: ImageTable, garment: str) -> np.ndarray:
    """Return the column of colour names for `garment`, which is `upper` or `lower`."""
    return {"upper": table.upper_colors, "lower": table.lower_colors}[garment]


def read_attributes(path: Path) -> Outfits:
    """Read Lin et al.'s `.mat` file for Market-1501 or Duke, or a CSV file of identities."""
    if path.suffix.lower() == ".mat":
        return _read_mat_attributes(path)
    color_columns = [f"{garment}_color" for garment in GARMENTS]
    columns = read_columns(path, "identity", color_columns).columns
    if len(columns) == 1:
        raise UserError(f"{path} needs a column upper_color or lower_color")
    empty_column = [""] * len(columns["identity"])
    uppers, lowers = (
        map(_normalize_color_name, columns.get(name, empty_column)) for name in color_columns
    )
    outfits: Outfits = {}
    for identity, upper, lower in zip(columns["identity"], uppers, lowers, strict=True):
        if outfits.setdefault(identity, (upper, lower)) != (upper, lower):
            raise UserError(f"{path} has conflicting colours for identity {identity}; keep one row")
    return outfits


def _match_attributes(path: Path, identities: set[str]) -> Outfits:
    """Look up `identities` in an attribute file. Row `7` matches `0007`, unless `7` is one too."""
    attributes = read_attributes(path)
    unmatched = {
        _normalize_numeric_name(name): outfit
        for name, outfit in attributes.items()
        if name not in identities
    }
    outfits = {
        identity: attributes.get(identity)
        or unmatched.get(_normalize_numeric_name(identity), ("", ""))
        for identity in identities
    }
    upper_count = sum(1 for upper, _ in outfits.values() if upper)
    lower_count = sum(1 for _, lower in outfits.values() if lower)
    if upper_count == lower_count == 0:
        raise UserError(
            f"{path} has no colour for any training identity, such as {min(identities)!r}"
        )
    logger.info(
        f"{path} has {upper_count} upper and {lower_count} lower colours, "
        f"for {len(outfits)} identities."
    )
    return outfits


def _normalize_numeric_name(name: str) -> str:
    """Remove a number's thousands separators and leading zeros, which spreadsheets alter."""
    if re.fullmatch(r"\d{1,3}(\.(?!000)\d{3})+", name):
        name = name.replace(".", "")
    return (name.lstrip("0") or "0") if name.isdecimal() else name


@cache
def _normalize_color_name(name: str) -> str:
    return "" if name.lower() in _MISSING_VALUES else name.lower().replace("grey", "gray")


def _read_mat_attributes(path: Path) -> Outfits:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    outfits = {}
    try:
        with open_input(path) as file:
            contents = loadmat(file, simplify_cells=True)
        (attributes,) = (value for name, value in contents.items() if not name.startswith("__"))
        for fields in (attributes["train"], attributes["test"]):
            for i, identity in enumerate(np.atleast_1d(fields["image_index"])):
                flags = [name for name in fields if np.atleast_1d(fields[name])[i] == _MAT_TRUE]
                outfits[f"{int(identity):04}"] = (
                    _find_color(flags, "up"),
                    _find_color(flags, "down"),
                )
    except UserError:
        raise
    except (
        MatReadError,
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        NotImplementedError,
        zlib.error,
    ):
        raise UserError(f"{path} is not a Market-1501 or Duke attribute file") from None
    return outfits


def _find_color(flags: list[str], prefix: str) -> str:
    """Return the colour in a flag such as `upred`, or an empty string unless exactly one is set."""
    # The flags `up` and `down` themselves are garment lengths.
    colors = [name[len(prefix) :] for name in flags if name.startswith(prefix) and name != prefix]
    return colors[0] if len(colors) == 1 else ""
