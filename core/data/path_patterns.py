"""Matches paths against a pattern such as `{camera}/{track}/*`, in bounded time."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from greyreid.core.runtime.errors import UserError

FIELD_NAMES = ("identity", "camera", "track", "time", "date", "split", "upper_color", "lower_color")

_FIELD = re.compile(rf"\{{({'|'.join(FIELD_NAMES)})(?::([1-9]\d{{0,2}}))?\}}")
_MAX_TOKEN_COUNT = 100
_MAX_SEARCH_STEPS = 100_000  # for one path, where a field is repeated


@dataclass(frozen=True)
class _Token:
    """A star, a field, or literal text."""

    expression: str  # a regular expression; lazy if the length is variable
    field_name: str = ""
    is_variable: bool = False

    @property
    def is_star(self) -> bool:
        return self.is_variable and not self.field_name


class PathPattern:
    """A compiled pattern. Fields and `*` match lazily, and only `*` can match a slash."""

    def __init__(self, pattern: str) -> None:
        """Raise `UserError` if `pattern` is invalid."""
        self._tokens = _tokenize_pattern(pattern)
        self._token_names = [token.field_name for token in self._tokens if token.field_name]
        self.field_names = list(dict.fromkeys(self._token_names))
        self._expression = _compile_atomic(self._tokens)

    def match_path(self, path: str) -> dict[str, str] | None:
        """Return the text of each field in `path`, or None if `path` does not match."""
        if not (match := self._expression.fullmatch(path)):
            return None
        values = dict(zip(self._token_names, match.groups(), strict=True))
        has_repeats = len(values) < len(self._token_names)
        if has_repeats and tuple(map(values.get, self._token_names)) != match.groups():
            return self._search_equal_repeats(path)
        return values

    def _search_equal_repeats(self, path: str) -> dict[str, str] | None:
        """Return the first match in which every repeated field has one text, by memoised search."""
        repeated_names = [name for name, n in Counter(self._token_names).items() if n > 1]
        expressions = [re.compile(token.expression, re.DOTALL) for token in self._tokens]
        visited_states, steps = set(), iter(range(_MAX_SEARCH_STEPS))

        def match_from(index: int, start: int, values: dict[str, str]) -> dict[str, str] | None:
            if next(steps, None) is None:
                raise UserError(
                    f"--pattern can match {path!r} in too many ways; set the length of each "
                    "repeated field, as in {track:4}"
                )
            if index == len(self._tokens):
                return values if start == len(path) else None
            if (state := (index, start, *map(values.get, repeated_names))) in visited_states:
                return None
            visited_states.add(state)
            name, expression = self._tokens[index].field_name, expressions[index]
            if not (shortest := expression.match(path, start)):
                return None
            if name in values:
                end = start + len(values[name])
                return (
                    match_from(index + 1, end, values) if path[start:end] == values[name] else None
                )
            last_end = len(path) if self._tokens[index].is_variable else shortest.end()
            for end in range(shortest.end(), last_end + 1):
                if name and "/" in path[start:end]:
                    break
                next_values = values | {name: path[start:end]} if name else values
                if result := match_from(index + 1, end, next_values):
                    return result
            return None

        return match_from(0, 0, {})


def _tokenize_pattern(pattern: str) -> list[_Token]:
    normalized = unicodedata.normalize("NFC", pattern).removeprefix("./")
    tokens = list(map(_parse_token, re.findall(r"\*+|\{[^{}]*\}|[{}]|[^*{}]+", normalized)))
    if not any(token.field_name for token in tokens):
        raise UserError(
            f"--pattern {pattern!r} has no field; an example is '{{camera}}/{{track}}/*'"
        )
    if any(first.is_variable and second.is_variable for first, second in pairwise(tokens)):
        raise UserError(
            f"--pattern {pattern!r} has two adjacent parts of variable length; put the separator "
            "between them, or set a length, as in {identity:4}"
        )
    if len(tokens) > _MAX_TOKEN_COUNT:
        raise UserError(f"--pattern has {len(tokens)} parts; the limit is {_MAX_TOKEN_COUNT}")
    return tokens


def _parse_token(text: str) -> _Token:
    if text[0] == "*":
        return _Token(".*?", is_variable=True)
    if text[0] not in "{}":
        return _Token(re.escape(text))
    if not (field := _FIELD.fullmatch(text)):
        raise UserError(
            f"--pattern has {text!r}, which is not a valid field. Write {{camera}}, or "
            f"{{camera:2}} for two characters; the fields are {', '.join(FIELD_NAMES)}"
        )
    name, length = field.groups()
    return _Token(f"[^/]{{{length}}}" if length else "[^/]+?", name, is_variable=not length)


def _compile_atomic(tokens: list[_Token]) -> re.Pattern[str]:
    """Return an expression with one group per field, which ignores that some are repeated.

    The earliest match of the text after a variable-length token leaves the longest remainder, so
    atomic groups lose no match. They keep the time quadratic in the path's length.
    """
    pieces = [f"({t.expression})" if t.field_name else t.expression for t in tokens] + [r"\Z"]
    expression, open_group_count = "", 0
    for token, piece in zip([*tokens, _Token("")], pieces, strict=True):
        if token.is_star:
            # A star's group spans the fields up to the next star, which cannot cross a slash.
            expression += ")" * open_group_count + f"(?>{piece}(?>"
            open_group_count = 2
        elif token.is_variable:
            expression += f"{')' if open_group_count else ''}(?>{piece}"
            open_group_count = open_group_count or 1
        else:
            expression += piece
    return re.compile(expression + ")" * open_group_count, re.DOTALL)
