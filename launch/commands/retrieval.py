"""`eval`, `report`, `compare`, `calibrate` and `export`, which apply a trained model."""

from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from greyreid import core
from greyreid.core.runtime.errors import UserError
from greyreid.launch.commands.base import Command, reject_repetition
from greyreid.launch.commands.options import (
    BranchesOption,
    DataOption,
    DeviceOption,
    ImageSize,
    InputForm,
    JsonOption,
    ModelArgument,
    NoFlipOption,
    PrecisionOption,
    TrustCodeOption,
    load_inference_model,
    parse_image_size,
)
from greyreid.launch.output import (
    format_camera_rule,
    print_json,
    print_line,
    print_scores,
    print_table,
)

app = Typer()


@app.command("eval", cls=Command)
def evaluate_retrieval(
    model_paths: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL",
            description="Run or model directories. Several models' features are concatenated.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="DATA",
            description="A dataset's directory, or a CSV table. Repeat it to evaluate on several.",
        ),
    ] = None,
    query_path: Annotated[
        str | None,
        Option("--query", metavar="Q.npz", description="Query embeddings: a file or a store."),
    ] = None,
    gallery_path: Annotated[
        str | None,
        Option("--gallery", metavar="G.npz", description="Gallery embeddings: a file or a store."),
    ] = None,
    rerank: Annotated[
        bool, Option("--rerank", description="Apply k-reciprocal re-ranking.")
    ] = False,
    expansion_count: Annotated[
        int,
        Option(
            "--expand",
            metavar="K",
            description="Query expansion: average each query with its K nearest gallery images.",
        ),
    ] = 0,
    grey: Annotated[bool, Option("--grey", description="Evaluate on greyscale images.")] = False,
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Evaluate models or embeddings: mAP, rank-k and mINP.

    Pass either `MODEL --data DATA`, or `--query Q.npz --gallery G.npz`. Identities that a model
    was trained or adapted on are never evaluated.
    """
    inputs: tuple[Any, Any]
    if model_paths and data and not (query_path or gallery_path):
        core.keep_freed_memory()
        inputs = model_paths, data
    elif query_path and gallery_path and not (model_paths or data):
        inputs = core.Embeddings.load(query_path), core.Embeddings.load(gallery_path)
    else:
        raise UserError("pass either MODEL --data DATA, or --query Q.npz --gallery G.npz")
    scores = core.evaluate(
        *inputs,
        rerank=rerank,
        expand=expansion_count,
        grey=grey,
        branches=branches,
        device=device,
        trust_code=trust_code,
        precision=precision,
        flip=not no_flip,
    )
    if as_json:
        print_json(scores)
    else:
        print_scores({"": scores})


@app.command("report", cls=Command)
def write_report(
    model_path: ModelArgument,
    data: DataOption,
    output_path: Annotated[
        str, Option("--out", metavar="FILE.html", description="The page to write.")
    ],
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
) -> None:
    """Write a model's evaluation as one HTML page.

    The page has scores by camera pair and by branch, CMC curves, ranked matches and activation
    maps.
    """
    model = load_inference_model(model_path, branches, no_flip, device, precision, trust_code)
    print_scores({"": core.write_report(model, data, output_path)})
    print_line(f"Wrote {output_path}.")


@app.command("compare", cls=Command)
def compare_images(
    model_path: ModelArgument,
    first_image: Annotated[str, Argument(metavar="A", description="An image file.")],
    second_image: Annotated[str, Argument(metavar="B", description="Another image file.")],
    threshold: Annotated[
        float | None,
        Option(metavar="T", description="Report a match if the similarity is at least T."),
    ] = None,
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Print the cosine similarity of two images."""
    from greyreid.core.retrieval.validation import validate_threshold

    validate_threshold(threshold)
    model = load_inference_model(model_path, branches, no_flip, device, precision, trust_code)
    similarity = core.compare(model, first_image, second_image)
    is_match = None if threshold is None else similarity >= threshold
    if as_json:
        print_json({"similarity": similarity, "threshold": threshold, "match": is_match})
    elif is_match is None:
        print_line(f"similarity {similarity:.4f}")
    else:
        print_line(f"similarity {similarity:.4f}: {'match' if is_match else 'no match'}")


