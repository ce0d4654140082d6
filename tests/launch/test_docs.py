"""The manual's examples run on synthetic images, and its links and cited names are valid."""

import logging
import re
import shlex
import shutil

import onnx
import pytest

from benchmarks.page import PAGE_PATH, render_page
from greyreid.cluster import train
from greyreid.core import Embeddings
from greyreid.core.config.registry import get_builtin_methods
from tests.support import ROOT, TINY, read_metric, write_random_identities, write_random_image

HANDWRITTEN_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*HANDWRITTEN_PAGES, *sorted(ROOT.glob("docs/reference/*.md"))]
# Options of deepspeed, torchrun, Slurm and the benchmarks that the manual shows.
EXTERNAL_OPTIONS = {
    *("--hostfile", "--module", "--no_ssh", "--node_rank", "--master_addr", "--nproc-per-node"),
    *("--array", "--gpus", "--wrap", "--wait", "--fit", "--gpu", "--quick", "--resume"),
}
# A third-party model whose embedding is the mean colour of four stripes.
POOLING_GRAPH = """
    <ir_version: 8, opset_import: ["" : 13]>
    pooling (float[N, 3, 64, 32] images) => (float[N, 12] features) {
        stripes = AveragePool<kernel_shape = [16, 32], strides = [16, 32]>(images)
        features = Flatten(stripes)
    }
"""


