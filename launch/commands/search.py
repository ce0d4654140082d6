"""`embed` and `search`, which apply a model to a gallery."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from greyreid import core
from greyreid.core.runtime.errors import UserError
from greyreid.launch.commands.base import Command, reject_repetition
from greyreid.launch.commands.options import (
    TIME_FORMATS,
    BranchesOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    NoFlipOption,
    PrecisionOption,
    TrustCodeOption,
    load_inference_model,
)
from greyreid.launch.output import print_json, print_line, print_table

if TYPE_CHECKING:
    from greyreid.core.gallery.query import Match

_OPTIONAL_COLUMNS = ("identity", "camera", "track", "time", "images")

app = Typer()


@app.command("embed", cls=Command)
def embed_images(
    model_path: ModelArgument,
    images: Annotated[
        str,
        Argument(
            metavar="IMAGES",
            description="An image, a directory, a CSV table, or a gallery to copy.",
        ),
    ],
    gallery_path: Annotated[
        str,
        Option(
            "--out",
            metavar="GALLERY",
            description="The gallery to write: a store, which is a directory, or one `.npz` file.",
        ),
    ],
    append: Annotated[
        bool,
        Option("--append", description="Add to an existing gallery, embedding only new images."),
    ] = False,
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
) -> None:
    """Embed images into a new or existing gallery.

    The same command resumes after an interruption. If some files are unreadable, the others are
    saved and the exit code is 2.
    """
    model = load_inference_model(model_path, branches, no_flip, device, precision, trust_code)
    summary = core.build_gallery(model, images, gallery_path, append)
    print_line(f"Embedded {summary.embedded:,} images; {gallery_path} holds {summary.total:,}.")
    for sentence in summary.describe_dropped_images():
        print_line(sentence)


@app.command("search", cls=Command)
def search_gallery(
    model_path: ModelArgument,
    query_paths: Annotated[
        list[str] | None,
        Argument(
            metavar="QUERY",
            description="An image, or a directory or CSV table of one identity's images.",
        ),
    ] = None,
    *,
    gallery_path: Annotated[
        str,
        Option(
            "--gallery",
            metavar="GALLERY",
            callback=reject_repetition,
            description="The gallery to search, from `embed`.",
        ),
    ],
    tracks: Annotated[
        list[tuple[str, str]] | None,
        Option(
            "--track",
            metavar="CAMERA TRACK",
            description="Use this track of the gallery as a query. Repeatable.",
        ),
    ] = None,
    track_rows: Annotated[
        list[int] | None,
        Option(
            "--track-row",
            metavar="ROW",
            description="Use the track that contains this gallery row as a query. Repeatable.",
        ),
    ] = None,
    by: Annotated[
        Literal["image", "track", "identity"] | None,
        Option(
            metavar="image|track|identity",
            show_default="track, if the gallery has tracks",
            description="Return one match per image, track or identity.",
        ),
    ] = None,
    cameras: Annotated[
        list[str] | None,
        Option("--camera", metavar="C", description="Search only this camera. Repeatable."),
    ] = None,
    excluded_cameras: Annotated[
        list[str] | None,
        Option("--not-camera", metavar="C", description="Exclude this camera. Repeatable."),
    ] = None,
    since: Annotated[
        str | None,
        Option(
            metavar="TIME",
            callback=reject_repetition,
            description=f"The earliest time of a match: {TIME_FORMATS}.",
        ),
    ] = None,
    until: Annotated[
        str | None,
        Option(
            metavar="TIME",
            callback=reject_repetition,
            description=f"The latest time of a match: {TIME_FORMATS}.",
        ),
    ] = None,
    top: Annotated[
        int, Option(metavar="K", description="The maximum number of matches per query.")
    ] = 10,
    threshold: Annotated[
        float | None, Option(metavar="T", description="The minimum cosine similarity of a match.")
    ] = None,
    html_path: Annotated[
        str | None,
        Option("--html", metavar="FILE", description="Also write the matches as an HTML page."),
    ] = None,
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find each query's nearest neighbours in a gallery.

    The search is exact, by cosine similarity. The model, `--branches` and `--no-flip` must be
    those that embedded the gallery.
    """
    queries: list[Any] = list(query_paths or [])
    queries += [core.Track(camera, track) for camera, track in tracks or []]
    queries += [core.Track(row=row) for row in track_rows or []]
    if not queries:
        raise UserError(
            "search needs a query: pass an image or a directory, --track CAMERA TRACK, "
            "or --track-row ROW"
        )
    if html_path:
        from greyreid.core.report.pages import HTML_OUTPUT

        HTML_OUTPUT.validate_target(html_path)
    gallery = core.open_gallery(gallery_path)
    model = load_inference_model(model_path, branches, no_flip, device, precision, trust_code)
    search_options: dict[str, Any] = {
        "top": top,
        "threshold": threshold,
        "by": by,
        "camera": cameras or [],
        "not_camera": excluded_cameras or [],
        "since": since,
        "until": until,
    }
    results = core.search(model, queries, gallery, **search_options)
    if html_path:
        from greyreid.core.report.search_page import write_search_page

        page_options = {"model": model_path, "gallery": gallery_path} | search_options
        write_search_page(queries, results, gallery, page_options, html_path)
    named_results = zip(map(str, queries), results, strict=True)
    if as_json:
        print_json(
            [
                {"query": query_name, "matches": [asdict(match) for match in matches]}
                for query_name, matches in named_results
            ]
        )
        return
    for query_name, matches in named_results:
        _print_matches(query_name, matches)


def _print_matches(query_name: str, matches: "list[Match]") -> None:
    if not matches:
        print_line(f"{query_name}: no match")
        return
    # Omit a label that no match has, and `images` where each match is a single image.
    columns = [
        column
        for column in _OPTIONAL_COLUMNS
        if any(getattr(match, column) not in (None, 1) for match in matches)
    ]
    headings = ["  similarity", *columns, "image"]
    rows = [
        [
            f"  {match.similarity:7.4f}",
            *(getattr(match, column) or "" for column in columns),
            match.path or f"row {match.row}",
        ]
        for match in matches
    ]
    print_line(f"{query_name}:")
    print_table([headings, *rows], left_aligned_count=len(headings))