@app.command("calibrate", cls=Command)
def calibrate_threshold(
    model_path: ModelArgument,
    data: DataOption,
    far: Annotated[
        float | None,
        Option(
            metavar="RATE",
            show_default="0.001 of pairs, or 0.05 of searches",
            description="The target false-accept rate.",
        ),
    ] = None,
    gallery_size: Annotated[
        int | None,
        Option(
            metavar="N",
            description=(
                "Calibrate for searching a gallery of N images or tracks, instead of for comparing "
                "two images."
            ),
        ),
    ] = None,
    by: Annotated[
        Literal["image", "track"] | None,
        Option(
            metavar="image|track",
            show_default="track, if the data has tracks",
            description="Whether `--gallery-size` counts images or tracks, as in `search --by`.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            metavar="T",
            description=(
                "Measure the false and true accept rates at T, instead of finding a threshold for "
                "`--far`. Requires `--gallery-size`."
            ),
        ),
    ] = None,
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    trust_code: TrustCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the similarity threshold for a false-accept rate.

    The rates are measured on labelled identities that the model was not fitted on, and come with
    95% confidence intervals.
    """
    model = load_inference_model(model_path, branches, no_flip, device, precision, trust_code)
    calibration = core.calibrate(
        model, data, far=far, gallery_size=gallery_size, by=by, threshold=threshold
    )
    if as_json:
        print_json(calibration)
    elif gallery_size:
        _print_search_rates(calibration)
    else:
        _print_pair_rates(calibration)


@app.command("export", cls=Command)
def export_model(
    model_path: ModelArgument,
    output_path: Annotated[
        str, Option("--out", metavar="FILE.onnx", description="The file to write.")
    ],
    input_form: Annotated[
        InputForm,
        Option(
            "--input",
            metavar="FORM",
            description="The graph's RGB input: `normalized` by ImageNet's statistics (BoxMOT), "
            "`raw` in 0 to 255 (DeepStream), `unit` in 0 to 1 (Ultralytics), or `signed` in "
            "-1 to 1.",
        ),
    ] = "normalized",
    size: Annotated[
        ImageSize | None,
        Option(
            metavar="HxW",
            parser=parse_image_size,
            show_default="the model's",
            description=(
                "The graph's input height and width. The graph resizes such images to the model's "
                "size, with antialiasing."
            ),
        ),
    ] = None,
    int8: Annotated[
        bool,
        Option(
            "--int8",
            description="Quantise to int8. The file is written only if it is accurate on `--data`.",
        ),
    ] = False,
    data: Annotated[
        str | None,
        Option(
            metavar="DATA",
            callback=reject_repetition,
            description="Images from your cameras, to calibrate and check `--int8`.",
        ),
    ] = None,
    branches: BranchesOption = None,
    no_flip: NoFlipOption = False,
    trust_code: TrustCodeOption = False,
) -> None:
    """Export a model to ONNX, and check it in ONNX Runtime."""
    max_error = core.export_onnx(
        model_path,
        output_path,
        input=input_form,
        branches=branches,
        trust_code=trust_code,
        flip=not no_flip,
        size=size,
        int8=int8,
        data=data,
    )
    subject = "Before int8 it was" if int8 else "It is"
    print_line(f"Wrote {output_path}. {subject} within {max_error:.1e} of PyTorch in ONNX Runtime.")


def _print_pair_rates(calibration: dict[str, Any]) -> None:
    lower, upper = calibration["threshold_interval"]
    print(
        f"threshold {calibration['threshold']} (95% interval {lower:.3f} to {upper:.3f}), on "
        f"{calibration['people']:,} {calibration['split']} identities, "
        f"{format_camera_rule(calibration['rule'])}"
    )
    print(
        "false accepts {far:.3%}: {false_accepts:,} of {impostor_pairs:,} impostor pairs".format(
            **calibration
        )
    )
    print(
        "true accepts {tar:.1%} ({:.0%} to {:.0%}): {true_accepts:,} of {genuine_pairs:,} "
        "genuine pairs".format(*calibration["tar_interval"], **calibration)
    )


def _print_search_rates(calibration: dict[str, Any]) -> None:
    print(
        "A search among {gallery_size:,} {by}s, {rows_per_person:.1f} per identity, measured on "
        "{people:,} {split} identities, with 95% intervals:".format(**calibration)
    )
    tar_heading = f"true accept rate, {format_camera_rule(calibration['rule'])}"
    rates_by_query = {"one image": calibration, "one track": calibration["track_queries"]}
    rows = [
        [query_type, rates["threshold"], _format_rate(rates, "far"), _format_rate(rates, "tar")]
        for query_type, rates in rates_by_query.items()
        if rates
    ]
    print_table([["query", "threshold", "false accept rate", tar_heading], *rows])


def _format_rate(rates: dict[str, Any], name: str) -> str:
    if rates[name] is None:
        return "unknown"
    lower, upper = rates[f"{name}_interval"]
    return f"{rates[name]:.1%} ({lower:.1%} to {upper:.1%})"
