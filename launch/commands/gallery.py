"""`gallery list` and `gallery remove`, which need no model."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from greyreid import core
from greyreid.launch.commands.base import Command, reject_repetition
from greyreid.launch.commands.options import TIME_FORMATS, JsonOption
from greyreid.launch.output import print_json, print_line, print_table

if TYPE_CHECKING:
    from greyreid.core.gallery.removal import Removal

_MAX_LISTED_NAMES = 10
_TIME_BOUND_FORMATS = f"{TIME_FORMATS}, or an age such as `30d`"

GalleryArgument = Annotated[
    str, Argument(metavar="GALLERY", description="A store or an `.npz` file, from `embed`.")
]

app = Typer(name="gallery", description="Summarise a gallery, or remove images from it.")


def _create_filter_option(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, callback=reject_repetition, description=description)


@app.command("list", cls=Command)
def list_gallery(gallery_path: GalleryArgument, as_json: JsonOption = False) -> None:
    """Count a gallery's images, identities, tracks and cameras."""
    from greyreid.core.gallery.unfinished import describe_unfinished

    summary = core.list_gallery(gallery_path)
    if as_json:
        print_json(summary)
        return
    print_line(
        "{images:,} images, {identities:,} identities, {tracks:,} tracks, {cameras:,} cameras; "
        "{missing:,} files are missing.".format(**summary)
    )
    if summary["cameras"]:
        rows = [
            [
                name or "(none)",
                f"{camera['images']:,}",
                f"{camera['tracks']:,}",
                camera["first"] or "",
                camera["last"] or "",
            ]
            for name, camera in summary["by_camera"].items()
        ]
        print_table([["camera", "images", "tracks", "first", "last"], *rows])
    for path in summary["unfinished_sources"]:
        print_line(f"The gallery is incomplete: {describe_unfinished(path)}.")


@app.command("remove", cls=Command)
def remove_images(
    gallery_path: GalleryArgument,
    identity: Annotated[str | None, _create_filter_option("X", "Images of this identity.")] = None,
    camera: Annotated[str | None, _create_filter_option("C", "Images from this camera.")] = None,
    track: Annotated[str | None, _create_filter_option("T", "Images of this track.")] = None,
    source: Annotated[
        str | None,
        _create_filter_option(
            "PATH", "Images that were added by passing this table, directory or image to `embed`."
        ),
    ] = None,
    directory: Annotated[
        str | None, _create_filter_option("DIR", "Images whose files are in DIR, at any depth.")
    ] = None,
    before: Annotated[
        str | None, _create_filter_option("TIME", f"Images older than TIME: {_TIME_BOUND_FORMATS}.")
    ] = None,
    since: Annotated[
        str | None,
        _create_filter_option(
            "TIME", "Images at or after TIME, which has the same formats as for `--before`."
        ),
    ] = None,
    until: Annotated[
        str | None,
        _create_filter_option(
            "TIME", "Images at or before TIME, which has the same formats as for `--before`."
        ),
    ] = None,
    missing: Annotated[
        bool, Option("--missing", description="Images whose files no longer exist.")
    ] = False,
    exact: Annotated[
        bool,
        Option("--exact", description="Match a name's exact spelling: `Ana`, but not `ana`."),
    ] = False,
    all_matches: Annotated[
        bool,
        Option(
            "--all",
            description="Remove every track, source or spelling that an ambiguous name matches.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", description="Print what would be removed, and change nothing.")
    ] = False,
    delete_crops: Annotated[
        bool,
        Option(
            "--delete-crops",
            description="Also delete the removed images' files, if `data crop` wrote them.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Erase the images that meet all of the conditions.

    This cannot be undone. If no image matches, the exit code is 2, or 0 with `--before` or
    `--missing`.
    """
    from greyreid.core.gallery.removal import remove_rows
    from greyreid.core.gallery.selection import RemovalConditions

    conditions = RemovalConditions(
        identity=identity,
        camera=camera,
        track=track,
        source=source,
        directory=directory,
        since=since,
        until=until,
        before=before,
        missing=missing,
        exact=exact,
        all_matches=all_matches,
    )
    removal = remove_rows(gallery_path, conditions, dry_run, delete_crops)
    if as_json:
        print_json(_summarize_removal(removal, dry_run))
        return
    row_count = len(removal.rows)
    verb = "Would remove" if dry_run else "Removed"
    print_line(f"{verb} {row_count:,} images from {gallery_path}.")
    for column, counts in removal.count_rows().items():
        if counts:
            print_line(f"  {column}: {_format_counts(counts)}")
    if removal.untimed_count:
        print_line(f"Kept {removal.untimed_count:,} images that have no time to compare with.")
    if delete_crops:
        verb = "Would delete" if dry_run else "Deleted"
        print_line(f"{verb} {removal.crop_count:,} crops.")
    if row_count and not (missing or dry_run):
        if not delete_crops:
            print_line("Their files are not deleted, and `embed` would add them again.")
        print_line("A person may also remain in videos, runs, reports, weights and backups.")


def _summarize_removal(removal: "Removal", dry_run: bool) -> dict[str, Any]:
    return {
        "removed": len(removal.rows),
        "dry_run": dry_run,
        "deleted_crops": removal.crop_count,
        "kept_files": len(removal.crops.retained_paths),
        "skipped_without_time": removal.untimed_count,
        **removal.count_rows(),
    }


def _format_counts(counts: dict[str, int]) -> str:
    """Return the first names of `counts`, each with its count."""
    items = [f"{name} ({count:,})" for name, count in counts.items()]
    if len(items) > _MAX_LISTED_NAMES:
        items[_MAX_LISTED_NAMES:] = [f"and {len(items) - _MAX_LISTED_NAMES:,} more"]
    return ", ".join(items)