def read_code_blocks(page, language, section=None):
    """Return the code blocks in `language` of `page`, or only of its `section`."""
    text = (ROOT / "docs" / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(cli, page, *train_overrides):
    """Run the shell commands of `page`, training at a tiny size, and return their output."""
    output = ""
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        _, *arguments = shlex.split(line)
        if arguments[0] == "train":
            # The first two of TINY select the backbone, which model.init supplies instead.
            arguments += [*(TINY[2:] if "model.init=" in line else TINY), *train_overrides]
        output += cli(*arguments)
    return output


def run_library_example(section):
    """Run the Python code in `section` of library.md, and return its variables."""
    variables = {}
    exec("\n".join(read_code_blocks("library.md", "python", section)), variables)
    return variables


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.slow
def test_labelled_tutorial_and_evaluation_example_run(synthetic_dataset, tmp_path, cli):
    for path in synthetic_dataset.glob("*/*.jpg"):
        dataset = "new-crops" if path.name > "0016" else "crops"
        directory = tmp_path / dataset / f"Zoë {path.name[:4]}"
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    for name in ("query.jpg", "a.jpg", "b.jpg"):
        shutil.copy(min(synthetic_dataset.glob("query/0016*")), name)
    # Calibrating a search among 200 images needs this many identities.
    write_random_identities(tmp_path / "crops", 54, 24)
    output = run_commands(cli, "labelled.md", "data.val_fraction=0.7", "data.size=[32,16]")
    assert re.search("1.0000 +Zoë 0016", output) and "200 images" in output
    assert len(Embeddings.load("gallery")) == 192 + 54 * 24

    shutil.rmtree("runs/first")
    shutil.move("runs/tuned", "runs/first")
    assert run_library_example("Embedding and evaluating")["similarity"] == pytest.approx(1)


def test_labelled_tutorial_recipe_shrinks_its_batch_to_forty_identities(tmp_path, cli):
    write_random_identities(tmp_path / "crops", 40, 2)
    overrides = [setting for setting in TINY if not setting.startswith("batch.")]
    command = read_code_blocks("labelled.md", "sh", "2. Train")[0]
    cli(*shlex.split(command)[1:], *overrides, "train.steps=1")
    assert len(read_metric("runs/first", "val/mAP")) == 1


def test_gallery_commands_and_examples_run(trained_run, tmp_path, cli):
    shutil.copytree(trained_run, "runs/first")
    for track in ("monday/cam1/3", "monday/cam2/7", "tuesday/cam1/9", "tuesday/cam2/8"):
        write_random_identities(tmp_path / track, 1, 3, "{n}.jpg")
    for name in ("query.jpg", "a.jpg", "b.jpg"):
        write_random_image(tmp_path / name)
    output = run_commands(cli, "gallery.md")
    assert "cam2" in output and "9 images, 0 identities, 3 tracks, 2 cameras" in output
    assert (tmp_path / "hits.html").read_text().count("camera <b>cam2") == 2
    assert "2 tracks" in cli("search", trained_run, "monday", "--gallery", "gallery", code=2)

    variables = run_library_example("Galleries")
    best_match = variables["directory_matches"][0]
    assert (best_match.track, variables["removed_count"]) == ("3", 3)
    assert best_match.similarity == pytest.approx(1, abs=1e-3)
    assert {match.track for match in variables["track_matches"]} == {"3", "8"}
    assert variables["image_matches"][0].identity == "Ana"
    assert [match.identity for match in variables["embedding_matches"]] == ["Ben"]


@pytest.mark.slow
def test_tracks_tutorial_and_linking_example_run(synthetic_dataset, tmp_path, cli):
    for path in synthetic_dataset.glob("bounding_box_train/*.jpg"):
        directory = tmp_path / "crops" / path.name[5:7] / path.name[:4]
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    onnx.save(onnx.parser.parse_model(POOLING_GRAPH), "public.onnx")
    # Adaptation takes time cubic in the embedding dimension, so this model's is small.
    train("greyreid-small", synthetic_dataset, "runs/market", [*TINY, "model.widths=[16,8,16]"])
    assert "24 tracks" in run_commands(cli, "own-data.md", "self_train.rounds=1")
    assert (tmp_path / "site.onnx").exists()

    summary = run_library_example("Adapting and linking")["summary"]
    assert summary["tracks"] == 24 and summary["estimated_precision"] >= 0.9
    assert (tmp_path / "people.html").read_text().count("<img") == 24


@pytest.mark.slow
def test_custom_loss_and_methods_train(synthetic_dataset, tmp_path, cli):
    (tmp_path / "DATA").symlink_to(synthetic_dataset)
    (tmp_path / "my_reid.py").write_text("\n".join(read_code_blocks("extending.md", "python")))
    assert "24 queries" in run_commands(cli, "extending.md")
    assert min(read_metric("runs/compact", "compactness")) > 0
    assert len(read_metric("runs/staged")) == 4
    assert len(read_metric("runs/clustered", "teacher")) == 4


def test_logging_example_enables_progress_messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with caplog.at_level(logging.WARNING, "greyreid"):  # restores the level afterwards
        run_library_example("Errors and logging")
        assert logging.getLogger("greyreid.core").isEnabledFor(logging.INFO)
        assert logging.root.handlers


def test_cited_settings_exist():
    keys = {
        key
        for method in get_builtin_methods().values()
        for key in method.config_class().to_flat_dict()
    }
    sections = "|".join({key.split(".")[0] for key in keys if "." in key})
    text = "".join(page.read_text() for page in HANDWRITTEN_PAGES)
    cited_keys = set(re.findall(rf"`((?:{sections})\.\w+)[`=]", text))
    cited_keys |= set(re.findall(rf" ((?:{sections})\.\w+)=", text))
    file_names = {"data.csv", "model.safetensors"}
    attributes = {"batch.views", "batch.labels", "batch.step", "batch.cameras", "model.precision"}
    assert cited_keys - keys - file_names - attributes == set()


def test_cited_options_exist():
    pattern = r"(?<![\w-])--[a-z][\w-]*"
    options = set(re.findall(pattern, (ROOT / "docs/reference/commands.md").read_text()))
    text = "".join(page.read_text() for page in HANDWRITTEN_PAGES)
    assert set(re.findall(pattern, text)) - options - EXTERNAL_OPTIONS == set()


def test_speed_page_matches_stored_results():
    assert PAGE_PATH.read_text() == render_page(), "run `python -m benchmarks.page`"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT) for page in ALL_PAGES if page.name != "README.md"]
    assert [path for path in paths if f"]({path})" not in readme] == []


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), f"{path}#{anchor}"
