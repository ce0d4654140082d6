"""A directory with one text file per frame: Ultralytics' labels, or DeepStream's KITTI files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from greyreid.core.data.readers.traversal import list_entries
from greyreid.core.data.video.boxes.columns import CENTER_ROLES, CORNER_ROLES, assign_roles
from greyreid.core.data.video.boxes.sources import BoxSource, Row, read_lines, require_size_limit
from greyreid.core.data.video.frames import FrameSource
from greyreid.core.runtime.errors import UserError

FrameFiles = dict[int, Path]  # by frame number

# A class and a box, followed by nothing, or by 17 keypoints with or without their confidences.
_ULTRALYTICS_CELL_COUNTS = (5, 5 + 17 * 2, 5 + 17 * 3)
_FILE_NAME = re.compile(r"(.*?)_?(\d+)\.txt")
# DeepStream writes "LABEL ID 0.0 0 0.0 LEFT TOP RIGHT BOTTOM ...", and no ID for a detection.
_KITTI_LINE = re.compile(r"(.*?) ?(?:(?<![^ ])(\d+) )?0\.0+ 0 0\.0+ (\S+) (\S+) (\S+) (\S+) .*")


def open_frame_files(
    directory: Path, prefix: str | None, box_format: str | None, frames: FrameSource
) -> BoxSource:
    """Return the rows of the per-frame files in `directory`.

    Args:
        directory: It may hold the files of several videos.
        prefix: The file names' part before the frame number; None selects it by the video's name.
        box_format: "ultralytics", "kitti", or None to detect it.
        frames: The video.
    """
    paths = [Path(entry.path) for entry in list_entries(directory) if entry.name.endswith(".txt")]
    # For a directory of images, a label file has its image's name.
    image_numbers = {Path(name).stem: n for n, name in enumerate(frames.file_names, 1)}
    files = {image_numbers[path.stem]: path for path in paths if path.stem in image_numbers}
    is_named_by_images = bool(files)
    files = files or _select_video_files(directory, paths, prefix, frames.path.stem)
    require_size_limit(sum(path.stat().st_size for path in files.values()), directory)
    first_row = next(_read_frame_lines(files), None)
    if first_row is None:
        raise UserError(f"{directory} contains no boxes")
    box_format = box_format or ("kitti" if _KITTI_LINE.fullmatch(first_row[2]) else "ultralytics")
    if box_format == "kitti":
        columns = assign_roles("frame", "class_name", "track", *CORNER_ROLES)
        rows, first_frame = _read_kitti_rows(files), 0
    elif box_format == "ultralytics":
        columns = assign_roles("frame", "class", *CENTER_ROLES, "track")
        rows, first_frame = _read_ultralytics_rows(files), 1
    else:
        raise UserError(f"--box-format {box_format} is one file, but {directory} is a directory")
    return BoxSource(
        directory,
        box_format,
        columns,
        rows,
        (1,) if is_named_by_images else (first_frame, 1 - first_frame),
        last_frame=max(files),
    )


def _select_video_files(
    directory: Path, paths: list[Path], prefix: str | None, video_name: str
) -> FrameFiles:
    """Return the files with `prefix`, or else those of the only video or of `video_name`."""
    groups: dict[str, FrameFiles] = defaultdict(dict)
    for path in paths:
        if match := _FILE_NAME.fullmatch(path.name):
            groups[match[1]][int(match[2])] = path
    if prefix is None:
        prefix = next(iter(groups)) if len(groups) == 1 else video_name
    if prefix in groups:
        return groups[prefix]
    if not groups:
        raise UserError(f"{directory} has no file per frame, such as door_1.txt; pass a boxes file")
    raise UserError(
        f"{directory} has the boxes of {', '.join(sorted(groups)):.300}; select one video, as in "
        f"--boxes {directory / min(groups)}"
    )


def _read_frame_lines(files: FrameFiles) -> Iterator[tuple[str, str, str]]:
    """Yield the location, the frame number and the text of each line that is not blank."""
    for frame_number, path in sorted(files.items()):
        for line_number, line in enumerate(read_lines(path), 1):
            if text := " ".join(line.split()):
                yield f"{path}, line {line_number}", str(frame_number), text


def _read_kitti_rows(files: FrameFiles) -> Iterator[Row]:
    for location, frame_number, line in _read_frame_lines(files):
        if not (match := _KITTI_LINE.fullmatch(line[:1000])):
            raise UserError(
                f"{location}: expected DeepStream's LABEL ID 0.0 0 0.0 LEFT TOP RIGHT BOTTOM; "
                f"got {line[:80]!r}"
            )
        yield location, [frame_number, *match.groups("")]


def _read_ultralytics_rows(files: FrameFiles) -> Iterator[Row]:
    """A line ends with a confidence if `save_conf` was set, and then with an id if it has one."""
    cell_counts = {line.count(" ") + 1 for _, _, line in _read_frame_lines(files)}
    tracked_count = max(cell_counts)
    is_supported = any(0 <= tracked_count - count <= 2 for count in _ULTRALYTICS_CELL_COUNTS)
    for location, frame_number, line in _read_frame_lines(files):
        cells = line.split()
        if not is_supported or len(cells) < max(5, tracked_count - 1):
            raise UserError(
                f"{location}: expected Ultralytics' CLASS CX CY W H [CONFIDENCE] ID, from a model "
                f"that detects boxes or poses, and not masks or rotated boxes; got {line[:80]!r}"
            )
        has_id = len(cells) == tracked_count and tracked_count not in _ULTRALYTICS_CELL_COUNTS
        track = cells[-1] if has_id and cells[-1].isdigit() else ""
        yield location, [frame_number, *cells[:5], track]
