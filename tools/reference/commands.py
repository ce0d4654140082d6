"""commands.md, from the Typer app."""

from collections.abc import Iterator

from typer import Context
from typer.core import TyperArgument, TyperGroup, TyperOption

from greyreid.launch.cli import PROGRAM_NAME, build_root_command
from greyreid.launch.commands.base import Command, format_argument
from tools.reference.markdown import (
    GLOSSARY_NOTE,
    escape_text,
    format_code_block,
    format_docstring,
    format_link,
    format_table,
    get_summary,
)

_INTRODUCTION = """\
`greyreid COMMAND --help`, or `-h`, prints the same text. Options may come before or after
positional arguments.
Write a value that starts with a hyphen, and is not a number, as `--option=VALUE`.
Results go to standard output, and progress and errors to standard error."""
_EXIT_CODES = (
    ("0", "Success."),
    ("1", "A bug, with its traceback, or a failed check in `doctor`."),
    ("2", "The command or its input is invalid. One message names the cause."),
    ("3", "Training diverged: a loss or a weight is not finite."),
    ("4", "Another process of a distributed job died or hung."),
    ("75", "A signal stopped the job after it saved its state. The same command resumes it."),
    ("130", "Interrupted by Ctrl-C."),
    ("141", "Standard output was closed, as by `head`."),
)


def iterate_commands(group: TyperGroup, prefix: str = "") -> Iterator[tuple[str, Command]]:
    """Yield each command below `group` with its full name after `prefix`, such as `data crop`."""
    for name, command in group.commands.items():
        if isinstance(command, TyperGroup):
            yield from iterate_commands(command, f"{prefix}{name} ")
        else:
            assert isinstance(command, Command), f"register {name} with cls=Command"
            yield prefix + name, command


def render_commands() -> Iterator[str]:
    """Yield the page's blocks."""
    root = build_root_command()
    commands = dict(iterate_commands(root, f"{PROGRAM_NAME} "))
    yield "# Commands"
    yield f"{_INTRODUCTION}\n{GLOSSARY_NOTE} `KEY=VALUE` overrides a [setting](settings.md)."
    yield format_table(
        ["Command", "Purpose"],
        ([format_link(name), get_summary(command.help)] for name, command in commands.items()),
    )
    yield "## Global options"
    yield format_table(
        ["Option", "Description"],
        (
            [f"`{option.opts[0]}`", escape_text(option.help or "")]
            for option in root.params
            if isinstance(option, TyperOption) and not option.hidden
        ),
    )
    yield "## Exit codes"
    yield format_table(["Code", "Meaning"], _EXIT_CODES)
    for name, command in commands.items():
        yield f"## {name}"
        yield format_code_block(
            " ".join([name, *command.collect_usage_pieces(Context(command))]), "text"
        )
        yield format_docstring(command.help)
        yield format_table(
            ["Argument", "Default", "Description"],
            (
                [_format_name(parameter), _format_default(parameter), escape_text(parameter.help)]
                for parameter in command.params
                if isinstance(parameter, TyperArgument | TyperOption) and parameter.help
            ),
        )


def _format_name(parameter: TyperArgument | TyperOption) -> str:
    if isinstance(parameter, TyperArgument):
        return f"`{format_argument(parameter).strip('[]')}`"
    if parameter.is_flag:
        return ", ".join(f"`{flag}`" for flag in [*parameter.opts, *parameter.secondary_opts])
    return f"`{parameter.opts[0]} {parameter.metavar}`"


def _format_default(parameter: TyperArgument | TyperOption) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if parameter.default is None or parameter.default is False:
        return ""
    return f"`{parameter.default}`"
