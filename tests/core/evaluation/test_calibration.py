"""The threshold for a false-accept rate per pair, and its confidence interval."""

import numpy as np
import pytest
import torch

from greyreid.core import Embeddings, UserError
from greyreid.core.evaluation.calibration import find_pair_threshold
from tests.core.evaluation.test_metrics import ORACLE, normalize_rows


def calibrate_embeddings(query, gallery, far):
    features = map(torch.from_numpy, [query.features, gallery.features])
    return find_pair_threshold(*features, query.labels, gallery.labels, far)


@pytest.mark.parametrize("far", [1e-4, 1e-2, 0.3])
def test_threshold_is_the_lowest_that_satisfies_far(small_blocks, far):
    query, gallery = (Embeddings.load(ORACLE / f"{name}.npz") for name in ("query", "gallery"))
    cosines = normalize_rows(query.features) @ normalize_rows(gallery.features).T
    is_same = query.labels.identities[:, None] == gallery.labels.identities
    genuine = cosines[is_same & (query.labels.cameras[:, None] != gallery.labels.cameras)]
    impostor = cosines[~is_same]

    result = calibrate_embeddings(query, gallery, far)
    assert (result["impostor_pairs"], result["genuine_pairs"]) == (len(impostor), len(genuine))
    assert result["false_accepts"] == (impostor >= result["threshold"]).sum()
    assert result["far"] <= far < (impostor >= result["threshold"] - 3e-6).mean()
    assert result["tar"] == (genuine >= result["threshold"]).mean()
    with pytest.raises(UserError, match="far=1e-09 cannot be estimated"):
        calibrate_embeddings(query, gallery, 1e-9)


def test_threshold_interval_covers_the_large_sample_threshold():
    rng = np.random.default_rng(0)

    def calibrate_sample(identity_count):
        centres = rng.normal(size=(identity_count, 32))
        query, gallery = (
            Embeddings.of(
                centres.repeat(n, 0) + 0.5 * rng.normal(size=(identity_count * n, 32)),
                identities=np.arange(1, identity_count + 1).repeat(n),
                cameras=[n] * identity_count * n,
            )
            for n in (2, 6)
        )
        return calibrate_embeddings(query, gallery, far=0.05)

    reference, samples = calibrate_sample(400), [calibrate_sample(12) for _ in range(20)]
    lows, highs = np.array([sample["threshold_interval"] for sample in samples]).T
    assert np.mean((lows < reference["threshold"]) & (reference["threshold"] < highs)) >= 0.85
    assert np.ptp(reference["threshold_interval"]) < (highs - lows).min() / 5
    assert (reference["people"], samples[0]["people"]) == (400, 12)
