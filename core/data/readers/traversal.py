"""Lists images and subdirectories, skipping hidden files, system files and link cycles."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from greyreid.core.data.crops.records import FIRST_RECORD_FILE, require_finished
from greyreid.core.data.table import check_row_limit
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.outputs import OUTPUT_MARKER_FILE

MAX_DEPTH = 64
MAX_VISITS = 16  # of one directory, through symbolic links

# The last five are listed so that the data check reports them, instead of skipping them.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".gif", ".heic", ".heif", ".avif", ".jp2"),
)
_VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".mxf", ".dav", ".mjpg", ".mjpeg", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
)
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "mlflow-artifacts")


def is_image(name: str) -> bool:
    """Return whether the file name `name` has an image suffix, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` in name order, without hidden and system ones.

    An output directory of greyreid, such as a run's, is treated as empty.
    """
    with translate_file_errors("read", directory), os.scandir(directory) as iterator:
        entries = {entry.name: entry for entry in iterator}
    if OUTPUT_MARKER_FILE in entries:
        return []
    names = (name for name in sorted(entries) if name[0] != "." and name not in _SYSTEM_DIRECTORIES)
    return [entries[name] for name in names]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the directories among `list_entries(directory)`."""
    return [Path(entry.path) for entry in list_entries(directory) if _is_directory(entry)]


def list_images(directory: Path) -> list[str]:
    """Return every image below `directory`, in name order, following symbolic links.

    Raises `UserError` if any lies in an unfinished crop directory.
    """
    paths, visit_counts = [], Counter[str]()
    for path in _walk_images(str(directory), (), visit_counts):
        paths.append(path)
        check_row_limit(len(paths), directory)
    for real_path in visit_counts:
        if os.path.exists(f"{real_path}/{FIRST_RECORD_FILE}"):
            require_finished(real_path)
    return paths


def require_images(directory: Path) -> list[str]:
    """Return `list_images(directory)`, or raise `UserError` if there are none."""
    if paths := list_images(directory):
        return paths
    for entry in list_entries(directory):
        reject_video(Path(entry.path))
    raise UserError(f"{directory} contains no images")


def reject_video(path: Path) -> None:
    """Raise `UserError` if `path`, passed instead of images, is named like a video."""
    if path.name.lower().endswith(_VIDEO_SUFFIXES):
        raise UserError(
            f"{path} is a video, but this command needs cropped images; extract them "
            "with `greyreid data crop VIDEO --boxes BOXES --camera NAME --out DIRECTORY`"
        )


def contains_images(path: Path) -> bool:
    """Return whether `path` is an image, or a directory with an image at any depth."""
    if os.path.isdir(path):
        return any(_walk_images(str(path), (), Counter()))
    return is_image(path.name)


def _walk_images(
    directory: str, ancestors: tuple[str, ...], visit_counts: Counter[str]
) -> Iterator[str]:
    """Yield the images below `directory`. `ancestors` and `visit_counts` use real paths."""
    real_path = os.path.realpath(directory)
    visit_counts[real_path] += 1
    if len(ancestors) > MAX_DEPTH:
        raise UserError(f"{ancestors[0]} nests directories deeper than the limit of {MAX_DEPTH}")
    if visit_counts[real_path] > MAX_VISITS:
        raise UserError(
            f"symbolic links reach {real_path} by more than the limit of {MAX_VISITS} paths; "
            "remove the redundant links"
        )
    ancestors = (*ancestors, real_path)
    for entry in list_entries(directory):
        if not _is_directory(entry):
            if is_image(entry.name):
                yield entry.path
        elif not entry.is_symlink() or not _is_cyclic_link(entry.path, ancestors):
            yield from _walk_images(entry.path, ancestors, visit_counts)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _is_cyclic_link(link: str, ancestors: tuple[str, ...]) -> bool:
    target = os.path.realpath(link)
    return any(Path(ancestor).is_relative_to(target) for ancestor in ancestors)
