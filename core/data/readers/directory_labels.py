"""Infers which level of a directory tree holds the identities, the cameras and the tracks."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.readers.file_names import is_one_to_one, parse_file_names
from greyreid.core.data.readers.traversal import list_subdirectories
from greyreid.core.data.table import ImageTable
from greyreid.core.runtime.errors import UserError, format_item_list

_CAMERA = re.compile(r"(cam|camera|cctv|channel)([ _-]*\d+.*|[ _-]+\w.*|(?-i:[A-Z]))", re.I)
_TRACK = re.compile(r"(t|trk|track|tracklet)[ _-]*(id)?[ _-]*\d+", re.I)
_DATE = re.compile(r"20\d\d[-_.]?\d\d[-_.]?\d\d")
_CLASS_NAMES = {"person", "persons", "pedestrian", "crops"}  # in a tracker's output
_GENERIC_NAMES = {"image", "images", "imgs", "img", "crops", "frames", "data", "person", "people"}
_MIN_TRACKS_PER_CAMERA = 5
_MAX_SIBLINGS_SAMPLED = 20

_Components = tuple[str, ...]  # the directory names from the top of the tree down to an image
_Labels = tuple[str, str, str]  # identity, camera, track


@dataclass(frozen=True)
class InferredLabels:
    """The result of `infer_labels`."""

    rows: ImageTable
    description: str  # states for the user where each label came from
    warnings: tuple[str, ...] = ()


def infer_labels(root: Path, images: Mapping[Path, list[str]]) -> InferredLabels:
    """Label `images` from their directory names and file names.

    Args:
        root: The dataset's directory.
        images: The image paths below each split's directory, or below `root` if it has no splits.

    Raises:
        UserError: Directory names and file names conflict, or the splits differ in depth.
    """
    paths = [path for split_paths in images.values() for path in split_paths]
    directories = [
        os.path.dirname(path[len(str(top)) :])
        for top, split_paths in images.items()
        for path in split_paths
    ]
    components = {
        directory: tuple(normalize_label(name) for name in directory.split("/") if name)
        for directory in set(directories)
    }
    if len(images) > 1:
        _check_split_depths(root, images)
    labels_by_components, description = _label_directories(root, set(components.values()) - {()})
    labels_by_directory = {
        directory: labels_by_components.get(names, ("", "", ""))
        for directory, names in components.items()
    }
    row_labels = [labels_by_directory[directory] for directory in directories]
    identities, cameras, tracks = np.array(row_labels, object).reshape(-1, 3).T
    rows = ImageTable.from_columns(paths, identities=identities, cameras=cameras, tracks=tracks)
    if name_rows := parse_file_names(paths):
        rows, description = _merge_file_name_labels(root, rows, name_rows, description)
    if len(paths) > 1 and len(set(rows.identities)) == 1 and not any(rows.cameras):
        description += "; for other naming schemes, use `greyreid data index`"
    if any(rows.identities) and len(unlabelled_paths := rows.paths[rows.identities == ""]):
        heading = f"{len(unlabelled_paths):,} images have no identity, unlike the others:"
        return InferredLabels(rows, description, (format_item_list(heading, unlabelled_paths),))
    return InferredLabels(rows, description)


def _merge_file_name_labels(
    root: Path, rows: ImageTable, name_rows: ImageTable, description: str
) -> tuple[ImageTable, str]:
    """Merge `rows`, labelled by directory, with `name_rows`, labelled by file name."""
    # One camera directory around several cameras' images is only a wrapper, like camera_exports.
    is_wrapper = len(set(rows.cameras)) == 1 < len(set(name_rows.cameras) - {""})
    cameras = rows.cameras if all(rows.cameras) and not is_wrapper else name_rows.cameras
    is_consistent = is_one_to_one(rows.identities, name_rows.identities)
    if is_consistent and all(rows.identities):
        return replace(rows, cameras=cameras), f"{description}; cameras are from the file names"
    if not is_consistent and len(set(rows.identities) - {""}) > 1:
        heading = (
            f"the directory names and the file names in {root} give conflicting identities. Make "
            "them agree, or pass a CSV file with the columns path, identity and camera:"
        )
        raise UserError(
            format_item_list(heading, [description, "file names like 0001_c1… have identities"])
        )
    return replace(name_rows, cameras=cameras), "identities and cameras are from the file names"


def _label_directories(
    root: Path, directories: set[_Components]
) -> tuple[dict[_Components, _Labels], str]:
    """Return the labels of each of `directories`, which contain images, and a description."""
    if not directories:
        return {}, "no directory name or file name contains a label"
    # Leading levels that have a single name are wrappers, and distinguish nothing.
    wrapper_depth, min_depth = 0, min(map(len, directories))
    while wrapper_depth + 1 < min_depth and len({d[wrapper_depth] for d in directories}) == 1:
        wrapper_depth += 1
    wrappers = (normalize_label(root.name), *next(iter(directories))[:wrapper_depth])
    camera_level = _find_camera_level(directories, range(wrapper_depth, min_depth))
    cameras = {d: "" if camera_level is None else d[camera_level] for d in directories}
    # What remains without the wrappers and the camera is an identity, a track, or both.
    remainders = {
        d: tuple(name for i, name in enumerate(d) if i >= wrapper_depth and i != camera_level)
        for d in directories
    }
    names = set(remainders.values())

    # A site with one camera has that camera's directory among the wrappers.
    camera_index = max((i for i, w in enumerate(wrappers) if _CAMERA.fullmatch(w)), default=None)
    is_below_camera = camera_level == wrapper_depth or (
        camera_index is not None
        and (camera_index == wrapper_depth or _is_class_or_date(wrappers[-1]))
    )
    are_tracks = _are_track_directories(names, is_below_camera)
    if camera_level is None and camera_index is not None and (camera_index > 0 or are_tracks):
        cameras = dict.fromkeys(directories, wrappers[camera_index])
    prefix = ""
    if any(cameras.values()):
        prefix = f"directories like {min(cameras.values())!r} are cameras; "

    if are_tracks:
        identity = ""
        if not wrapper_depth and camera_level is None and _is_identity_directory(root):
            identity = normalize_label(root.name)
        labels = {d: (identity, cameras[d], "/".join(remainders[d])) for d in directories}
        if identity:
            return labels, f"the subdirectories are tracks of one identity, {identity!r}"
        example = "/".join(min(names))
        return labels, f"{prefix}directories like {example!r} are tracks, not identities"
    if () in names or (len(names) == 1 and min(names)[0].lower() in _GENERIC_NAMES):
        labels = {d: ("", cameras[d], "") for d in directories}
        return labels, f"{prefix}no directory name is an identity"
    labels = {d: (remainders[d][0], cameras[d], "/".join(remainders[d][1:])) for d in directories}
    description = f"{prefix}directories like {min(names)[0]!r} are identities"
    if any(len(components) > 1 for components in names):
        description += ", and their subdirectories are tracks"
    return labels, description


def _find_camera_level(directories: set[_Components], levels: range) -> int | None:
    """Return the first of `levels` at which all `directories` have a camera's name, or None."""
    for level in levels:
        if all(_CAMERA.fullmatch(components[level]) for components in directories):
            return level
    return None


