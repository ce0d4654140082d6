"""The HTML page of `search --html`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from greyreid.core.gallery.gallery import Gallery
from greyreid.core.gallery.query import Track, list_query_images
from greyreid.core.gallery.ranking import Match
from greyreid.core.report.pages import Tile, write_page
from greyreid.core.runtime.files import StrPath


def write_search_page(
    queries: Sequence[Any],
    results: list[list[Match]],
    gallery: Gallery,
    options: dict[str, Any],
    output_file: StrPath,
) -> None:
    """Write each query beside its matches. An image with no file gets a placeholder.

    Args:
        queries: The queries that were passed to `search`.
        results: The matches of each query.
        gallery: The gallery that was searched.
        options: The command's options by name, including the path `gallery`.
        output_file: The HTML file to write.
    """
    searches = []
    for number, (query, matches) in enumerate(zip(queries, results, strict=True), 1):
        images = list_query_images(os.fspath(query) if isinstance(query, Path) else query, gallery)
        paths = [image for image in images if isinstance(image, str) and image]
        caption = f"query, {len(images):,} images" if len(images) > 1 else "query"
        heading = str(query) if isinstance(query, str | Path | Track) else f"query {number}"
        query_tile = Tile(paths[len(paths) // 2] if paths else None, caption)
        searches.append((heading, query_tile, matches))
    displayed_options = {
        name.replace("_", " "): ", ".join(value) if isinstance(value, list) else value
        for name, value in options.items()
        if value not in (None, [])
    }
    write_page(
        output_file,
        "search.html",
        title=f"Search in {Path(options['gallery']).absolute().name}",
        searches=searches,
        options=displayed_options,
        Tile=Tile,
    )
