"""Read and validate a run's inputs before its first step, and compare them when it resumes."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from greyreid.cluster.runs import records
from greyreid.core.config.model_config import StoredConfig
from greyreid.core.config.schema import Config
from greyreid.core.data.check import check_data
from greyreid.core.data.ground_truth import get_exclusion_groups, split_query_gallery
from greyreid.core.data.hashes import (
    add_content_hashes,
    get_byte_digests,
    hash_files,
    require_readable,
)
from greyreid.core.data.provenance import PROVENANCE_FILE, Provenance, format_identities
from greyreid.core.data.readers import Sources, read_data, to_source_list
from greyreid.core.data.run_table import (
    RunTableRow,
    iterate_run_rows,
    read_run_table,
    read_table_provenance,
)
from greyreid.core.data.sampler import assign_default_labels
from greyreid.core.data.splits import Partition, group_by_source, join_sources, partition_data
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.methods import Method
from greyreid.core.models.provenance import reconstruct_run_provenance
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import hash_file, hash_values
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

QueryGalleryPair = tuple[ImageTable, ImageTable]


@dataclass(frozen=True)
class RunInputs:
    """The data of a run.

    Attributes:
        partition: All datasets, joined and split into training, validation and test images.
        provenance: The provenance that the run's model will have.
        validation: The validation queries and gallery; None if no unseen identity remains.
        test: The same for the test split.
        digests: The digest of each input's contents, by setting.
        metadata: Further fields for the run's record.
    """

    partition: Partition
    provenance: Provenance
    validation: QueryGalleryPair | None
    test: QueryGalleryPair | None
    digests: dict[str, str]
    metadata: dict[str, str]

    def shrink_batch(self, config: Config) -> Config:
        """Return `config` with `batch.identities` capped at the data's, if `batch.shrink` is on."""
        if not config.batch.shrink:
            return config
        identity_count = len(np.unique(assign_default_labels(self.partition.data.train)))
        if not 2 <= identity_count < config.batch.identities:
            return config
        logger.info(
            f"There are only {identity_count} identities to train on, fewer than "
            f"batch.identities={config.batch.identities}, so every batch contains all of them."
        )
        batch = config.batch.model_copy(update={"identities": identity_count})
        return config.model_copy(update={"batch": batch})

    def add_extra_images(self, extra_images: dict[str, ImageTable]) -> Self:
        """Validate a method's `extra_images`, and return a copy that includes them as inputs."""
        digests, provenances = dict(self.digests), [self.provenance]
        for key, images in extra_images.items():
            images = add_content_hashes(images, _inspect_on_all_ranks)
            require_readable(images)
            columns = (get_byte_digests(images.digests), *images.labels)
            digests[key] = hash_values(column.tolist() for column in columns)
            provenances.append(Provenance.from_tables(images))
        return replace(self, digests=digests, provenance=Provenance.union(provenances))

    def require_unchanged(self, stored_digests: dict[str, str], run_directory: Path) -> None:
        """Raise `UserError` if an input differs from the `stored_digests` of `run_directory`.

        A missing input is not a change, because initial weights are read only at step 0.
        """
        changed_keys = [
            key for key, digest in stored_digests.items() if self.digests.get(key, digest) != digest
        ]
        changes = self._describe_image_changes(run_directory) if "data" in changed_keys else []
        changes += [f"{key} has different contents" for key in changed_keys if key != "data"]
        if changes:
            raise records.make_resume_mismatch_error(run_directory, changes)

    def _describe_image_changes(self, run_directory: Path) -> list[str]:
        stored_rows, current_rows = (
            read_run_table(run_directory),
            list(iterate_run_rows(self.partition)),
        )
        changes = []
        for description, rows, other_rows in [
            ("new or changed", current_rows, stored_rows),
            ("missing or changed", stored_rows, current_rows),
        ]:
            row_keys = _drop_paths(rows)
            unmatched = Counter(row_keys) - Counter(_drop_paths(other_rows))
            paths = [row[0] for row, key in zip(rows, row_keys, strict=True) if key in unmatched]
            if paths:
                changes.append(
                    f"{unmatched.total()} images are {description}, such as {', '.join(paths[:3])}"
                )
        fix = f"--data {run_directory / 'data.csv'} selects the original images and labels"
        return [*(changes or ["the images are in a different order"]), fix]


