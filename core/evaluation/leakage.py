"""Selects the identities to score a model on: confirmed ones that it was not fitted on."""

from dataclasses import dataclass

from greyreid.core.data.check import check_data
from greyreid.core.data.confirmation import (
    find_unconfirmed_identities,
    require_confirmed_identities,
)
from greyreid.core.data.ground_truth import split_query_gallery
from greyreid.core.data.hashes import add_content_hashes
from greyreid.core.data.provenance import Provenance, format_identities
from greyreid.core.data.splits import Partition
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_TRAINING_ADVICE = (
    "Pass other identities, or train with data.test_fraction or data.val_fraction above 0"
)
_ADAPTATION_ADVICE = (
    "Pass identities that were neither in its training data nor in the data of `adapt`"
)


@dataclass(frozen=True)
class EvaluationSet:
    """The rows that a model is scored on."""

    query: ImageTable
    gallery: ImageTable
    role: str  # "validation" if the model's run held them out for tuning; otherwise "test"


def select_unseen_identities(
    data: DataSet, provenance: Provenance, preferred_role: str = "test", advice: str | None = None
) -> EvaluationSet:
    """Return checked queries and a gallery, of `preferred_role` if `data` has such identities.

    `advice` replaces the suggested fix in the error for identities that `provenance` lists.
    """
    data.require_identities()
    data = _drop_unconfirmed_identities(data)
    if not provenance.is_complete:
        logger.warning(
            "the model, or one that it derives from, has no record of its training images, so "
            "it may have been fitted on some of the scored identities."
        )
    advice = advice or (_ADAPTATION_ADVICE if len(provenance.adaptation) else _TRAINING_ADVICE)
    selected = None
    if not has_test_split(data):
        selected = _search_unsplit_rows(
            data, provenance, [preferred_role, "test", "validation"], advice
        )
    elif preferred_role == "validation" and len(provenance.validation):
        selected = _search_unsplit_rows(data, provenance, ["validation"], advice)
    selected = selected or _select_test_split(data, provenance, advice)
    scored = DataSet(data.root, data.layout, query=selected.query, gallery=selected.gallery)
    check_data(
        Partition(scored, ImageTable.from_columns(), ImageTable.from_columns())
    ).log_and_raise()
    return selected


def has_test_split(data: DataSet) -> bool:
    """Return whether `data` has query or gallery rows."""
    return bool(len(data.query) or len(data.gallery))


def _drop_unconfirmed_identities(data: DataSet) -> DataSet:
    scored = [data.query, data.gallery] if has_test_split(data) else [data.train]
    unconfirmed = require_confirmed_identities(str(data.root), *scored)
    return (
        data.map_splits(lambda split: split[~split.get_identity_mask(unconfirmed)])
        if unconfirmed
        else data
    )


def _select_test_split(data: DataSet, provenance: Provenance, advice: str) -> EvaluationSet:
    query, gallery = add_content_hashes(data.query), add_content_hashes(data.gallery)
    test_rows = ImageTable.concat_rows([query, gallery])
    training_rows = add_content_hashes(
        data.train[data.train.get_identity_mask(test_rows.identities)]
    )
    if seen := provenance.find_seen_identities(ImageTable.concat_rows([training_rows, test_rows])):
        raise UserError(
            f"the model was fitted on {format_identities(seen)} in the test split of "
            f"{data.root}, so its scores there would be inflated. {advice}"
        )
    return EvaluationSet(query, gallery, "test")


def _search_unsplit_rows(
    data: DataSet, provenance: Provenance, roles: list[str], advice: str
) -> EvaluationSet | None:
    """Search the images that belong to no test split for each of `roles` in turn."""
    rows = add_content_hashes(data.train)
    identities, seen = set(rows.identities), provenance.find_seen_identities(rows)
    validation = (
        provenance.find_validation_identities(rows) - seen - find_unconfirmed_identities(rows)
    )
    groups = {"validation": validation, "test": identities - seen - validation}
    for role in roles:
        query, gallery = split_query_gallery(rows[rows.get_identity_mask(groups[role])])
        if len(query) and len(groups[role]) > 1:
            status = "held out for validation" if role == "validation" else "unseen"
            logger.info(
                f"Using {len(groups[role]):,} of the {len(identities):,} identities, which are "
                f"{status}; the model was fitted on {len(seen):,}."
            )
            return EvaluationSet(query, gallery, role)
    if "test" not in roles:
        return None
    if seen:
        raise UserError(
            f"the model was fitted on {format_identities(seen)} of the {len(identities):,} in "
            f"{data.root}, which leaves too few unseen ones to score. {advice}"
        )
    raise UserError(
        f"{data.root} has no queries: it needs a query and a gallery split or, with no splits, "
        "at least two identities that appear in more than one camera, track or image"
    )
