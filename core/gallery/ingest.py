"""`greyreid embed`: creates or extends a gallery from image files, or from another gallery."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from greyreid.core.data.hashes import add_content_hashes, compute_byte_digest
from greyreid.core.data.loading.pillow import MAX_BYTES
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.embeddings import EMBEDDINGS_FILE, Embeddings
from greyreid.core.gallery.lookup import find_slots
from greyreid.core.gallery.migration import canonicalize_rows
from greyreid.core.gallery.rows import find_unique_rows
from greyreid.core.gallery.serialization import insert_embeddings
from greyreid.core.gallery.sources import Source
from greyreid.core.gallery.store import Store, is_store, validate_store_directory
from greyreid.core.gallery.transaction import begin_transaction
from greyreid.core.gallery.working_copy import NpzWorkingCopy
from greyreid.core.gallery.writer import NO_FINGERPRINT_MESSAGE, SourceWriter
from greyreid.core.inference.model import Model, resolve_model
from greyreid.core.retrieval.validation import require_same_model
from greyreid.core.runtime.errors import UserError, format_item_list
from greyreid.core.runtime.files import StrPath, read_bytes
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import lock_target
from greyreid.core.runtime.progress import show_progress

logger = get_logger(__name__)

# Takes some rows, and returns the indices of those that have a feature, and the features.
FeatureProvider = Callable[[ImageTable], tuple[np.ndarray, np.ndarray]]

EMBED_BATCH_SIZES = {"cpu": 256, "cuda": 16_384}  # images per transaction, by device type
_COPY_BATCH_SIZE = 16_384
_LOOKUP_CHUNK_SIZE = 10_000  # files per read transaction, so that writers are not blocked for long


@dataclass(frozen=True)
class EmbedSummary:
    """The result of `build_gallery`.

    Attributes:
        embedded: The number of images whose content was new.
        total: The number of rows in the gallery afterwards.
        replaced: The number of rows that were deleted because their files have new content.
        erased: The number of images that were skipped because they were erased with their crops.
    """

    embedded: int
    total: int
    replaced: int = 0
    erased: int = 0

    def describe_dropped_images(self) -> list[str]:
        """Return a sentence for each of `replaced` and `erased` that is not 0."""
        counts = {
            "Replaced {:,} images whose files have new content.": self.replaced,
            "Skipped {:,} images that `gallery remove --delete-crops` erased.": self.erased,
        }
        return [sentence.format(count) for sentence, count in counts.items() if count]


def build_gallery(
    model: Model | StrPath, images: StrPath, out: StrPath, append: bool = False
) -> EmbedSummary:
    """Embed image files into a gallery on disk.

    Progress is saved in batches, and content that `out` already has is not embedded again. For
    images or features in memory, use `Gallery`.

    Args:
        model: A loaded model, or its directory.
        images: An image, a directory or a table; or a gallery, whose rows are copied.
        out: The directory of a store, or a file named `*.npz`.
        append: Whether to add to an existing gallery. If false, `out` must contain no other images.

    Returns:
        The counts `embedded`, `total`, `replaced` and `erased`.

    Raises:
        UserError: `out` is from another model, or contains other images without `append`; or some
            files are unreadable, in which case all the others have been saved.
    """
    is_file = os.path.isfile(out) or (_is_npz(out) and not is_store(out))
    if is_file:
        EMBEDDINGS_FILE.validate_target(out)
    else:
        validate_store_directory(out)
    model = resolve_model(model)
    if is_store(images) or _is_npz(images):
        return _copy_gallery(model, images, out, is_file, append)

    dataset = read_data(images)
    labels = ImageTable.concat_rows([*dataset.splits.values(), dataset.junk])
    labels = labels[find_unique_rows(labels)[0]]
    store, signatures = None, {}
    if not is_file:
        store = _open_output_store(out, model)
        signatures = {path: _get_stat_signature(path) for path in labels.paths}
        labels = replace(labels, digests=_get_stored_digests(store, labels.paths, signatures))
    source = Source(os.path.realpath(images), add_content_hashes(labels), signatures)
    errors = list(filter(None, source.labels.read_errors))

    def embed_batch(rows: ImageTable) -> tuple[np.ndarray, np.ndarray]:
        return _embed_files(model, rows, errors)

    batch_size = EMBED_BATCH_SIZES[model.device.type]
    summary = _write_source(model, source, out, store, append, embed_batch, batch_size)
    if errors:
        for sentence in summary.describe_dropped_images():
            logger.warning(sentence)
        heading = (
            f"{out} holds {summary.total:,} images, and lacks {len(errors):,} that cannot be used:"
        )
        raise UserError(format_item_list(heading, errors, max_items=None))
    return summary


def _write_source(
    model: Model,
    source: Source,
    output: StrPath,
    store: Store | None,
    append: bool,
    get_features: FeatureProvider,
    batch_size: int,
) -> EmbedSummary:
    """Write `source` to `store`, or if that is None to the `.npz` file `output`."""
    with ExitStack() as stack:
        working_copy = None
        if store is None:
            stack.enter_context(lock_target(output))
            working_copy = NpzWorkingCopy(output, source.labels, model, append)
            store = working_copy.store
            writer = SourceWriter(store, source, str(output), working_copy.external_clocks)
        else:
            writer = SourceWriter(store, source, str(output))

        pending_indices, embedded_count = writer.begin_source(model.provenance, append), 0
        with show_progress(None, "embedding", total=len(pending_indices), leave=False) as bar:
            for start in range(0, len(pending_indices), batch_size):
                indices = pending_indices[start : start + batch_size]
                is_last = start + batch_size >= len(pending_indices)
                valid_indices, features = get_features(writer.rows.labels[indices])
                writer.write_batch(indices[valid_indices], features, is_last)
                if working_copy and not is_last:
                    working_copy.save_if_due(writer)
                embedded_count += len(valid_indices)
                bar.update(len(indices))

        if working_copy:
            row_count = working_copy.save_file(writer)
        else:
            with store.begin_read():
                row_count = store.count_images()
    return EmbedSummary(embedded_count, row_count, len(writer.replaced_rows), writer.erased_count)


def _open_output_store(directory: StrPath, model: Model) -> Store:
    store = Store.open_or_create(directory, model.fingerprint, model.embedding_dim)
    store.require_model(model.fingerprint, model.embedding_dim)
    if not store.fingerprint:
        raise UserError(NO_FINGERPRINT_MESSAGE.format(directory))
    return store


def _get_stat_signature(path: str) -> str:
    """Return a string that changes with the file's content: no writer can reset `st_ctime`."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size:x} {status.st_mtime_ns:x} {status.st_ctime_ns:x}"


