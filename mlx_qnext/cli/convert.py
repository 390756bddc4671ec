"""`mlx-qnext convert`."""

import os
import re
import shlex
import sys
from typing import Annotated

import typer

from mlx_qnext.checkpoint.hub_cache import HubName
from mlx_qnext.checkpoint.names import library_folder, short_name
from mlx_qnext.cli.options import model_argument
from mlx_qnext.cli.terminal import note, progress_bars, write
from mlx_qnext.conversion.convert import Conversion
from mlx_qnext.conversion.recipes import requested_recipe
from mlx_qnext.conversion.upload import retry_advice
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import user_path
from mlx_qnext.util.numbers import size_text


def convert(
    source: Annotated[str, model_argument()],
    dest: Annotated[
        str | None, typer.Argument(help="The folder to create. By default, one in the library.")
    ] = None,
    text: Annotated[str | None, typer.Argument(help="With --calibrate, a text file.")] = None,
    bits: Annotated[int | None, typer.Option(help="2, 3, 4, 5, 6 or 8.", show_default="4")] = None,
    group_size: Annotated[int, typer.Option(help="32, 64 or 128.")] = 64,
    no_quantize: Annotated[
        bool, typer.Option("--no-quantize", help="Keep full precision.")
    ] = False,
    mode: Annotated[str, typer.Option(help="affine, mxfp4, nvfp4 or mxfp8.")] = "affine",
    recipe: Annotated[str | None, typer.Option(help="Two widths, such as mixed_3_6.")] = None,
    fit: Annotated[str | None, typer.Option(help="The best recipe for, say, 48GB.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float16 is faster on an M1 or M2.")] = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter to merge in.")] = None,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Fit the rounding to TEXT, or to a built-in text.")
    ] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Fetch, convert and discard a shard at a time.")
    ] = False,
    upload: Annotated[str | None, typer.Option(help="A Hugging Face repository to create.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
) -> None:
    """Quantize a model, into the library or a folder.

    The result is an MLX checkpoint, which mlx-lm loads too.
    """
    widths = {"--bits": bits, "--no-quantize": no_quantize or None, "--recipe": recipe}
    widths |= {"--fit": fit, "--mode": None if mode == "affine" else mode}
    if len(given := [flag for flag, value in widths.items() if value is not None]) > 1:
        raise QNextError(f"{' and '.join(given)} contradict each other. Give one of them.")
    if text is not None and not calibrate:
        raise QNextError(f"{text} is one argument too many. A text file goes after --calibrate.")
    if calibrate and dest is not None:
        source, dest, text = _with_text_last([source, dest] + [text or ""] * (text is not None))
    bits = None if no_quantize else 4 if bits is None else bits
    wanted = requested_recipe(bits, group_size, mode, recipe)
    if dest is None:
        width = f"fit-{fit}" if fit else recipe or (f"{bits}bit" if mode == "affine" else mode)
        traits = [adapter and _base_name(adapter), width if bits else "unquantized"]
        traits += [f"g{group_size}" * (group_size != 64), dtype, "calibrated" * calibrate]
        dest = _in_library(source, traits, dry_run)
    conversion = Conversion(
        source, dest, wanted, fit, dtype, text or calibrate, stream, adapter, upload, dry_run
    )
    if conversion.fallback:
        note(f"{conversion.fallback}, so this model is converted through mlx-lm.", dim=True)
    if dry_run:
        write(sys.stdout, conversion.describe() + "\n")
        return
    if fit is not None:
        note(conversion.describe())
    size = conversion.size
    try:
        with progress_bars(lambda total: "Converting" if total == size else "Calibrating") as bars:
            conversion.run(bars)
    except KeyboardInterrupt:
        if upload and (conversion.destination / "config.json").exists():
            note(f"Stopped. {retry_advice(conversion.destination, upload)}")
        else:
            note("Stopped. The same command goes on from here.")
        raise
    hint = f"Try it: mlx-qnext chat {shlex.quote(short_name(dest))}"
    note(f"Wrote {conversion.destination} ({size_text(size)}). {hint}")


def _with_text_last(named: list[str]) -> tuple[str, str | None, str | None]:
    """SOURCE, DEST and TEXT. `--calibrate TEXT` may stand anywhere among the other two."""
    files = [name for name in named if os.path.isfile(user_path(name))]  # noqa: PTH113
    if len(named) == 3 and not files:
        raise QNextError(f"None of {', '.join(named)} is a file. Check the text's path.")
    if not files and named[1].endswith((".txt", ".md")):
        raise QNextError(f"There is no file {named[1]}. Check the text's path.")
    if text := files[-1] if files else None:
        named.remove(text)
    return named[0], named[1] if len(named) > 1 else None, text


def _in_library(source: str, traits: list[str | None], dry_run: bool) -> str:
    """A folder named for the source and the conversion's `traits`, such as qwen3.5-4b-8bit."""
    base = re.sub(r"(-mlx)?(-\d+-?bit|-bf16)?$", "", _base_name(source).lower())
    name = re.sub(r"[^\w.+]+", "-", "-".join(filter(None, [base, *traits]))).lower().lstrip(".-")
    if os.path.lexists((folder := library_folder() / name) / "config.json"):
        raise QNextError(
            f"{name} is already in the library. `mlx-qnext rm {name}` deletes it, "
            "or you can name a folder as DEST."
        )
    if dry_run:
        note(f"It would be written to {folder}.")
    return str(folder)


def _base_name(model: str) -> str:
    if name := HubName.parse(model):
        return str(name).partition("/")[2]
    return os.path.basename(os.path.abspath(user_path(model)))  # noqa: PTH100, PTH119
