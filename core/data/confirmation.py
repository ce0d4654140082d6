"""Keeps model-labelled identities out of scores.

`link` groups the images that a model finds similar, so a score on its identities mostly measures
the model's agreement with itself. One unconfirmed row makes its whole identity unconfirmed.
"""

from greyreid.core.data.provenance import format_identities
from greyreid.core.data.table import JUNK, MODEL_LABELLER, ImageTable
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

CONFIRMATION_ADVICE = (
    "To confirm an identity, check its images and correct the table. Then change `labelled_by` "
    f"from `{MODEL_LABELLER}` to your name in each of its rows, or delete the column to confirm all"
)


def find_unconfirmed_identities(*splits: ImageTable) -> set[str]:
    """Return the identities that have a model-labelled row in any of `splits`."""
    identities = set().union(*(split.identities[split.is_model_labelled] for split in splits))
    return identities - {JUNK}


def require_confirmed_identities(source: str, *splits: ImageTable) -> set[str]:
    """Return the unconfirmed identities of `splits`, which the caller must exclude.

    Args:
        source: The name of the data, for messages.
        splits: The tables to be scored.

    Raises:
        UserError: Excluding them would empty a split, or leave fewer than two identities.
    """
    if not (unconfirmed := find_unconfirmed_identities(*splits)):
        return unconfirmed
    confirmed_by_split = [set(split.identities) - unconfirmed - {JUNK} for split in splits]
    confirmed_count = len(set().union(*confirmed_by_split))
    if confirmed_count < 2 or not all(confirmed_by_split):
        raise UserError(
            f"a model labelled {format_identities(unconfirmed)} in {source}, and scores on them "
            f"would be inflated; {confirmed_count:,} confirmed identities are too few to score. "
            f"{CONFIRMATION_ADVICE}"
        )
    logger.info(
        f"Only the {confirmed_count:,} confirmed identities of {source} are used; "
        f"{len(unconfirmed):,} model-labelled ones are left out."
    )
    return unconfirmed
