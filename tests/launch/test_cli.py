"""Parsing, help, completion and exit codes. No command's implementation runs here."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from greyreid.cluster import exit_codes
from greyreid.core import UserError
from greyreid.core.config.loading import RECIPE_DIRECTORY, list_yaml_files
from greyreid.launch.cli import build_root_command, main
from greyreid.launch.commands import training
from greyreid.launch.commands.base import Command
from greyreid.launch.commands.options import list_recipe_names
from tools.reference.commands import iterate_commands

COMMANDS = dict(iterate_commands(build_root_command()))


@pytest.fixture
def parse_arguments(monkeypatch):
    """A function that returns the parameters that a command line passes to its command."""
    calls = []
    monkeypatch.setattr(Command, "invoke", lambda _, context: calls.append(context.params))

    def parse_line(line):
        assert main(line.split()) == 0
        return calls.pop()

    return parse_line


def make_recipes_raise(monkeypatch, exception):
    def raise_exception(*_, **__):
        raise exception

    monkeypatch.setattr(training, "print_table", raise_exception)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_complete_help(cli, name):
    command = COMMANDS[name]
    assert command.help
    for parameter in command.params:
        assert parameter.help, parameter.name
        assert parameter.metavar or parameter.is_flag, parameter.name
    assert cli(*name.split(), "-h").startswith(f"Usage: greyreid {name}")


def test_group_has_help(cli):
    assert "--install-completion" in cli("-h")
    assert "remove" in cli("gallery", "--help")


def test_version_is_printed(cli):
    assert cli("--version") == f"greyreid {version('greyreid')}\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "train r a=1 --data d b=2 --data=e --out o c=3",
            {"recipe": "r", "overrides": ["a=1", "b=2", "c=3"], "data": ["d", "e"]},
        ),
        ("--local_rank=1 train r --data d --out o", {"run_directory": "o"}),
        ("train r --data d --out o --out p", {"run_directory": "p"}),
        (
            "search m a --gallery g --track c 1 b --track d -2 --threshold -0.5",
            {"query_paths": ["a", "b"], "tracks": [("c", "1"), ("d", "-2")], "threshold": -0.5},
        ),
        ("search m -1 --gallery g -- --json", {"query_paths": ["-1", "--json"], "as_json": False}),
        ("gallery remove g --identity=--odd", {"identity": "--odd"}),
        ("gallery list caf\udce9", {"gallery_path": "caf\udce9"}),
        ("sweep r --data d --out o --space s --seeds 2,0,2", {"seeds": [2, 0]}),
        (
            "export m --out o --size 384X192 --branches rgb,joint",
            {"size": (384, 192), "branches": ["rgb", "joint"]},
        ),
        ("import f --out o", {"bgr": None}),
        ("import f --out o --no-bgr", {"bgr": False}),
    ],
)
def test_command_line_is_parsed(parse_arguments, line, expected):
    parameters = parse_arguments(line)
    assert {name: parameters[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("", "Missing command"),
        ("trian", "Did you mean 'train'?"),
        ("train r --data d", "Missing option '--out'"),
        ("table", "Missing argument 'RUN'"),
        ("doctor now", "unexpected extra argument"),
        ("eval m --rerenk", "--rerank"),
        ("gallery remove g --identity --dry-run", "'--identity' needs a value"),
        ("search m --gallery g --track c --json", "--track CAMERA TRACK"),
        ("gallery remove g --camera a --camera=b", "--camera only once"),
        ("search m a --gallery g --top many", "--top"),
        ("search m a --gallery g --by camera", "'image', 'track', 'identity'"),
        ("export m --out o --size 256", "HEIGHTxWIDTH"),
        ("sweep r --data d --out o --space s --seeds 0-2", "such as 0,1,2"),
        ("link m --data d --out o --precision high", "such as 0.95, auto or fp32"),
        ("doctor [red]\x1b[2J\u202e", r"[red]\x1b[2J\u202e"),
    ],
)
def test_usage_error_exits_with_2_and_one_line(cli, line, expected_message):
    (message,) = cli(*line.split(), code=2).splitlines()
    assert expected_message in message and message.isprintable()


@pytest.mark.parametrize(
    ("exception", "exit_code"),
    [
        (UserError("cause"), 2),
        (exit_codes.Diverged("cause"), 3),
        (exit_codes.LostRank("cause"), 4),
        (exit_codes.Stopped("cause"), 75),
        (KeyboardInterrupt(), 130),
    ],
)
def test_exception_sets_the_exit_code(cli, monkeypatch, exception, exit_code):
    make_recipes_raise(monkeypatch, exception)
    assert cli("recipes", code=exit_code) == ("greyreid: cause\n" if exception.args else "")


@pytest.mark.parametrize("exception_class", [KeyError, EOFError])
def test_bug_propagates_to_the_standard_excepthook(monkeypatch, exception_class):
    make_recipes_raise(monkeypatch, exception_class())
    excepthook = sys.excepthook
    with pytest.raises(exception_class):
        main(["recipes"])
    assert sys.excepthook is excepthook


def test_closed_pipe_exits_with_141_and_no_message():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-u", "-m", "greyreid.launch", "--version"]
    with open(write_end, "wb") as pipe:
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gallery re", ["remove"]),
        ("train greyreid-c", ["greyreid-cpu"]),
        ("search m --by t", ["track"]),
        ("sweep r --space la", ["lambda-margin"]),
        ("gallery remove g --camera c --dr", ["--dry-run"]),
    ],
)
def test_shell_completes_the_last_word(monkeypatch, capsys, line, expected):
    monkeypatch.setenv("_GREYREID_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"greyreid {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert capsys.readouterr().out.split() == expected


def test_completion_lists_every_shipped_recipe():
    assert set(list_recipe_names()) == set(list_yaml_files(RECIPE_DIRECTORY))
