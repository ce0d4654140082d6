"""The `greyreid` program: its Typer app, and the mapping of exceptions to exit codes."""

import atexit
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Annotated

import typer
from typer.core import TyperGroup

from greyreid.cluster import exit_codes
from greyreid.core.runtime.errors import UserError, escape_control_characters
from greyreid.launch.commands import (
    data,
    gallery,
    getting_started,
    retrieval,
    runs,
    search,
    sites,
    training,
)

PROGRAM_NAME = "greyreid"
_COMPLETION_VARIABLE = "_GREYREID_COMPLETE"  # set by the shell's completion script

app = typer.Typer(
    name=PROGRAM_NAME,
    rich_markup_mode=None,  # Plain help: rich is not imported, and no text is parsed as markup.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _module in (getting_started, training, runs, retrieval, search, gallery, sites, data):
    app.add_typer(_module.app)

# This command belongs to one method, and is deleted together with that method's package.
if find_spec("greyreid.launch.commands.recolor"):
    from greyreid.launch.commands import recolor

    app.add_typer(recolor.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"{PROGRAM_NAME} {version('greyreid')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, description="Print the version."
        ),
    ] = False,
    # The `deepspeed` launcher inserts this option. The rank is read from LOCAL_RANK instead.
    local_rank: Annotated[str | None, typer.Option("--local_rank", hidden=True)] = None,
) -> None:
    """Train, tune, evaluate and deploy person re-identification models."""


def run_program() -> int:
    """Run `main`, and exit without interpreter finalisation, which takes seconds with torch."""
    exit_code: int | None = None

    @atexit.register  # Registered before any library's handler, so it runs last.
    def exit_immediately() -> None:
        if exit_code is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_code)

    exit_code = main()
    return exit_code


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit code.

    A user's mistake prints one message on standard error. Any other exception propagates.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may be unable to encode a file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        _invoke_command(list(sys.argv[1:] if argv is None else argv))
    except typer.Exit as request:
        return request.exit_code
    except typer.TyperException as error:
        print(f"{PROGRAM_NAME}: {_format_usage_error(error)}", file=sys.stderr)
        return exit_codes.USER_ERROR
    except UserError as error:
        return _report_error(error, exit_codes.USER_ERROR)
    except exit_codes.Diverged as error:
        return _report_error(error, exit_codes.DIVERGED)
    except exit_codes.LostRank as error:
        return _report_error(error, exit_codes.LOST_RANK, on_every_rank=True)
    except exit_codes.Stopped as error:
        return _report_error(error, exit_codes.STOPPED)
    except BrokenPipeError:
        # Without this, the flush at exit would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def build_root_command() -> TyperGroup:
    """Return a new command tree for `app`."""
    root = typer.main.get_command(app)
    assert isinstance(root, TyperGroup)
    return root


def _invoke_command(arguments: list[str]) -> None:
    root = build_root_command()
    _drop_unused_group_options(root, arguments)
    if os.environ.get(_COMPLETION_VARIABLE):
        root.main(arguments, PROGRAM_NAME, _COMPLETION_VARIABLE)
    # `root.main` would exit with 1 on a broken pipe, and hide the traceback of an EOFError.
    with root.make_context(PROGRAM_NAME, arguments) as context:
        root.invoke(context)


def _drop_unused_group_options(group: TyperGroup, arguments: list[str]) -> None:
    """Remove the options of each group whose name in `arguments` is followed by a subcommand.

    Typer imports pydantic to convert even an absent option, which `COMMAND --help` does not need.
    """
    if arguments and (subcommand := group.commands.get(arguments[0])):
        group.params.clear()
        group.add_help_option = False
        if isinstance(subcommand, TyperGroup):
            _drop_unused_group_options(subcommand, arguments[1:])


def _format_usage_error(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    command_path = context.command_path if context else PROGRAM_NAME
    message = error.format_message()
    if not message.endswith((".", "?")):
        message += "."
    return escape_control_characters(f"{message} See `{command_path} --help`.")


def _report_error(error: Exception, exit_code: int, on_every_rank: bool = False) -> int:
    """Print `error`, once per node unless `on_every_rank`, and return `exit_code`."""
    from greyreid.core.runtime.progress import is_first_rank

    # Until the process group exists, an error is local to its rank, so each rank prints its own.
    distributed = sys.modules.get("torch.distributed")
    has_process_group = distributed is not None and distributed.is_initialized()
    if on_every_rank or not has_process_group or is_first_rank(on_node=True):
        print(f"{PROGRAM_NAME}: {error}", file=sys.stderr)
    return exit_code
