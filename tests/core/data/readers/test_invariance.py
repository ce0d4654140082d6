"""The same images give the same index in every layout and CSV dialect."""

import os
import random
import unicodedata
from collections import defaultdict
from pathlib import Path

import pytest

from greyreid.core import index_folder
from greyreid.core.data.readers import read_data
from tests.core.data.readers.datasets import create_files, create_link, read_rows

MARKET_SPLITS = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
VERI_SPLITS = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
IDENTITY_NAMES = ["007", "7", "NA", "Zoë Müller", "null", "1e3", "0", "true", *"abcdefgh"]
PATH_TEMPLATES = {
    "duke": "{market}/{identity:04}_c{camera}_f{n:07}.jpg",
    "cuhk03": "detected/{market}/{identity:04}_c{camera}_{n}.png",
    "veri": "{veri}/{identity:04}_c{camera:03}_{n:08}_0.jpg",
    "upper case": "{upper_market}/{identity:04}_C{camera}S1_{n}.JPG.JPG",
    "directories": "{title}/{name}/{n}.JPEG",
}
DIALECTS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "no-break spaces": lambda text: text.replace("Zoë ", "Zoë\xa0", 3),
    "empty rows": lambda text: text.replace("\n", "\n,,,\n\n"),
    "title": lambda text: "Crops, March\n\n" + text,
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "capitals": lambda text: text.replace(
        "path,identity,camera,split", "Path,IDENTITY,Camera,Split"
    ).replace(",train", ",Train"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "quotes": lambda text: '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text[:3000]) + text[3000:],
}


def list_records(data):
    """Return the split, real path, identity and camera of each image."""
    return [
        (split_name, os.path.realpath(path), identity, camera)
        for split_name, split in data.splits.items()
        for path, identity, camera in zip(*split.columns[:3], strict=True)
    ]


def group_records(records, has_cameras=True):
    """Return the sets of files with an equal split, identity or camera, without the labels."""
    groups = defaultdict(set)
    for split_name, path, identity, camera in records:
        groups["split", split_name].add((split_name, path))
        groups["identity", identity].add((split_name, path))
        if has_cameras:
            groups["camera", camera].add((split_name, path))
    return {frozenset(members) for members in groups.values()}


@pytest.fixture(scope="module")
def records(synthetic_dataset):
    return list_records(read_data(synthetic_dataset))


@pytest.mark.parametrize("layout", PATH_TEMPLATES)
def test_directory_layout_gives_the_same_index(records, tmp_path, layout):
    root = tmp_path / "0099_c9 data"  # a directory name must not be parsed as labels
    for n, (split_name, target, identity, camera) in enumerate(records):
        path = root / PATH_TEMPLATES[layout].format(
            market=MARKET_SPLITS[split_name],
            upper_market=MARKET_SPLITS[split_name].upper(),
            veri=VERI_SPLITS[split_name],
            title=split_name.title(),
            name=IDENTITY_NAMES[int(identity) - 1],
            identity=int(identity),
            camera=int(camera),
            n=n,
        )
        create_link(path, target)
        create_files(path.parent, ["Thumbs.db", ".DS_Store", f"._{path.name}"])
    has_cameras = layout != "directories"
    for source in (root, tmp_path):
        actual = list_records(read_data(source))
        assert group_records(actual, has_cameras) == group_records(records, has_cameras)


@pytest.mark.parametrize("directory_template", ["{}", "mask_{}_v2"])
def test_msmt17_layout_gives_the_same_index(records, tmp_path, directory_template):
    for n, (split_name, target, identity, camera) in enumerate(records):
        number = (int(identity) - 1) % 8  # training and test are both numbered from 0
        name = f"{number:04}/{number:04}_{n:03}_{int(camera):02}_0303morning_0015_0.jpg"
        subset = "train" if split_name == "train" else "test"
        create_link(tmp_path / directory_template.format(subset) / name, target)
        with (tmp_path / f"list_{'val' if n < 9 else split_name}.txt").open("a") as list_file:
            list_file.write(f"{name} {number}\n")
    assert group_records(list_records(read_data(tmp_path))) == group_records(records)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialect_gives_the_same_index(synthetic_dataset, records, tmp_path, dialect):
    create_link(tmp_path / "crops", synthetic_dataset)
    lines = ["path,identity,camera,split"]
    for split_name, path, identity, camera in records:
        relative_path, name = (
            os.path.relpath(path, synthetic_dataset),
            IDENTITY_NAMES[int(identity) - 1],
        )
        lines.append(f"crops/{relative_path},{name},door {camera},{split_name}")
    (tmp_path / "Labels.CSV").write_bytes(DIALECTS[dialect]("\n".join(lines) + "\n").encode())
    for source in (tmp_path / "Labels.CSV", tmp_path):
        data = read_data(source)
        assert group_records(list_records(data)) == group_records(records)
        assert set(data.train.identities) == set(IDENTITY_NAMES[:8])


