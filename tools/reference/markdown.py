"""Markdown for tables, links and Google-style docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

GLOSSARY_NOTE = "The [glossary](../glossary.md) defines the terms."

_CODE_SPAN = re.compile(r"(`[^`]*`)")
_LIST_SECTIONS = ("Args", "Attributes", "Raises")
_SECTION = re.compile(
    r"^(Args|Attributes|Raises|Returns|Yields|Examples?):\n((?:(?: +.*)?(?:\n|\Z))+)", re.MULTILINE
)


def escape_text(text: str) -> str:
    """Escape the characters outside code spans that Markdown would read as emphasis or HTML."""
    parts = _CODE_SPAN.split(text)
    parts[::2] = [re.sub(r"\*|<(?=[\w/])", r"\\\g<0>", part) for part in parts[::2]]
    return "".join(parts)


def format_link(heading: str) -> str:
    """Return a link to `heading` on the same page, by GitHub's rule for anchors."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def format_code_block(code: str, language: str) -> str:
    """Return `code` as a fenced block."""
    return f"```{language}\n{code}\n```"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of Markdown cells, without its empty columns."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    if not columns:
        return ""
    heading_line, *lines = map(_format_row, zip(*columns, strict=True))
    return "\n".join([heading_line, "|---" * len(columns) + "|", *lines])


def get_summary(docstring: str | None) -> str:
    """Return the first paragraph of `docstring`, on one line."""
    return escape_text(" ".join(inspect.cleandoc(docstring or "").split("\n\n")[0].split()))


def format_docstring(docstring: str | None) -> str:
    """Return a Google-style `docstring` as Markdown."""
    # `split` gives text, then a (title, body, text) triple for each section.
    introduction, *parts = _SECTION.split(inspect.cleandoc(docstring or ""))
    blocks = [escape_text(introduction.strip())]
    for title, body, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        blocks += [_format_section(title, textwrap.dedent(body).strip()), escape_text(text.strip())]
    return "\n\n".join(filter(None, blocks))


def split_attributes(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Return `docstring` without its `Attributes:` section, and that section's descriptions."""
    text = inspect.cleandoc(docstring or "")
    for section in _SECTION.finditer(text):
        if section[1] == "Attributes":
            entries = _parse_entries(textwrap.dedent(section[2]).strip())
            descriptions = {name: entry for names, entry in entries for name in names.split(", ")}
            return text[: section.start()] + text[section.end() :], descriptions
    return text, {}


def _format_section(title: str, body: str) -> str:
    if title.startswith("Example"):
        return f"**{title}**\n\n{format_code_block(body, 'python')}"
    if title not in _LIST_SECTIONS:
        text = "\n".join(line.strip() for line in body.splitlines())
        return f"**{title}:** {escape_text(text)}"
    items = (f"- `{name}`: {description}" for name, description in _parse_entries(body))
    return f"**{title}**\n\n" + "\n".join(items)


def _parse_entries(body: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the Markdown description of each entry in a section's dedented `body`."""
    for entry in re.split(r"\n+(?=\S)", body):  # Continuation lines are indented.
        name, _, description = " ".join(entry.split()).partition(": ")
        yield name, escape_text(description)


def _format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