def _is_class_or_date(name: str) -> bool:
    """Return whether a directory called `name` may lie between a camera and its tracks."""
    return name.lower() in _CLASS_NAMES or bool(_DATE.match(name))


def _check_split_depths(root: Path, images: Mapping[Path, list[str]]) -> None:
    """Reject a split with an extra level above its identities, such as PRCC's `test/CAMERA/ID`."""
    directories = {}
    for split, paths in images.items():
        parents = {path.rpartition("/")[0] for path in paths} - {str(split)}
        directories[split] = {tuple(p.removeprefix(f"{split}/").split("/")) for p in parents}
    depths = {split: min(map(len, parts)) for split, parts in directories.items() if parts}
    flat_splits = [split for split, depth in depths.items() if depth == 1]
    if not flat_splits:
        return
    identities = {parts[0] for split in flat_splits for parts in directories[split]}
    shapes = set(map(_get_name_shape, identities))
    for split, depth in depths.items():
        if depth == 1:
            continue
        pairs = {parts[:2] for parts in directories[split]}
        outer_names, inner_names = map(set, zip(*pairs, strict=True))
        if outer_names & identities or shapes.isdisjoint(map(_get_name_shape, inner_names)):
            continue
        groups_identities = len(pairs) > len(inner_names) > len(outer_names)
        if groups_identities or shapes.isdisjoint(map(_get_name_shape, outer_names)):
            raise UserError(
                f"the splits of {root} differ in depth: {flat_splits[0].name}/{min(identities)} is "
                f"an identity, but in {split.name}/{'/'.join(min(pairs))} either level may be one. "
                "Build a table with `greyreid data index` and a --pattern such as "
                f"'{{split}}/*{{identity:{len(min(identities))}}}/*'"
            )


def _get_name_shape(name: str) -> str:
    """Return `name` with each run of digits as 0 and each run of letters as a: p012 gives a0."""
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", name))


def _are_track_directories(directories: Collection[_Components], is_below_camera: bool) -> bool:
    """Return whether `directories` are a tracker's output, whose ids are local to a camera."""
    if not all(directories):
        return False
    if all(_TRACK.fullmatch(names[0]) for names in directories):
        return True
    if not all(re.search(r"\d$", names[-1]) for names in directories):
        return False
    if all(len(names) > 1 and names[-2].lower() in _CLASS_NAMES for names in directories):
        return True
    if is_below_camera:  # cam1/7 is a track, whereas cam1/Ana/7 has an identity
        return all(re.search(r"\d$", names[0]) for names in directories)
    # Cameras are few and have many tracks each; identities are many and have few.
    child_counts = Counter(names[0] for names in directories)
    return median(child_counts.values()) >= max(_MIN_TRACKS_PER_CAMERA, len(child_counts) + 1)


def _is_identity_directory(directory: Path) -> bool:
    """Return whether `directory` and its siblings are identities that each contain tracks."""
    try:
        siblings = list_subdirectories(directory.parent)[:_MAX_SIBLINGS_SAMPLED]
        pairs = {
            (parent.name, child.name)
            for parent in {directory, *siblings}
            for child in list_subdirectories(parent)
        }
    except UserError:  # the parent directory may be unreadable
        return False
    parent_names = {parent_name for parent_name, _ in pairs}
    return (
        len(parent_names) > 1
        and all(_TRACK.fullmatch(child_name) for _, child_name in pairs)
        and not any(map(_CAMERA.fullmatch, parent_names))
        and not _are_track_directories(pairs, is_below_camera=False)
    )
