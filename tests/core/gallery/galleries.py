"""Galleries, tables and a fast model for the tests of galleries."""

import csv
import io
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.stores import FINGERPRINT, generate_embeddings
from greyreid.core import Embeddings
from greyreid.core.data.hashes import add_content_hashes
from greyreid.core.data.loading.pillow import open_image
from greyreid.core.data.provenance import Provenance
from greyreid.core.gallery import serialization, transaction
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.vectors import l2_normalize_rows
from greyreid.core.inference.model import Model
from tests.support import write_random_image

both_gallery_types = pytest.mark.parametrize("gallery", ["store", "gallery.npz"])


def make_thumbnail(image):
    """Return `image`, in any form that `Model.embed` takes, at 2 × 4 pixels."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    elif isinstance(image, bytes):
        image = Image.open(io.BytesIO(image))
    elif not isinstance(image, Image.Image):
        image = open_image(image)
    return image.resize((2, 4))


class ThumbnailModel(Model):
    """Embeds an image as its thumbnail. Raises `SystemExit` after `max_batches` batches."""

    def __init__(self, max_batches=np.inf):
        self.embedding_dim, self.fingerprint, self.device = 24, "thumbnail", torch.device("cpu")
        self.provenance, self.max_batches = Provenance(), max_batches

    def embed(self, images, quiet=False):
        self.max_batches -= 1
        if self.max_batches < 0:
            raise SystemExit
        pixels = np.array(list(map(make_thumbnail, images)), np.float32)
        return l2_normalize_rows(pixels.reshape(-1, self.embedding_dim) - 127.5)


MODEL = ThumbnailModel()
START_TIME = 1_800_000_000
EMBEDDINGS = generate_embeddings(0, 1200, embedding_dim=37, track_length=6)


class LookupModel(Model):
    """Embeds the image named "7" as row 7 of `table`."""

    def __init__(self, table):
        self.table, self.embedding_dim, self.fingerprint, self.device = (
            table,
            table.shape[1],
            "",
            "cpu",
        )

    def embed(self, images):
        return l2_normalize_rows(self.table[list(map(int, images))])


def insert_in_batches(store, embeddings, batch_size=500):
    batch_indices = np.arange(len(embeddings)) // batch_size
    for index in range(batch_indices[-1] + 1):
        with transaction.begin_transaction(store) as batch:
            serialization.insert_embeddings(batch, embeddings.select_rows(batch_indices == index))


def write_store(directory, embeddings=EMBEDDINGS, batch_size=500):
    """Append `embeddings` to the store in `directory`, and return `directory`."""
    store = Store.open_or_create(directory, FINGERPRINT, embeddings.features.shape[1])
    insert_in_batches(store, embeddings, batch_size)
    return directory


def replace_labels(embeddings, **labels):
    columns = {name: np.array(column, object) for name, column in labels.items()}
    return replace(embeddings, labels=replace(embeddings.labels, **columns))


def write_tracks(*directories, image_count=3):
    """Write `image_count` images to each of `directories`, and return their paths."""
    return [
        write_random_image(f"{path}/{index}.jpg")
        for path in directories
        for index in range(image_count)
    ]


def write_table(path, header, rows):
    """Write a table whose first column is `path`, and any of its images that do not exist."""
    rows = list(rows)
    for image_path, *_ in rows:
        write_random_image(image_path)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["path", *header.split(",")], *rows])
    return path


def list_rows(gallery, column="paths"):
    """Return the sorted values of `column`; paths are cut to their last four parts."""
    values = getattr(Embeddings.load(gallery).labels, column)
    return sorted("/".join(value.split("/")[-4:]) for value in values)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_format_1(gallery, paths, is_unfinished=False, **labels):
    """Write a gallery with no sources, in which every time that is a number counts as seconds."""
    paths = [str(write_random_image(path).absolute()) for path in paths]
    unhashed = Embeddings.of(MODEL.embed(paths), paths=paths, **labels)
    embeddings = Embeddings(
        unhashed.features, add_content_hashes(unhashed.labels), MODEL.fingerprint
    )
    if gallery.endswith(".npz"):
        embeddings.save(gallery)
        with np.load(gallery) as file:
            arrays = dict(file)
        np.savez(gallery, **arrays, unfinished=is_unfinished)
        return
    to_seconds = transaction.to_sortable_seconds

    def misread_as_seconds(times):
        pairs = zip(times, to_seconds(times), strict=True)
        return np.array([float(text) if text.isdecimal() else seconds for text, seconds in pairs])

    store = Store.open_or_create(gallery, MODEL.fingerprint, MODEL.embedding_dim)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transaction, "to_sortable_seconds", misread_as_seconds)
        patch.setattr(serialization, "canonicalize_rows", lambda rows: rows)
        insert_in_batches(store, embeddings)
    with closing(sqlite3.connect(f"{gallery}/gallery.sqlite")) as connection:
        connection.executescript(
            f"""
            ALTER TABLE images DROP labelled_by; ALTER TABLE images DROP source;
            ALTER TABLE facts DROP unfinished_sources; ALTER TABLE facts DROP clocks;
            DROP TABLE tombstones; PRAGMA user_version = 1;
            UPDATE facts SET unfinished = {int(is_unfinished)};
            """
        )
