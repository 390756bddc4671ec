"""`mlx-qnext convert`."""

import os
import shlex
import sys
from typing import Annotated

import typer

from mlx_qnext.cli.options import MODEL_HELP
from mlx_qnext.cli.terminal import note, progress_bars, write
from mlx_qnext.conversion.convert import Conversion
from mlx_qnext.conversion.recipes import requested_recipe
from mlx_qnext.conversion.upload import retry_advice
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import user_path
from mlx_qnext.util.numbers import size_text


def convert(
    source: Annotated[str, typer.Argument(help=MODEL_HELP)],
    dest: Annotated[str, typer.Argument(help="The folder to create.")],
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
    """Convert a checkpoint to a quantized MLX folder, which mlx-lm loads too."""
    widths = {"--bits": bits, "--no-quantize": no_quantize or None, "--recipe": recipe}
    widths |= {"--fit": fit, "--mode": None if mode == "affine" else mode}
    if len(given := [flag for flag, value in widths.items() if value is not None]) > 1:
        raise QNextError(f"{' and '.join(given)} contradict each other. Give one of them.")
    if text is not None and not calibrate:
        raise QNextError(f"{text} is one argument too many. A text file goes after --calibrate.")
    if text is not None:  # `--calibrate TEXT` may stand anywhere among the other two.
        named = [source, dest, text]
        files = [n for n in (2, 1, 0) if os.path.isfile(user_path(named[n]))]  # noqa: PTH113
        if not files:
            raise QNextError(f"None of {', '.join(named)} is a file. Check the text's path.")
        text = named.pop(files[0])
        source, dest = named
    bits = None if no_quantize else 4 if bits is None else bits
    wanted = requested_recipe(bits, group_size, mode, recipe)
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
    hint = f"Try it: mlx-qnext chat {shlex.quote(dest)}"
    note(f"Wrote {conversion.destination} ({size_text(size)}). {hint}")
