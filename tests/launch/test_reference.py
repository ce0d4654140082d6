"""The generated pages in docs/reference are current, and are valid Markdown."""

import re
from typing import Annotated, Literal

import pytest
from pydantic import Field

from greyreid.core.config.schema import Location
from tools.generate_reference import COMMAND, REFERENCE_DIRECTORY, RENDERERS, render_page
from tools.reference.markdown import format_docstring, format_link, format_table, split_attributes
from tools.reference.settings import format_type


@pytest.mark.parametrize("file_name", RENDERERS)
def test_page_is_current(file_name):
    is_current = (REFERENCE_DIRECTORY / file_name).read_text("utf-8") == render_page(file_name)
    assert is_current, f"docs/reference/{file_name} is stale; run `{COMMAND}`"


@pytest.mark.parametrize("file_name", RENDERERS)
def test_anchors_are_unique_and_links_resolve(file_name):
    text = re.sub(r"```.*?```", "", render_page(file_name), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    anchors = [format_link(heading).rpartition("#")[2].rstrip(")") for heading in headings]
    assert sorted(anchors) == sorted(set(anchors))
    assert set(re.findall(r"\]\(#(.*?)\)", text)) <= set(anchors)


def test_docstring_sections_become_markdown():
    docstring = """Compute a * b for `a*b`.

    Args:
        first: A description
            on two lines.
        second: <name>.

    Returns:
        The product.
    """
    assert format_docstring(docstring) == (
        "Compute a \\* b for `a*b`.\n\n**Args**\n\n- `first`: A description on two lines.\n"
        "- `second`: \\<name>.\n\n**Returns:** The product."
    )


def test_attributes_section_is_split_from_a_docstring():
    docstring = "Summary.\n\nAttributes:\n    size: Height\n        and width.\n\nMore."
    assert split_attributes(docstring) == ("Summary.\n\nMore.", {"size": "Height and width."})


def test_table_escapes_pipes_and_line_breaks():
    assert format_table(["a"], [["`x|y`\nz"]]) == "| a |\n|---|\n| `x\\|y` z |"


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Annotated[float, Field(ge=0, lt=1)] | None, "number ≥ 0, < 1 or `null`"),
        (Annotated[int, Field(ge=1, lt=2**63)], "integer ≥ 1"),
        (bool | Location, "boolean or path"),
        (tuple[int, int], "list of 2 × (integer)"),
        (tuple[Literal["a", "b"], ...], "list of (`a` or `b`)"),
    ],
)
def test_setting_type_is_described_in_words(annotation, expected):
    assert format_type(annotation) == expected