def _get_stored_digests(store: Store, paths: np.ndarray, signatures: dict[str, str]) -> np.ndarray:
    """Return the stored digest of each of `paths` whose signature is unchanged, or else ""."""
    digests: dict[str, str] = {}
    for start in range(0, len(paths), _LOOKUP_CHUNK_SIZE):
        with store.begin_read():
            slots = find_slots(store, "path", paths[start : start + _LOOKUP_CHUNK_SIZE])
            rows = store.get_rows(slots)
        columns = rows.labels.paths, rows.stat_signatures, rows.labels.digests
        for path, signature, digest in zip(*columns, strict=True):
            if signature and signature == signatures[path]:
                digests[path] = digest
    return np.array([digests.get(path, "") for path in paths], object)


def _embed_files(
    model: Model, rows: ImageTable, errors: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A `FeatureProvider` that skips files that changed after hashing, and adds to `errors`."""
    indices = np.arange(len(rows))
    while True:
        embed_error = None
        try:
            features = model.embed(rows.paths[indices], quiet=True)
        except UserError as error:
            embed_error = error
        changes = list(map(_describe_file_change, rows.paths[indices], rows.digests[indices]))
        errors += filter(None, changes)
        is_unchanged = np.array([not change for change in changes], bool)
        indices = indices[is_unchanged]
        if embed_error is None:
            return indices, features[is_unchanged]
        if not any(changes):
            raise embed_error


def _describe_file_change(path: str, digest: str) -> str | None:
    """Return an error message, unless the file at `path` still has `digest`."""
    try:
        is_unchanged = digest.startswith(compute_byte_digest(read_bytes(path, MAX_BYTES)))
    except UserError as error:
        return str(error)
    return None if is_unchanged else f"{path} changed while it was being embedded"


def _copy_gallery(
    model: Model, gallery: StrPath, output: StrPath, is_file: bool, append: bool
) -> EmbedSummary:
    """Copy the rows of `gallery` to `output`. No image is read."""
    embeddings = Embeddings.load(gallery)
    require_same_model(
        embeddings.fingerprint, embeddings.embedding_dim, model.fingerprint, model.embedding_dim
    )
    with lock_target(output) if is_file else nullcontext():
        if _copy_if_new(embeddings, output, is_file):
            return EmbedSummary(0, len(embeddings))
        if not embeddings.is_appendable:
            raise UserError(
                f"{gallery} has no model fingerprint or content digests, so it cannot be merged "
                f"into {output}; choose a new --out"
            )
        index_by_digest = {digest: i for i, digest in enumerate(embeddings.labels.digests)}

        def get_features(labels: ImageTable) -> tuple[np.ndarray, np.ndarray]:
            indices = [index_by_digest[digest] for digest in labels.digests]
            return np.arange(len(labels)), embeddings.features[indices]

        store = None if is_file else _open_output_store(output, model)
        rows = canonicalize_rows(embeddings.get_rows())
        rows = rows[find_unique_rows(rows.labels)[0]]
        source = Source(
            os.path.realpath(gallery),
            rows.labels,
            row_names=rows.sources,
            unfinished_sources=embeddings.unfinished_sources,
        )
        summary = _write_source(
            model, source, output, store, append, get_features, _COPY_BATCH_SIZE
        )
        return replace(summary, embedded=0)


def _copy_if_new(embeddings: Embeddings, output: StrPath, is_file: bool) -> bool:
    """Copy `embeddings` verbatim if `output` is a new gallery, and return whether it was."""
    if is_file:
        if is_new := not os.path.exists(output):
            embeddings.save(output)
        return is_new
    store = Store.open_or_create(output, embeddings.fingerprint, embeddings.embedding_dim)
    store.require_model(embeddings.fingerprint, embeddings.embedding_dim)
    with begin_transaction(store) as transaction:
        is_in_use = (
            store.get_slot_count("images")
            or store.get_unfinished_sources()
            or len(store.get_tombstones())
        )
        if is_new := not is_in_use and store.fingerprint == embeddings.fingerprint:
            insert_embeddings(transaction, embeddings)
    return is_new


def _is_npz(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".npz"
