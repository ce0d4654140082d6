"""Row filters for a boxes file: by camera, class, ignore flag and occlusion."""

import re

import numpy as np

from greyreid.core.data.video.boxes.sources import BoxSource, read_lines
from greyreid.core.data.video.boxes.table import BoxTable
from greyreid.core.runtime.errors import UserError

PEDESTRIAN_CLASS_NAMES = {"person", "persons", "people", "pedestrian", "pedestrians", "human"}
MIN_VISIBILITY = 0.5
VISIBLE, OCCLUDED, UNKNOWN = np.arange(3, dtype=np.int8)


def find_ignored_rows(table: BoxTable) -> np.ndarray:
    """Return a mask of the rows that ground truth marks to be ignored."""
    is_ignored = np.zeros(len(table), bool)
    if "ignored" in table.columns:
        is_ignored |= table.columns["ignored"] == 1
    if _has_ground_truth_flags(table):
        is_ignored |= table.columns["confidence"] == 0
    return is_ignored


def get_occlusion(table: BoxTable) -> np.ndarray:
    """Return int8 [N]: `VISIBLE`, `OCCLUDED`, or `UNKNOWN` where the file has no value."""
    occlusion = np.full(len(table), UNKNOWN)
    visibility = table.columns.get("visibility")
    last_column = table.columns.get("visibility_or_index")
    if last_column is not None and _is_ground_truth(table) and not (last_column > 1).any():
        visibility = last_column
    if visibility is not None and (visibility > 0).any():  # all 0 or -1 is a placeholder
        if ((visibility > 0) & (visibility < 1)).any():  # otherwise 1 is only a tool's default
            occlusion[visibility >= MIN_VISIBILITY] = VISIBLE
        occlusion[(visibility >= 0) & (visibility < MIN_VISIBILITY)] = OCCLUDED
    if "occluded" in table.columns:
        occlusion[table.columns["occluded"] == 1] = OCCLUDED
    return occlusion


def select_camera(table: BoxTable, source: BoxSource, camera: str) -> tuple[np.ndarray, str]:
    """Return a mask of the rows of `camera`, or of the file's only camera, and its name there."""
    names = [name.strip() for name in table.cameras]
    keys = [_get_camera_key(name) for name in names]
    key = keys[0] if len(set(keys)) == 1 else _get_camera_key(camera)
    if key not in keys:
        raise UserError(
            f"{source.path} has the boxes of the cameras {', '.join(sorted(names)):.300}; pass one "
            f"of them as --camera, not {camera}"
        )
    return np.equal(keys, key)[table.columns["camera"]], names[keys.index(key)]


def select_class(
    table: BoxTable, source: BoxSource, is_candidate: np.ndarray, class_name: str | None
) -> tuple[np.ndarray, str]:
    """Return a mask of the rows of one class, and that class's name.

    Args:
        table: It has a class column.
        source: The file that `table` was read from.
        is_candidate: The rows that are otherwise kept; their classes are the choices.
        class_name: A name or an id. None selects the person class, or the only class.
    """
    codes = table.columns["class"]
    labels_path = source.path.with_name("labels.txt")  # CVAT's names of the classes, from 1
    has_labels = _is_ground_truth(table) and labels_path.is_file()
    class_names = [line.strip() for line in read_lines(labels_path)] if has_labels else []
    labels = [_parse_class(cells, class_names) for cells in table.classes]
    is_present = np.zeros(len(labels), bool)
    is_present[codes[is_candidate]] = True
    choices = {label for label, present in zip(labels, is_present, strict=True) if present}
    requested = _parse_class((class_name,), []) if class_name else None
    has_names = any(name for _, name in choices)
    if requested and requested[0] is not None:
        selected = {label for label in choices if label[0] == requested[0]}
    elif requested and (has_names or requested[1] not in PEDESTRIAN_CLASS_NAMES):
        selected = {label for label in choices if label[1] == requested[1]}
    elif len(choices) == 1:
        selected = choices
    elif has_names:
        selected = {label for label in choices if label[1] in PEDESTRIAN_CLASS_NAMES}
    else:
        selected = _infer_pedestrian_class(table, source, labels, choices)
    if not selected:
        problem = (
            f"none is {class_name}" if class_name else "it is not clear which is the person class"
        )
        raise UserError(
            f"{source.path} has the classes {_format_classes(choices):.300}, and {problem}; pass "
            "one of them with --class"
        )
    return np.array([label in selected for label in labels])[codes], _format_classes(selected)


ClassLabel = tuple[int | None, str]  # a class's id and its name, where known


def _parse_class(cells: tuple[str, ...], class_names: list[str]) -> ClassLabel:
    class_id, name = None, ""
    for cell in (cell.strip() for cell in cells):
        if (number := _parse_id(cell)) is not None:
            class_id = number
        else:
            name = cell or name
    if class_id is not None and 1 <= class_id <= len(class_names):
        name = class_names[class_id - 1]
    return class_id, name.casefold()


def _infer_pedestrian_class(
    table: BoxTable, source: BoxSource, labels: list[ClassLabel], choices: set[ClassLabel]
) -> set[ClassLabel]:
    """Return the first of unnamed classes, counted from 0 or 1, unless its shape contradicts."""
    first_ids = (0,) if source.box_format == "ultralytics" else (0, 1)
    first = next(((i, "") for i in first_ids if (i, "") in choices), None)
    if first is None:
        return set()
    sample = {role: column[:: len(table) // 10_000 + 1] for role, column in table.columns.items()}
    is_upright = sample["bottom"] - sample["top"] > sample["right"] - sample["left"]
    is_first = np.array([label == first for label in labels])[sample["class"]]
    is_wide = 2 * (is_upright & is_first).sum() < is_first.sum()
    return set() if is_wide and (is_upright & ~is_first).any() else {first}


def _format_classes(labels: set[ClassLabel]) -> str:
    names = (" ".join(str(part) for part in label if part not in (None, "")) for label in labels)
    return ", ".join(sorted(names))


def _parse_id(text: str) -> int | None:
    """Return the number in `text`, which pandas or NumPy may have written as a float."""
    is_number = re.fullmatch(r"-?\d{1,9}([.,]\d*)?(e\+0\d)?", text, re.IGNORECASE)
    return int(float(text.replace(",", "."))) if is_number else None


def _get_camera_key(name: str) -> str:
    """Return one key for 3, c003, cam3 and camera_0003."""
    number = _parse_id(re.sub(r"^(camera|cam|c)[-_ ]?", "", name.casefold()))
    return name.casefold() if number is None else str(number)


def _has_ground_truth_flags(table: BoxTable) -> bool:
    """Return whether the confidence is 1 or 0, for "evaluate" or "ignore". All 0 is no flag."""
    flags = table.columns.get("confidence")
    return flags is not None and bool(flags.any() and ((flags == 0) | (flags == 1)).all())


def _is_ground_truth(table: BoxTable) -> bool:
    """Return whether the rows have flags and 1-based classes, as MOT17 and CVAT write them."""
    has_class_zero = any(_parse_class(cells, [])[0] == 0 for cells in table.classes)
    return _has_ground_truth_flags(table) and not has_class_zero
