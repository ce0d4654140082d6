"""`data check`, `data index`, `data crop` and `data synth`."""

from typing import Annotated

from typer import Argument, Option, Typer

from greyreid.launch.commands.base import Command, reject_repetition
from greyreid.launch.commands.options import TIME_FORMATS, JsonOption, OverridesArgument
from greyreid.launch.output import print_json, print_line, print_table

app = Typer(name="data", description="Create a dataset, or check one.")


@app.command("check", cls=Command)
def check_dataset(
    data_path: Annotated[
        str, Argument(metavar="DATA", description="A dataset's directory, or a CSV table.")
    ],
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
) -> None:
    """Check a dataset for problems before training.

    Prints the detected layout and each split's counts. Exits with 2 if it finds a problem, such
    as an unreadable image or too few identities for a batch.
    """
    from greyreid.core.config.loading import load_recipe
    from greyreid.core.config.schema import Config
    from greyreid.core.data.check import check_data, format_identity_shortage
    from greyreid.core.data.readers import format_interpretation, read_data
    from greyreid.core.data.splits import partition_data

    # Unless `overrides` sets the batch, require only the smallest one.
    config = load_recipe(Config(), ["batch.identities=2", *(overrides or [])])
    source_dataset = read_data(data_path, quiet=True)
    if not as_json:
        print_line(format_interpretation(source_dataset))
    has_identities = any(any(table.identities) for table in source_dataset.splits.values())
    if has_identities:
        source_dataset.require_identities()
    partitioned = partition_data(source_dataset, config.data)
    dataset = partitioned.data
    findings = check_data(partitioned, needs_pairs=has_identities)
    findings.warnings[:0] = [*dataset.warnings, *partitioned.notes]
    if not has_identities:
        findings.warnings.append(
            "no image has an identity, so the data can be embedded, but neither "
            "scored nor trained on by the built-in recipes"
        )
    elif identity_count := dataset.train.get_counts()["identities"]:
        if shortfall := format_identity_shortage(identity_count, config.batch.identities):
            findings.problems.append(shortfall)
        elif shortfall := format_identity_shortage(identity_count, Config().batch.identities):
            findings.warnings.append(f"in the paper's recipe {shortfall}")

    counts_by_split = {name: table.get_counts() for name, table in dataset.splits.items()}
    if len(partitioned.validation):
        counts_by_split["validation"] = partitioned.validation.get_counts()
    if as_json:
        layout = {"layout": dataset.layout, "reading": dataset.interpretation}
        print_json(counts_by_split | layout | vars(findings))
    else:
        if has_identities and not dataset.is_presplit:
            print("The dataset defines no splits, so training uses this seeded split.")
        rows = [
            [name, *(f"{count:,}" for count in counts.values())]
            for name, counts in counts_by_split.items()
        ]
        print_table([["", *counts_by_split["train"]], *rows])
    findings.log_and_raise()


@app.command("index", cls=Command)
def index_directory(
    directory: Annotated[str, Argument(metavar="DIR", description="The directory of images.")],
    pattern: Annotated[
        str,
        Option(
            metavar="PATTERN",
            callback=reject_repetition,
            description="The labels in each path below DIR, such as `{camera}/{track}/*`.",
        ),
    ],
    output_path: Annotated[
        str, Option("--out", metavar="TABLE.csv", description="The table to write.")
    ],
) -> None:
    """Write a CSV table with labels parsed from image paths."""
    from greyreid.core import index_folder

    table = index_folder(directory, pattern, output_path)
    track_count = 0
    if any(table.tracks):
        track_count = len(set(zip(table.cameras, table.tracks, strict=True)))
    counts = table.get_counts() | {"tracks": track_count}
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    print_line(f"Wrote {output_path}: {summary}.")


@app.command("crop", cls=Command)
def crop_video(
    video_path: Annotated[
        str, Argument(metavar="VIDEO", description="A video file, or a directory of frames.")
    ],
    boxes_path: Annotated[
        str,
        Option(
            "--boxes",
            metavar="PATH",
            callback=reject_repetition,
            description="The tracker's bounding boxes: a file or a directory.",
        ),
    ],
    camera: Annotated[
        str, Option(metavar="NAME", callback=reject_repetition, description="The camera's name.")
    ],
    output_directory: Annotated[
        str,
        Option(
            "--out",
            metavar="DIR",
            description="The output directory. Use the same one for all cameras of a site.",
        ),
    ],
    per_track: Annotated[
        int, Option(metavar="N", description="The maximum number of crops per track.")
    ] = 16,
    start: Annotated[
        str | None, Option(metavar="TIME", description=f"The first frame's time: {TIME_FORMATS}.")
    ] = None,
    fps: Annotated[
        float | None,
        Option(
            metavar="RATE", show_default="the video's timestamps", description="Frames per second."
        ),
    ] = None,
    box_format: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            show_default="detected",
            description="`mot`, `xyxy`, `ultralytics`, `supervision`, `kitti` or `ai-city`.",
        ),
    ] = None,
    first_frame: Annotated[
        int | None,
        Option(
            metavar="N",
            show_default="detected",
            description="The tracker's frame number for the video's first frame.",
        ),
    ] = None,
    frame_stride: Annotated[
        int | None,
        Option(metavar="N", description="The tracker processed and numbered only every Nth frame."),
    ] = None,
    class_name: Annotated[
        str | None,
        Option(
            "--class",
            metavar="NAME",
            callback=reject_repetition,
            show_default="the person class",
            description="The name or id of the detector class to keep.",
        ),
    ] = None,
) -> None:
    """Crop a tracker's boxes out of a video.

    Writes the crops, and a CSV table with each crop's camera, track and time.
    """
    from greyreid.core import crop_tracks

    result = crop_tracks(
        video_path,
        boxes_path,
        camera,
        output_directory,
        per_track=per_track,
        start=start,
        fps=fps,
        box_format=box_format,
        first_frame=first_frame,
        frame_stride=frame_stride,
        class_name=class_name,
    )
    dropped = ", ".join(f"{count:,} {reason}" for reason, count in result.dropped.items())
    print_line(
        f"Cut {result.crops:,} crops of {result.tracks:,} tracks. Boxes left out: {dropped}."
    )
    if result.deleted:
        print_line(f"{result.deleted:,} crops were deleted earlier, and are not restored.")
    print_line(f"{result.table} lists the crops of every camera.")


@app.command("synth", cls=Command)
def synthesize_dataset(
    directory: Annotated[str, Argument(metavar="DIR", description="The directory to create.")],
    identity_count: Annotated[
        int,
        Option(
            "--identities",
            metavar="N",
            description="The number of identities. Half of them are for training.",
        ),
    ] = 200,
    seed: Annotated[
        int, Option(metavar="S", description="The random seed of the identities and the cameras.")
    ] = 0,
    masks: Annotated[
        bool,
        Option(
            "--masks",
            description="Also write segmentation masks of the upper and lower garments.",
        ),
    ] = False,
) -> None:
    """Generate a synthetic dataset in Market-1501's layout."""
    from greyreid.core.data.synthetic.dataset import generate_dataset

    generate_dataset(directory, identity_count, seed, masks)
    print_line(f"Generated {identity_count} identities in {directory}.")
