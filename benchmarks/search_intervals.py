"""Coverage of the interval that `calibrate` gives for a search's false-accept rate.

python -m benchmarks.search_intervals GALLERY

GALLERY holds identities, with tracks, that its model has not seen. Each trial splits them three
ways: to calibrate on, to enrol in a gallery, and as impostors whose images are the queries.
"""

import sys

import numpy as np

from greyreid.core import Embeddings
from greyreid.core.data.table import encode_labels
from greyreid.core.evaluation.open_set import average_tracks, calibrate_search

_TRIAL_COUNT = 100
# Calibration identities, enrolled identities, and the target false-accept rate.
_CASES = [(60, 25, 0.05), (100, 50, 0.05), (110, 400, 0.2), (300, 100, 0.01), (300, 300, 0.1)]


def main(gallery_path: str) -> None:
    images = Embeddings.load(gallery_path)
    print("by, calibration identities, enrolled, target: coverage; actual rate; interval")
    for by, entries in [("track", average_tracks(images)), ("image", images)]:
        image_labels, entry_labels = encode_labels(
            images.labels.identities, entries.labels.identities
        )
        similarities = images.features @ entries.features.T
        for calibration_count, enrolled_count, target_far in _CASES:
            rng, trials = np.random.default_rng(0), []
            first_impostor = calibration_count + enrolled_count
            for _ in range(_TRIAL_COUNT):
                order = rng.permutation(image_labels.max() + 1)
                image_order, entry_order = order[image_labels], order[entry_labels]
                is_enrolled = (entry_order >= calibration_count) & (entry_order < first_impostor)
                sample = images.select_rows(image_order < calibration_count)
                calibration = calibrate_search(sample, int(is_enrolled.sum()), by, target_far)
                impostor_rows = similarities[image_order >= first_impostor]
                top_similarities = impostor_rows.compress(is_enrolled, 1).max(1)
                far = np.mean(top_similarities >= calibration["threshold"])
                trials.append([far, *calibration["far_interval"]])
            actual_far, lower, upper = np.transpose(trials)
            coverage = np.mean((lower <= actual_far) & (actual_far <= upper))
            print(
                f"{by}, {calibration_count}, {enrolled_count}, {target_far:.0%}: {coverage:.0%}; "
                f"{actual_far.mean():.1%}; {np.median(lower):.1%} to {np.median(upper):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
