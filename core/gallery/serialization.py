"""Converts between a store and `Embeddings`, which are the contents of an `.npz` file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from greyreid.core.gallery.embeddings import EMBEDDINGS_FILE, Embeddings
from greyreid.core.gallery.migration import canonicalize_rows
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.transaction import Transaction, begin_transaction
from greyreid.core.runtime.errors import translate_file_errors
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.outputs import lock_target


def insert_embeddings(transaction: Transaction, embeddings: Embeddings) -> None:
    """Insert all of `embeddings` without deduplication. In an empty store, row i gets slot i."""
    transaction.insert_rows(canonicalize_rows(embeddings.get_rows()), embeddings.features)
    transaction.set_unfinished_sources(embeddings.unfinished_sources)
    transaction.add_tombstones(embeddings.tombstones)


def load_store(embeddings: Embeddings, indexed: bool = False) -> Store:
    """Return a store in memory with the rows of `embeddings`. It borrows their features."""
    store = Store.create_in_memory(embeddings.fingerprint, embeddings.embedding_dim, indexed)
    with begin_transaction(store) as transaction:
        insert_embeddings(transaction, embeddings)
    return store


@contextmanager
def begin_file_transaction(file: StrPath, is_removal: bool) -> Iterator[Transaction]:
    """Lock and load the `.npz` `file`, yield a transaction on it, and replace it with the result.

    With `is_removal`, the transaction may only delete rows, and the others keep their exact values
    and dtypes. The format cannot represent an empty gallery, so an empty result deletes `file`.
    """
    with lock_target(file):
        EMBEDDINGS_FILE.validate_target(file)
        original = Embeddings.load(file)
        store = load_store(original)
        with begin_transaction(store) as transaction:
            yield transaction
        with store.begin_read():
            if is_removal:
                keep_mask = np.isin(np.arange(len(original)), store.get_image_slots())
                result = replace(
                    original.select_rows(keep_mask),
                    unfinished_sources=store.get_unfinished_sources(),
                    tombstones=store.get_tombstones(),
                )
            else:
                result = Embeddings.from_store(store)
        if len(result):
            result.save(file)
        else:
            with translate_file_errors("delete", file):
                Path(file).resolve().unlink()