def test_every_reader_normalizes_labels(tmp_path):
    identity, camera = (unicodedata.normalize("NFD", name) for name in ("José", "cam_entrée"))
    crops = create_files(tmp_path / "crops", [f"{identity}/{camera}/0.jpg", f"B/{camera}/0.jpg"])
    index_folder(crops, "{identity}/{camera}/*", tmp_path / "indexed.csv")
    cells = [identity, f"'%{identity}", identity.replace("e", "e\u200b")]
    (tmp_path / "typed.csv").write_text(
        "path,identity,camera\n" + "".join(f"0.jpg,{cell},{camera}\n" for cell in cells)
    )
    for source in (crops, tmp_path / "indexed.csv", tmp_path / "typed.csv"):
        rows = read_data(source).train
        assert set(rows.identities) - {"B"} == {"Jos\xe9"}
        assert set(rows.cameras) == {"cam_entr\xe9e"}


def write_random_table(rng, rows, directory):
    """Write `rows` with random titles, column order, dialect and number format."""
    titles = [
        rng.choice(["path", "Filename", "img_path", "image"]),
        rng.choice(["identity", "PID", "person id", "label"]),
        rng.choice(["camera", "camid", "Cam", "camera-id"]),
        "remark",
    ]
    order, delimiter, quote = rng.sample(range(4), 4), rng.choice(",;\t|"), rng.choice(["", '"'])
    format_number, slash = rng.choice(["{}", "{}.0", " {} "]).format, rng.choice("/\\")
    cells = [
        [os.path.relpath(path, directory).replace("/", slash), *map(format_number, labels), "é"]
        for path, *labels in rng.sample(rows, len(rows))
    ]
    lines = [delimiter.join(quote + row[i] + quote for i in order) for row in [titles, *cells]]
    lines.insert(rng.randrange(1, len(lines)), rng.choice(["", delimiter * 3, lines[0]]))
    newline, preamble = rng.choice(["\n", "\r\n", "\r"]), rng.choice([[], ["Crops of March", ""]])
    text = newline.join([*preamble, *lines])
    (directory / "t.csv").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
    return directory / "t.csv"


def write_random_tree(rng, rows, directory):
    """Link `rows` into a random directory layout, among files that are not images."""
    template = rng.choice(
        [
            "{identity:04}_c{camera}s1_{n}.jpg",
            "{identity:04}/{identity:04}_C{camera}_f{n}.PNG",
            "Zoë {identity}/{identity}_c{camera:03}_{n}.jpeg",
            "p{identity}/cam{camera}/{n}.jpg",
            "p{identity}/camera_{camera}/t{n}/0.jpg",
            "Cam {camera}/{identity:04}_c{camera}_{n}.jpg",
        ]
    )
    root = directory / rng.choice(["", "wrapped", "0007_c9/wrapped"])
    for n, (target, identity, camera) in enumerate(rows):
        path = root / template.format(identity=identity, camera=camera, n=n)
        create_link(path, target)
        (path.parent / rng.choice(["Thumbs.db", ".DS_Store", "notes.txt"])).touch()
    return directory


def group_paths(paths, labels):
    groups = defaultdict(set)
    for path, label in zip(paths, labels, strict=True):
        groups[label].add(path)
    return set(map(frozenset, groups.values()))


@pytest.mark.parametrize("seed", range(40))
def test_random_dialect_or_layout_gives_the_same_index(tmp_path, seed):
    rng = random.Random(seed)
    rows = [
        (tmp_path / "files" / f"{identity} {camera} {n}.jpg", identity, camera)
        for identity in rng.sample(range(300), rng.randint(6, 12))
        for camera in rng.sample(range(1, 5), rng.randint(2, 3))
        for n in range(rng.randint(1, 2))
    ]
    (tmp_path / "data").mkdir()
    write_source = write_random_table if seed % 2 else write_random_tree
    actual = read_rows(write_source(rng, rows, tmp_path / "data"))
    actual_paths = [Path(path).resolve() for path in actual.paths]

    paths, identities, cameras = zip(*rows, strict=True)
    assert sorted(actual_paths) == sorted(paths)
    assert group_paths(actual_paths, actual.identities) == group_paths(paths, identities)
    assert group_paths(actual_paths, actual.cameras) == group_paths(paths, cameras)
