"""The entry point: the commands, and what happens to errors and warnings."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from mlx_qnext.cli import bench, chat, convert, doctor, generate, launch, models, serve
from mlx_qnext.cli.eval import evaluate
from mlx_qnext.cli.help import Command
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.sessions import SessionWarning
from mlx_qnext.errors import QNextError, explaining_watchdog
from mlx_qnext.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "chat": chat.chat,
    "generate": generate.generate,
    "serve": serve.serve,
    "launch": launch.launch,
    "pull": models.pull,
    "list": models.list_models,
    "rm": models.remove,
    "convert": convert.convert,
    "doctor": doctor.doctor,
    "bench": bench.bench,
    "eval": evaluate,
}
for name, command in _COMMANDS.items():
    kind = launch.LaunchCommand if name == "launch" else Command
    # With no `short_help`, the list of commands would cut each summary off at one line.
    summary = (command.__doc__ or "").partition("\n")[0].partition(". ")[0].rstrip(".")
    app.command(name, cls=kind, short_help=f"{summary}.")(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mlx-qnext {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run Qwen's hybrid GatedDeltaNet models with MLX."""


def main(arguments: list[str] | None = None) -> None:
    # mlx-lm imports transformers, which would otherwise announce that it has no torch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # It may have been closed.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        warnings.simplefilter("always", SessionWarning)
        try:
            with explaining_watchdog():
                _run(arguments)
        except QNextError as error:
            note(f"Error: {error}")
            sys.exit(1)
        except KeyboardInterrupt:  # Typer does this for a command, but not for a completion.
            sys.exit(130)


def _run(arguments: list[str] | None) -> None:
    try:
        try:
            app(arguments, prog_name="mlx-qnext")
        finally:
            if sys.stdout:
                with suppress(BrokenPipeError):  # Its reader has all that it wanted.
                    sys.stdout.flush()  # So that a buffered print fails here.
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python would try again at exit.
        file = error.filename or "the output"
        raise QNextError(f"Cannot write {file}: {error.strerror}. Free some space.") from None
