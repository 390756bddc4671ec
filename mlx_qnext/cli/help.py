"""The layout of `--help`, and the shell's completion of model names."""

import re
from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

from mlx_qnext.checkpoint import library
from mlx_qnext.checkpoint.hub import DEMO
from mlx_qnext.checkpoint.names import SHORT_NAMES

# What a flag's value is called, unless the flag has a `metavar`. Any other is a number or text.
_VALUES = {
    "NAME": ("adapter", "allow_host", "draft", "mtp", "session", "upload"),
    "SIZE": ("budget", "fit", "memory", "prompt_cache_size", "snapshot_memory"),
    "PATH": ("against",),
    "TYPE": ("dtype",),
}
_FLAG_COLUMN = 28


class Command(TyperCommand):
    """Groups the flags under headings. Typer's own boxes cut long flags short at 80 columns."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [x for x in self.params if x.param_type_name == "argument"]
        return [
            "[OPTIONS]",
            *(_argument(x) if x.required else f"[{_argument(x)}]" for x in arguments),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[], Options=[])
        parameters: list[Any] = self.get_params(ctx)
        for each in parameters:
            if each.param_type_name == "argument":
                sections["Arguments"].append((_argument(each), _explanation(each)))
            elif not each.hidden:
                heading = getattr(each, "rich_help_panel", None) or "Options"
                sections[heading].append((_flag(each, ctx), _explanation(each)))
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=_FLAG_COLUMN)


def complete_model(incomplete: str) -> list[str]:
    """With no match, the shell completes a path instead."""
    return _starting(incomplete, [*library.model_names(), *SHORT_NAMES, DEMO])


def complete_download(incomplete: str) -> list[str]:
    downloads = [entry.name for entry in library.entries() if entry.hub_name]
    return _starting(incomplete, [*downloads, *SHORT_NAMES])


def complete_entry(incomplete: str) -> list[str]:
    return _starting(incomplete, [entry.name for entry in library.entries()])


def _starting(prefix: str, names: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name.startswith(prefix)]


def _argument(argument: Any) -> str:
    return (argument.metavar or argument.name.upper()) + " ..." * (argument.nargs == -1)


def _flag(option: Any, ctx: Any) -> str:
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    if option.is_flag:
        return names
    named = (value for value, options in _VALUES.items() if option.name in options)
    is_number = re.search(r"[ <](int|float)", option.get_help_record(ctx)[0].lower())
    return f"{names} {option.metavar or next(named, 'N' if is_number else 'TEXT')}"


def _explanation(option: Any) -> str:
    default = option.show_default if isinstance(option.show_default, str) else option.default
    default = "on" if default is True else default
    notes = [f"Default: {default}."] if default not in (None, "") and default is not False else []
    notes += [f"Also read from {option.envvar}."] if option.envvar else []
    return " ".join([option.help or "", *notes])