def read_inputs(
    data: Sources,
    config: Config,
    method_class: type[Method],
    run_directory: Path,
    previous_record: records.RunRecord | None,
) -> RunInputs:
    """Read, split and validate a run's data. Every rank must call this.

    Args:
        data: One dataset, or a list of them.
        config: The run's settings.
        method_class: The method to train.
        run_directory: The run's output directory.
        previous_record: The record in `run_directory`, if the run resumes.
    """
    with ranks.fail_on_all_ranks():
        sources = read_sources(data, method_class)
        if previous_record:  # the models that the run started from may no longer exist
            if previous_record.format > 1:
                inherited = Provenance.load(run_directory / PROVENANCE_FILE)
            else:
                inherited = reconstruct_run_provenance(run_directory)
            # An approximate match could move a held-out identity, and so change the split.
            seen_in_training = read_table_provenance(run_directory).drop_perceptual_hashes()
        else:
            inherited = seen_in_training = get_inherited_provenance(sources, config, method_class)
    partitions = [
        partition_data(source, config.data, seen_in_training, _inspect_on_all_ranks)
        for source in sources
    ]
    combined = join_sources(partitions)
    check_data(combined, needs_pairs=method_class.needs_identities).log_and_raise()
    if not len(combined.data.train):
        raise UserError(f"{combined.data.root} has no training images")

    with ranks.fail_on_all_ranks():
        train_tables, metadata = method_class.add_labels(config, [p.data for p in partitions])
        digests = _hash_input_weights(config)
    combined = join_sources(
        [
            replace(part, data=replace(part.data, train=train_table))
            for part, train_table in zip(partitions, train_tables, strict=True)
        ]
    )
    for note in combined.notes:
        logger.info(note)
    if not inherited.is_complete:
        logger.warning(
            "a model that this run starts from has no record of its training images, "
            "so the scored identities may include some that it was trained on."
        )

    provenance = Provenance.union([inherited, combined.get_provenance()])
    validation_pairs = [
        split_query_gallery(t) for t in group_by_source(combined.validation).values()
    ]
    validation = _select_unseen("validation", validation_pairs, provenance, is_predefined=False)
    test_pairs = [(combined.data.query, combined.data.gallery)]
    is_predefined = any(source.is_presplit for source in sources)
    test = _select_unseen("test", test_pairs, provenance, is_predefined)
    if scored_pair := test or validation:
        metadata |= {"rule": get_exclusion_groups(*scored_pair)[0]}
    digests["data"] = hash_values(_drop_paths(iterate_run_rows(combined)))
    if any(combined.all_images.times):
        digests["data times"] = hash_values(combined.all_images.times)
    return RunInputs(combined, provenance, validation, test, digests, metadata)


def read_sources(data: Sources, method_class: type[Method]) -> list[DataSet]:
    """Index each dataset in `data`, and check that it has the labels that `method_class` needs."""
    sources = [read_data(source) for source in to_source_list(data)]
    if not sources or len({os.path.realpath(source.root) for source in sources}) < len(sources):
        raise UserError("pass at least one dataset as --data, and each only once")
    for source in sources:
        if method_class.needs_identities or len(source.query):
            source.require_identities()
    return sources


def get_inherited_provenance(
    sources: list[DataSet], config: Config, method_class: type[Method]
) -> Provenance:
    """Return the provenance of the models in `config`, and of generated images in `sources`."""
    generated = (Provenance.from_generated_directory(source.directory) for source in sources)
    return Provenance.union(
        [method_class.load_inherited_provenance(config), *generated]
    ).get_inheritable()


def _select_unseen(
    split_name: str, pairs: list[QueryGalleryPair], provenance: Provenance, is_predefined: bool
) -> QueryGalleryPair | None:
    """Join `pairs`, and drop the identities in `provenance`. Return None if too few remain.

    A split that the dataset defines (`is_predefined`) is scored in full or not at all.
    """
    query = ImageTable.concat_rows(pair[0] for pair in pairs)
    gallery = ImageTable.concat_rows(pair[1] for pair in pairs)
    if seen_identities := provenance.find_seen_identities(ImageTable.concat_rows([query, gallery])):
        logger.info(
            f"The training images of this run, or of a model that it starts from, include "
            f"{format_identities(seen_identities)} of its {split_name} split, "
            f"{'which is' if is_predefined else 'which are'} therefore not scored."
        )
        query, gallery = (
            table[~table.get_identity_mask(seen_identities)] for table in (query, gallery)
        )
        if is_predefined or len(set(query.identities)) < 2:
            return None
    return (query, gallery) if len(query) else None


def _hash_input_weights(config: Config) -> dict[str, str]:
    """Return the digest of each model and weights file that `config` names, if it exists."""
    model_paths = {
        key: path for key, path in config.get_model_paths().items() if os.path.exists(path)
    }
    digests = {
        key: StoredConfig.from_directory(path).fingerprint for key, path in model_paths.items()
    }
    weights_path = config.model.pretrained
    if isinstance(weights_path, str) and os.path.isfile(weights_path):
        digests["model.pretrained"] = hash_file(weights_path)
    return digests


def _drop_paths(rows: Iterable[RunTableRow]) -> list[RunTableRow]:
    """Keep each row's labels and byte digest, which depend on neither its path nor the decoder."""
    return [(*row[1:-1], row[-1].partition("-")[0]) for row in rows]


def _inspect_on_all_ranks(paths: np.ndarray) -> np.ndarray:
    """Run `hash_files` on `paths`, with one shard per rank, and gather the results."""
    if len(set(ranks.all_gather_objects(hash_values(map(os.path.basename, paths))))) > 1:
        raise UserError("the ranks see different files in the data; put it on shared storage")
    with ranks.fail_on_all_ranks():
        local_results = hash_files(ranks.share(paths))
    return ranks.gather_shards(local_results)
