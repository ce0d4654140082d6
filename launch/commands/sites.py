"""`import`, `adapt` and `link`, which bring a model to a site that has tracks but no labels."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from greyreid import core
from greyreid.launch.commands.base import Command, reject_repetition
from greyreid.launch.commands.options import (
    ComputePrecision,
    DeviceOption,
    ImageSize,
    InputForm,
    JsonOption,
    ModelArgument,
    NoFlipOption,
    PrecisionOption,
    TrustCodeOption,
    parse_image_size,
)
from greyreid.launch.output import print_json, print_line

TracksOption = Annotated[
    str,
    Option(
        "--data",
        metavar="TRACKS",
        callback=reject_repetition,
        description="A CSV table or a directory of images with cameras and tracks.",
    ),
]

app = Typer()


@app.command("import", cls=Command)
def import_model(
    graph_path: Annotated[
        str, Argument(metavar="FILE", description="An `.onnx` file, or OpenVINO's `.xml`.")
    ],
    output_directory: Annotated[
        str, Option("--out", metavar="MODEL", description="The model directory to create.")
    ],
    input_form: Annotated[
        InputForm | None,
        Option(
            "--input",
            metavar="FORM",
            show_default="detected",
            description="The graph's input: `normalized` by ImageNet's statistics, `raw` in 0 to "
            "255, `unit` in 0 to 1, or `signed` in -1 to 1.",
        ),
    ] = None,
    bgr: Annotated[
        bool | None,
        Option(
            "--bgr/--no-bgr",
            show_default="detected",
            description="Whether the graph's channel order is BGR.",
        ),
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="TRACKS",
            callback=reject_repetition,
            description="Tracks or identities on which to detect `--input` and `--bgr`.",
        ),
    ] = None,
    size: Annotated[
        ImageSize | None,
        Option(
            metavar="HxW",
            parser=parse_image_size,
            show_default="256x128",
            description="The input size, for a graph with a dynamic one.",
        ),
    ] = None,
    output_name: Annotated[
        str | None,
        Option(
            "--output",
            metavar="NAME",
            description=(
                "The name of the output that holds the embeddings, for a graph with several "
                "outputs."
            ),
        ),
    ] = None,
) -> None:
    """Create a model directory from an ONNX or OpenVINO file.

    The model runs on the CPU. It can be evaluated, adapted and distilled, but not trained.
    """
    network = core.import_model(
        graph_path,
        output_directory,
        input=input_form,
        bgr=bgr,
        data=data,
        size=size,
        output=output_name,
    )
    (height, width), embedding_dim = network.size, network.spec.width
    print_line(f"Wrote {output_directory}: {embedding_dim:,} dimensions, input {height}x{width}.")


@app.command("adapt", cls=Command)
def adapt_model(
    model_path: ModelArgument,
    data: TracksOption,
    output_directory: Annotated[
        str, Option("--out", metavar="MODEL2", description="The model directory to create.")
    ],
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Adapt a model to a site's tracks, without identity labels.

    Fits a linear projection of the features. The network's weights do not change.
    """
    adaptation = core.adapt(
        model_path,
        data,
        output_directory,
        device=device,
        precision=precision,
        trust_code=trust_code,
    )
    if as_json:
        print_json(asdict(adaptation))
        return
    print_line(
        f"Wrote {output_directory}, fitted to {adaptation.images:,} images of "
        f"{adaptation.tracks:,} tracks."
    )
    for limitation in adaptation.limits:
        print_line(f"Adaptation was limited: {limitation}.")


@app.command("link", cls=Command)
def link_tracks(
    model_path: ModelArgument,
    data: TracksOption,
    output_path: Annotated[
        str,
        Option(
            "--out",
            metavar="PEOPLE.csv",
            description="The table to write, with an identity for each image.",
        ),
    ],
    precisions: Annotated[
        list[str] | None,
        Option(
            "--precision",
            metavar="P",
            show_default="0.9 and auto",
            description="A number is the target pair precision: the fraction of linked pairs of "
            "tracks that are correct. `auto` or `fp32` is the floating-point precision. Repeat "
            "it to set both.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T",
            description=(
                "The minimum score (an adjusted cosine similarity) at which tracks are linked, "
                "instead of a target precision."
            ),
        ),
    ] = None,
    html_path: Annotated[
        str | None,
        Option(
            "--html",
            metavar="FILE",
            description="Also write an HTML page of the identities, the least certain first.",
        ),
    ] = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Cluster tracks into identities, across cameras."""
    compute_precision, target_precision = _parse_precisions(precisions or [])
    model = core.load_model(
        model_path,
        device=device,
        precision=compute_precision,
        trust_code=trust_code,
        flip=not no_flip,
    )
    summary = core.link(model, data, output_path, threshold, html_path, precision=target_precision)
    if as_json:
        print_json(summary)
        return
    print_line(
        f"Wrote {output_path}: {summary['tracks']:,} tracks in {summary['people']:,} identities, "
        f"at a threshold of {summary['threshold']:.3f}."
    )
    if summary["linked_tracks"]:
        print_line(f"The estimated precision is {summary['estimated_precision']:.2f}.")
    elif threshold is None:
        print_line("No link reaches the target precision. Lower --precision, or set --threshold.")
    if "f1" in summary:
        scores = (f"{name} {summary[name]:.3f}" for name in ("precision", "recall", "f1", "idf1"))
        print_line(f"Against the dataset's identity labels: {', '.join(scores)}.")


def _parse_precisions(values: list[str]) -> tuple[ComputePrecision, float | None]:
    """Return the floating-point precision and the target pair precision among `values`."""
    compute_precision: ComputePrecision = "auto"
    target_precision = None
    for value in values:
        match value:
            case "auto" | "fp32":
                compute_precision = value
            case _:
                try:
                    target_precision = float(value)
                except ValueError:
                    message = f"{value!r} is not a number such as 0.95, auto or fp32"
                    raise BadParameter(message, param_hint=["--precision"]) from None
    return compute_precision, target_precision
