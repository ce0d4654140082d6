"""The class of every command: stricter option parsing, a fuller synopsis, and console logging."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

if TYPE_CHECKING:
    from typer._click import Context

_OPTION_COUNTS_KEY = "greyreid.option_counts"
_NEGATIVE_NUMBER = re.compile(r"-\.?\d")


class Command(TyperCommand):
    """Pass this as `cls` to `app.command`."""

    def parse_args(self, ctx: "Context", args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # Shell completion parses incomplete command lines.
            args = self._validate_options(ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: "Context") -> Any:
        from greyreid.core.runtime.logs import log_to_console

        with log_to_console():
            return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: "Context") -> list[str]:
        """Return the synopsis: positional arguments, required options, then `[OPTIONS]`."""
        pieces = [format_argument(p) for p in self.params if isinstance(p, TyperArgument)]
        options = [p for p in self.params if isinstance(p, TyperOption)]
        pieces += [f"{option.opts[0]} {option.metavar}" for option in options if option.required]
        return [*pieces, "[OPTIONS]"]

    def _validate_options(self, context: "Context", arguments: list[str]) -> list[str]:
        """Check that each option has its values, and return `arguments` with the options first.

        Typer takes any next word as an option's value, so `--identity --dry-run` would consume
        the flag. It also takes a positional argument such as `-1` for an option.
        """
        options = {p.opts[0]: p for p in self.params if isinstance(p, TyperOption)}
        option_counts = context.meta[_OPTION_COUNTS_KEY] = Counter[str]()
        option_words: list[str] = []
        positionals: list[str] = []
        words = iter(arguments)
        for word in words:
            flag, has_inline_value, _ = word.partition("=")
            if word == "--":
                positionals.extend(words)
            elif flag not in options and not _is_option(word):
                positionals.append(word)
            else:
                option_words.append(word)
                option_counts[flag] += 1
                option = options.get(flag)
                if option is None or option.is_flag:
                    continue
                for _index in range(option.nargs - bool(has_inline_value)):
                    value = next(words, None)
                    if value is None or _is_option(value):
                        context.fail(f"Option '{flag}' needs a value: {flag} {option.metavar}.")
                    option_words.append(value)
        return [*option_words, "--", *positionals]


def reject_repetition(context: typer.Context, option: typer.CallbackParam, value: Any) -> Any:
    """Callback for an option that selects data, whose second value would hide the first."""
    flag = option.opts[0]
    if not context.resilient_parsing and context.meta[_OPTION_COUNTS_KEY][flag] > 1:
        context.fail(f"This command takes {flag} only once.")
    return value


def format_argument(argument: TyperArgument) -> str:
    """Return `argument` as a synopsis shows it, such as `MODEL` or `[KEY=VALUE...]`."""
    name = f"{argument.metavar}..." if argument.nargs == -1 else f"{argument.metavar}"
    return name if argument.required else f"[{name}]"


def _is_option(word: str) -> bool:
    if len(word) < 2 or not word.startswith("-") or _NEGATIVE_NUMBER.match(word):
        return False
    return " " not in word.partition("=")[0]
