"""Path patterns match as a backtracking expression would, in bounded time."""

import random
import re

import pytest

from greyreid.core import UserError
from greyreid.core.data.path_patterns import PathPattern


@pytest.mark.parametrize(
    "pattern",
    [
        "*_" * 7 + "{track}.png",
        "*_" * 40 + "{track}.png",
        "{identity}_{camera}_{time}_{date}_{split}_{upper_color}_{lower_color}_{track}.png",
        "*_*_*_*_{track}_*_*_{track}.png",
    ],
)
def test_many_separators_cause_no_exponential_backtracking(pattern):
    # A backtracking match of 240 underscores would not end within any test run.
    assert PathPattern(pattern).match_path("_" * 240 + ".jpg") is None
    assert PathPattern(pattern).match_path("_" * 240 + ".png")["track"].strip("_") == ""


def test_search_for_repeated_fields_is_bounded():
    pattern = PathPattern("*_{camera}_*_{track}_*_{camera}_*_{track}.png")
    with pytest.raises(UserError, match="set the length of each repeated field"):
        pattern.match_path("_" * 240 + "x.png")


def test_matches_equal_those_of_a_backtracking_expression():
    rng, match_count = random.Random(0), 0
    for _ in range(400):
        pattern, expression = "", ""
        for name in [*rng.choices(["", "camera", "track", "split"], k=rng.randint(0, 3)), "track"]:
            if not name:
                pattern, expression = pattern + "*", expression + ".*?"
            elif f"<{name}>" in expression:
                pattern, expression = pattern + f"{{{name}}}", expression + f"(?P={name})"
            elif name == "split":
                pattern, expression = pattern + "{split:2}", expression + "(?P<split>[^/]{2})"
            else:
                pattern, expression = pattern + f"{{{name}}}", expression + f"(?P<{name}>[^/]+?)"
            literal = rng.choice(["_", "/", "a", "_/", "__"])
            pattern, expression = pattern + literal, expression + literal
        if rng.random() < 0.5:
            pattern, expression = pattern + "*", expression + ".*?"
        path_pattern = PathPattern(pattern)
        for _ in range(100):
            path = "".join(rng.choices("__a/", k=rng.randint(2, 14)))
            expected = re.fullmatch(expression, path)
            assert path_pattern.match_path(path) == (expected and expected.groupdict()), (
                pattern,
                path,
            )
            match_count += bool(expected)
    assert match_count > 2000
