"""Agreement of estimated garment colours with Market-1501's attribute labels.

python -m benchmarks.color_agreement MARKET ATTRIBUTES
"""

import sys
from collections import Counter
from pathlib import Path

from greyreid.core.data.readers import read_data
from greyreid.core.methods.color.estimate import estimate_colors
from greyreid.core.methods.color.labels import GARMENTS, read_attributes


def main(data_path: str, attributes_path: str) -> None:
    dataset, labelled_colors = read_data(data_path), read_attributes(Path(attributes_path))
    for split_name, table in [("training", dataset.train), ("test", dataset.gallery)]:
        estimated_colors = estimate_colors(table)
        for index, garment in enumerate(GARMENTS):
            pairs = [
                (colors[index], labelled_colors[identity][index])
                for identity, colors in estimated_colors.items()
                if identity in labelled_colors and labelled_colors[identity][index]
            ]
            correct_count = sum(estimate == label for estimate, label in pairs)
            majority_count = max(Counter(label for _, label in pairs).values())
            print(
                f"{split_name}, {garment}: {correct_count / len(pairs):.1%} of {len(pairs)} "
                f"identities; the majority-class baseline is {majority_count / len(pairs):.1%}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
