"""Canonical times keep their text, and only compatible clocks are compared."""

import numpy as np
import pytest

from greyreid.core import UserError
from greyreid.core.data.times import (
    Clock,
    ClockType,
    get_clocks,
    parse_times,
    require_comparable,
    to_seconds,
)

NOON = 1_799_150_400  # 2027-01-05T12:00:00Z
HOUR = 3600


def test_stored_texts_are_already_canonical():
    # Galleries hold these texts, and the digests of runs cover them.
    texts = ["1799150400", "1799150400000", "1.7991504e+18", "2027-01-05 21:00:00+09:00"]
    assert parse_times(texts) == texts
    assert to_seconds([*texts, "20270105120000", "202701051200"]).tolist() == [NOON] * 6
    assert np.isnan(to_seconds(["", "nan", "None", "1_0"])).all()
    assert get_clocks([*texts, "None"]) == {Clock(ClockType.UNIX), Clock(ClockType.ZONED, 9 * HOUR)}


def test_only_unix_time_and_zoned_dates_mix():
    require_comparable(get_clocks(["1799150400", "2027-01-05T12:00+09:00"]), "the site")
    with pytest.raises(UserError, match="the site mix Unix time and elapsed seconds"):
        require_comparable(get_clocks(["1799150400", "12"]), "the site")
