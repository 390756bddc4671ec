"""The entry point: the commands, and what happens to errors and warnings."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from mlx_qnext.cli import bench, chat, convert, doctor, generate, launch, serve
from mlx_qnext.cli.eval import evaluate
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.sessions import SessionWarning
from mlx_qnext.errors import QNextError, explaining_watchdog
from mlx_qnext.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (chat.chat, generate.generate, serve.serve, convert.convert, doctor.doctor):
    app.command()(command)
app.command(cls=launch.LaunchCommand)(launch.launch)
app.command()(bench.bench)
app.command("eval")(evaluate)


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
                app(arguments, prog_name="mlx-qnext")
        except QNextError as error:
            note(f"Error: {error}")
            sys.exit(1)
