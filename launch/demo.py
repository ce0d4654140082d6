"""`greyreid demo`: train on synthetic data, then adapt and link at a second, unlabelled site."""

from collections.abc import Sequence
from pathlib import Path

import torch

from greyreid.cluster import train
from greyreid.core import adapt, evaluate, keep_freed_memory, link, write_report
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.synthetic.dataset import generate_dataset, write_tracks
from greyreid.core.inference.model import Model
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.report.pages import HTML_OUTPUT
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import write_atomically
from greyreid.launch.output import print_line, print_scores

logger = get_logger(__name__)

_DEMO_OVERRIDES = (
    "model.backbone=resnet10t",
    "model.pretrained=false",
    "model.widths=[128,64,128]",
    "data.size=[64,32]",
    "optimizer.lr=2e-3",
    "train.steps=150",
    "train.checkpoint_every=50",
)


def run_demo(output_directory: Path, overrides: Sequence[str]) -> None:
    """Run the demo in `output_directory`, with `key=value` `overrides` of its recipe."""
    config = load_recipe("greyreid-small", [*_DEMO_OVERRIDES, *overrides])
    data_directory = output_directory / "people"
    run_directory = output_directory / "run"
    report_path = output_directory / "report.html"
    HTML_OUTPUT.validate_target(report_path)
    keep_freed_memory()
    _ensure_dataset(data_directory, seed=0)

    torch.manual_seed(config.seed)
    untrained_model = Model(StreamNetwork(config.model, config.data.size, config.model.pretrained))
    initial_scores = evaluate(untrained_model, data_directory)
    logger.info(f"Before training, mAP is {100 * initial_scores['mAP']:.1f}.")
    train(config, data_directory, run_directory)
    final_scores = write_report(run_directory, data_directory, report_path)
    print("Scores on synthetic identities that were not in the training set:")
    print_scores({"before": initial_scores, "after": final_scores})
    print_line(f"Open the report: {report_path.absolute().as_uri()}")
    _adapt_and_link(run_directory, output_directory)


def _adapt_and_link(run_directory: Path, output_directory: Path) -> None:
    """Adapt to half of a second site's identities, link those, and evaluate on the other half."""
    site_directory = output_directory / "new-site"
    tracks_path = output_directory / "tracks.csv"
    adapted_directory = output_directory / "adapted"
    page_path = output_directory / "people.html"
    _ensure_dataset(site_directory, seed=1)
    write_tracks(site_directory, tracks_path)
    if not adapted_directory.exists():
        adapt(run_directory, tracks_path, adapted_directory)
    scores = {
        "as trained": evaluate(run_directory, site_directory),
        "adapted": evaluate(adapted_directory, site_directory),
    }
    summary = link(adapted_directory, tracks_path, output_directory / "people.csv", html=page_path)
    print("\nScores at a second site, with other cameras, adapted without identity labels:")
    print_scores(scores)
    print(
        f"Its {summary['tracks']} tracks were linked into {summary['people']} identities, "
        f"with a pair F1 of {summary['f1']:.2f}."
    )
    print_line(f"Open the links: {page_path.absolute().as_uri()}")


def _ensure_dataset(directory: Path, seed: int) -> None:
    if not directory.exists():
        logger.info("Generating synthetic images.")
        with write_atomically(directory) as temporary_directory:
            generate_dataset(temporary_directory, seed=seed)
