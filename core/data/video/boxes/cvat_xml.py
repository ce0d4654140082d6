"""Reads CVAT's native export, "CVAT for video": XML with one element per track."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from greyreid.core.data.video.boxes.columns import CORNER_ROLES, assign_roles
from greyreid.core.data.video.boxes.sources import BoxSource, Row, require_size_limit
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import open_input

_BOX_ATTRIBUTES = ("frame", "xtl", "ytl", "xbr", "ybr", "occluded", "outside")


def open_cvat_xml(path: Path) -> BoxSource:
    """Return the boxes of the tracks in `path`."""
    columns = assign_roles("track", "class_name", "frame", *CORNER_ROLES, "occluded", "ignored")
    return BoxSource(path, "CVAT for video", columns, _read_rows(path), (0,))


def _read_rows(path: Path) -> Iterator[Row]:
    with open_input(path) as file:
        require_size_limit(path.stat().st_size, path)
        try:
            for _, element in ElementTree.iterparse(file):
                if element.tag == "image":
                    raise UserError(f"{path} has no tracks; export it as 'CVAT for video' or MOT")
                if element.tag == "track":
                    track = [element.get("id", ""), element.get("label", "")]
                    for box in element.iter("box"):
                        location = f"{path}, track {track[0]}, frame {box.get('frame')}"
                        yield location, [*track, *(box.get(name, "") for name in _BOX_ATTRIBUTES)]
                    element.clear()
        except ElementTree.ParseError as error:
            raise UserError(f"{path} is not valid XML: {error}") from None
