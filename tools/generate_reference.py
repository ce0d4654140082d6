"""Write docs/reference from the code: `python -m tools.generate_reference`."""

from pathlib import Path

from tools.reference.commands import render_commands
from tools.reference.python_api import render_python_api
from tools.reference.settings import render_settings

COMMAND = "python -m tools.generate_reference"
REFERENCE_DIRECTORY = Path(__file__).parent.parent / "docs" / "reference"
RENDERERS = {
    "commands.md": render_commands,
    "settings.md": render_settings,
    "python.md": render_python_api,
}


def render_page(file_name: str) -> str:
    """Return the current text of the page `file_name`, a key of `RENDERERS`."""
    notice = f"<!-- Generated from the code by `{COMMAND}`. Do not edit. -->"
    return "\n\n".join(block for block in [notice, *RENDERERS[file_name]()] if block) + "\n"


def write_pages() -> None:
    """Write every page into `REFERENCE_DIRECTORY`."""
    REFERENCE_DIRECTORY.mkdir(exist_ok=True)
    for file_name in RENDERERS:
        path = REFERENCE_DIRECTORY / file_name
        path.write_text(render_page(file_name), encoding="utf-8", newline="\n")
        print(f"Wrote {path}.")


if __name__ == "__main__":
    write_pages()
