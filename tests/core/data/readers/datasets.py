"""Small datasets on disk, for the tests of the readers."""

from greyreid.core.data.readers import read_data
from greyreid.core.data.table import DataSet, ImageTable
from tests.support import write_random_image

IDENTITY_CAMERA_PAIRS = [(identity, camera) for identity in range(1, 11) for camera in (1, 2)]
IMAGE_PATH = "images/p{identity}/{camera}.jpg"  # a template, as in `write_image_tree`


def create_files(root, names):
    """Create empty files, which suffice where no image is decoded."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def create_link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def create_data_set(root, train_name, test_name):
    """Create 12 training and 8 test identities, with 2 empty files from each of 3 cameras."""
    names = [
        (train_name if identity <= 12 else test_name).format(
            id=identity, camera=camera, letter="ABC"[camera - 1], n=n, role=["query", "test"][n]
        )
        for identity in range(1, 21)
        for camera in (1, 2, 3)
        for n in (0, 1)
    ]
    return create_files(root, names)


def write_image_tree(root, template):
    """Write an image for each of `IDENTITY_CAMERA_PAIRS`, at the path that `template` gives."""
    for identity, camera in IDENTITY_CAMERA_PAIRS:
        name = template.format(
            identity=identity,
            camera=camera,
            split="query" if camera == 1 else "gallery",
            market=f"{identity:04}_c{camera}s1_000000_00.jpg",
        )
        write_random_image(root / name)
    return root


def write_label_table(root, header, cells=",{identity},{camera}"):
    """Write images and `t.csv`. Each row is an image's path, followed by the template `cells`."""
    write_image_tree(root, IMAGE_PATH)
    lines = [header] if header else []
    for identity, camera in IDENTITY_CAMERA_PAIRS:
        lines.append((IMAGE_PATH + cells).format(identity=identity, camera=camera))
    (root / "t.csv").write_text("\n".join(lines) + "\n")
    return root / "t.csv"


def read_rows(source) -> ImageTable:
    return ImageTable.concat_rows(read_data(source).splits.values())


def count_rows(source):
    """Return the numbers of images, identities and cameras in all splits of `source`."""
    return tuple(read_rows(source).get_counts().values())


def count_splits(data: DataSet):
    """Return the numbers of images, identities and cameras in each split of `data`."""
    return [tuple(split.get_counts().values()) for split in data.splits.values()]
