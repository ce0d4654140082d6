"""Assigns a role to each column of a boxes file, by the header or by the format's positions."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from greyreid.core.runtime.errors import UserError

Columns = dict[str, int]  # column indices, by role

BOX_FORMATS = ("mot", "xyxy", "ultralytics", "supervision", "kitti", "ai-city")

SIZE_ROLES = ("left", "top", "width", "height")
CORNER_ROLES = ("left", "top", "right", "bottom")
CENTER_ROLES = ("center_x", "center_y", "width", "height")

_BOX = "(?:bb|bbox|box|rect|boundingbox)?"
# Each role's names, without case and punctuation. Within a role, earlier patterns win.
_NAME_PATTERNS = {
    "frame": ["(?:frame|frm)(?:id|idx|index|no|nr|num|number)?", "frames|fid|imageid"],
    "track": [
        "(?:track|tracker|tracking|tracklet)(?:id|no|nr|num|number)?|tid",
        "(?:obj|object|target|person)id|identity|pid",
        "id",
    ],
    "left": [f"{_BOX}(?:left|xmin|minx|x1|xtl|tlx|xleft|topleftx)", f"{_BOX}(?:x|x0|l)"],
    "top": [f"{_BOX}(?:top|ymin|miny|y1|ytl|tly|ytop|toplefty)", f"{_BOX}(?:y|y0|t)"],
    "right": [f"{_BOX}(?:right|xmax|maxx|x2|xbr|brx|xright|bottomrightx)"],
    "bottom": [f"{_BOX}(?:bottom|ymax|maxy|y2|ybr|bry|ybottom|bottomrighty)"],
    "center_x": [f"{_BOX}(?:cx|xc|xcent(?:er|re)|cent(?:er|re|roid)x)"],
    "center_y": [f"{_BOX}(?:cy|yc|ycent(?:er|re)|cent(?:er|re|roid)y)"],
    "width": [f"{_BOX}w", f"{_BOX}width"],
    "height": [f"{_BOX}h", f"{_BOX}height"],
    "class": ["(?:class|cls|category|label)(?:id|idx|index)", "class|cls|category|label|type"],
    "class_name": ["(?:class|cls|category|label)name|name"],
    "confidence": ["conf|confidence|score|notignored|flag"],
    "ignored": ["ignored?"],
    "visibility": ["vis|visibility|visibilityratio"],
    "occluded": ["occluded"],
    "camera": ["(?:cam|camera|source|stream)(?:id)?"],
}


def normalize_name(cell: str) -> str:
    """Return a header cell without case, punctuation and a unit in brackets."""
    return re.sub(r"[(\[](px|pixels?)[)\]]|[\W_]", "", cell.lower())


def is_column_name(cell: str) -> bool:
    """Return whether `cell` names any role."""
    name = normalize_name(cell)
    return any(re.fullmatch(p, name) for patterns in _NAME_PATTERNS.values() for p in patterns)


def find_named_columns(header: Sequence[str], source: object) -> Columns:
    """Return the columns that `header` names. `source` is the file, for messages."""
    names = [normalize_name(cell) for cell in header]
    if {"x0", "y0", "x1", "y1"} <= set(names):  # x1 is then the second corner
        names = [{"x1": "x2", "y1": "y2"}.get(name, name) for name in names]
    columns = {}
    for role, patterns in _NAME_PATTERNS.items():
        for pattern in patterns:
            indices = [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]
            if len(indices) > 1:
                raise UserError(
                    f"{source} has two columns that may be the {role}, {header[indices[0]]!r} and "
                    f"{header[indices[1]]!r}; rename or delete one"
                )
            if indices:
                columns[role] = indices[0]
                break
    if not {"frame", "track"} <= columns.keys() or get_geometry(columns) is None:
        raise UserError(
            f"{source} has the columns {', '.join(header):.500}. It needs frame and track, with "
            "left, top, width, height; or x_min, y_min, x_max, y_max; or cx, cy, w, h. With "
            "supervision's CSVSink, pass custom_data={'frame_index': index}"
        )
    return columns


def get_geometry(columns: Columns) -> tuple[str, ...] | None:
    """Return the four roles that give a box, or None if `columns` has no such four."""
    geometries = (CORNER_ROLES, CENTER_ROLES, SIZE_ROLES)
    return next((roles for roles in geometries if columns.keys() >= set(roles)), None)


def detect_format(rows: Sequence[list[str]]) -> str:
    """Return the format of a file with no header, from its first `rows`."""
    if len(rows[0]) in (17, 18) and rows[0][2][:1].isalpha():
        return "kitti"
    if 7 <= len(rows[0]) <= 10 and (numbers := _parse_numbers(rows)) is not None:
        # Read as MOT, camera and id would repeat, and the height would be the confidence.
        has_repeats = 2 * len(np.unique(numbers[:, :2], axis=0)) <= len(numbers)
        if has_repeats and not (numbers[:, 2] % 1).any() and np.median(numbers[:, 6]) > 1:
            return "ai-city"
    return "mot"


def find_positional_columns(box_format: str, rows: Sequence[list[str]]) -> Columns:
    """Return the columns of a file with no header, from its format and its first `rows`."""
    if box_format == "kitti":
        return assign_roles("frame", "track", "class_name", "", "", "", *CORNER_ROLES)
    if box_format == "ai-city":
        return assign_roles("camera", "track", "frame", *SIZE_ROLES)
    geometry = CORNER_ROLES if box_format == "xyxy" else SIZE_ROLES
    roles = ["frame", "track", *geometry, "confidence"][: max(6, len(rows[0]))]
    if 8 <= len(rows[0]) <= 10 and (numbers := _parse_numbers(rows)) is not None:
        # MOT15 has world coordinates where others have a class; VisDrone follows it with flags.
        is_flag = np.isin(numbers[:, 8:], (-1, 0, 1, 2))
        if not (numbers[:, 7] % 1).any() and (len(rows[0]) == 9 or is_flag.all()):
            roles.append("class")
            if len(rows[0]) == 9:
                roles.append("visibility_or_index")  # MOT17's and CVAT's, or BoxMOT's
    return assign_roles(*roles)


def assign_roles(*roles: str) -> Columns:
    """Return the columns of a row that has `roles` in order. An empty role is skipped."""
    return {role: index for index, role in enumerate(roles) if role}


def _parse_numbers(rows: Sequence[list[str]]) -> np.ndarray | None:
    """Return [N, columns] for the rows that are numbers like the first, or None if none is."""
    numbers = []
    for row in rows:
        with suppress(ValueError):  # `read_table` reports such a row by its line
            numbers.append([float(cell.replace(",", ".")) for cell in row])
    numbers = [row for row in numbers if len(row) == len(rows[0]) and np.isfinite(row).all()]
    return np.array(numbers) if numbers else None
