"""The model report's camera pairs, and the HTML of the report and search pages."""

import shutil
from html.parser import HTMLParser

import numpy as np

from greyreid.core import Embeddings
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.csv_files import write_table
from greyreid.core.data.table import ImageTable
from greyreid.core.evaluation.camera_pairs import score_camera_pairs

MARKUP = '"><script>alert(1)'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_camera_pairs_isolate_the_failing_camera():
    def make_embeddings(camera, shift):
        features = np.roll(np.eye(5), shift, axis=0)
        return Embeddings.of(features, identities=range(5), cameras=[camera] * 5)

    parts = [make_embeddings("a", 0), make_embeddings("b", 0), make_embeddings("c", 1)]
    gallery = Embeddings(
        np.vstack([p.features for p in parts]), ImageTable.concat_rows(p.labels for p in parts)
    )
    pairs = score_camera_pairs(gallery.select_rows(gallery.labels.cameras != "b"), gallery, "cpu")
    actual = {"".join(key): (pair.rank1, pair.identity_count) for key, pair in pairs.items()}
    assert actual == {"ab": (1, 5), "ac": (0, 5), "ca": (0, 5), "cb": (0, 5)}


def test_pages_are_self_contained_and_escape_names(trained_run, synthetic_dataset, tmp_path, cli):
    data, rows = read_data(synthetic_dataset), []
    for name, split in [("query", data.query), ("gallery", data.gallery)]:
        for path, identity, camera in zip(
            split.paths, split.identities, split.cameras, strict=True
        ):
            copy = shutil.copy(path, tmp_path / f"{MARKUP}{len(rows)}.jpg")
            rows.append((copy, MARKUP + identity, camera, name))
    table, gallery = tmp_path / "t.csv", tmp_path / "g.npz"
    write_table(table, ["path", "identity", "camera", "split"], rows)
    cli("report", trained_run, "--data", table, "--out", tmp_path / "report.html")
    cli("embed", trained_run, table, "--out", gallery)
    rows[1][0].unlink()
    options = ["--gallery", gallery, "--top", 96, "--html", tmp_path / "search.html"]
    cli("search", trained_run, rows[0][0], *options)

    report, search = (ParsedPage(tmp_path / name) for name in ("report.html", "search.html"))
    for page in (report, search):
        assert MARKUP in page.text
        assert not page.find_all("script")
        assert {image["src"][:11] for image in page.find_all("img")} == {"data:image/"}
    assert len(report.find_all("polyline")) == 4
    assert all(text in report.text for text in ("corrects", "breaks", "Response maps"))
    assert {figure.get("class", "") for figure in report.find_all("figure")} == {
        "true",
        "false",
        "",
    }
    assert f"{trained_run.name}:" in report.text and "t.csv" in report.text
    assert [cell.get("class") for cell in report.find_all("td")].count("weakest") == 1
    assert "no image" in search.text
