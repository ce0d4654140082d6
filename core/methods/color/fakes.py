"""Samples and labels the generated images, or fakes, in a Color-Sensitive batch."""

from collections import defaultdict

import numpy as np

from greyreid.core.data.table import ImageTable, encode_labels, group_rows_by_code
from greyreid.core.methods.color.labels import GARMENTS, get_garment_colors, normalize_colors
from greyreid.core.methods.color.settings import ColorSection
from greyreid.core.runtime.errors import UserError


class FakeSampler:
    """Samples `fake_colors` outfits × `fake_instances` fakes of each requested identity.

    Attributes:
        table: The rows of `fakes` whose identity is in `train`. The others would leak held-out
            identities into training.
    """

    def __init__(self, fakes: ImageTable, train: ImageTable, config: ColorSection) -> None:
        train_identities = set(train.identities)
        self.table = normalize_colors(fakes[fakes.get_identity_mask(train_identities)])
        if missing := sorted(train_identities - set(fakes.identities)):
            raise UserError(
                f"data.fakes has no image of {len(missing)} training identities, such as "
                f"{missing[0]}; run `greyreid recolor` on this data"
            )
        outfits = get_outfit_names(self.table)
        if "/" in outfits:  # both colours are empty
            raise UserError("every image in data.fakes needs an upper_color or a lower_color")
        self._rows_by_identity = group_rows_by_code(encode_labels(self.table.identities)[0])
        self._outfit_codes = encode_labels(outfits)[0]
        self._config = config

    def __call__(self, identities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return rows [P, fake_colors, fake_instances] of `table`, for P identity indices."""
        groups = []
        for identity in identities:
            rows = self._rows_by_identity[identity]
            outfits = rng.permutation(np.unique(self._outfit_codes[rows]))
            for outfit in np.resize(outfits, self._config.fake_colors):
                outfit_rows = rng.permutation(rows[self._outfit_codes[rows] == outfit])
                groups.append(np.resize(outfit_rows, self._config.fake_instances))
        return np.reshape(groups, (len(identities), self._config.fake_colors, -1))


def get_outfit_names(table: ImageTable) -> np.ndarray:
    """Return `UPPER/LOWER`, the two colour names, for each row of `table`."""
    return table.upper_colors + "/" + table.lower_colors


def encode_garment_colors(real: ImageTable, fakes: ImageTable) -> np.ndarray:
    """Return the upper and lower colour codes of `real` followed by `fakes`, [N, 2]; 0 if unknown.

    An untranslated garment has no label in `fakes`. It inherits its identity's colour, if all real
    images of that identity agree.
    """
    columns = []
    for garment in GARMENTS:
        real_colors = get_garment_colors(real, garment)
        colors_by_identity: defaultdict[str, set[str]] = defaultdict(set)
        for identity, color in zip(real.identities, real_colors, strict=True):
            colors_by_identity[identity].add(color)
        inherited_colors = {
            identity: min(colors) if len(colors) == 1 else ""
            for identity, colors in colors_by_identity.items()
        }
        fake_labels = zip(fakes.identities, get_garment_colors(fakes, garment), strict=True)
        fake_colors = [color or inherited_colors[identity] for identity, color in fake_labels]
        all_colors = np.array([*real_colors, *fake_colors], object)
        # Encoding the empty name alongside reserves code 0 for it.
        columns.append(encode_labels(all_colors, np.array([""], object))[0])
    return np.stack(columns, axis=1)
