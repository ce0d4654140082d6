"""Renders this directory's Jinja templates to self-contained HTML files."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from greyreid.core.report.thumbnails import render_thumbnail
from greyreid.core.runtime.files import StrPath, open_input
from greyreid.core.runtime.outputs import OutputType, write_text

# The end of page.html's Content-Security-Policy, which identifies a page that may be overwritten.
_PAGE_SIGNATURE = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>"


def _is_greyreid_page(path: Path) -> bool:
    with open_input(path) as file:
        return _PAGE_SIGNATURE in file.read(512)


HTML_OUTPUT = OutputType("a page", _is_greyreid_page)


@dataclass(frozen=True)
class Tile:
    """A captioned thumbnail, as page.html's macro `tile` renders it."""

    path: str | None
    caption: str
    is_match: bool | None = None  # frames it as a true or a false match; None for no frame


def write_page(out: StrPath, template: str, **values: Any) -> None:
    """Render the file `template` with the variables `values`, and write it to `out` atomically."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thumbnail"] = cache(render_thumbnail)
    environment.filters["name"] = lambda path: Path(path or "").name
    write_text(out, environment.get_template(template).render(values), HTML_OUTPUT)
