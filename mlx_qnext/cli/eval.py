"""`mlx-qnext eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mlx_qnext.bench import quality
from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.cli.options import model_argument
from mlx_qnext.cli.terminal import progress_bars
from mlx_qnext.engine.engine import load
from mlx_qnext.errors import QNextError
from mlx_qnext.text.tokenizer import Tokenizer
from mlx_qnext.util.files import read_user_text

_BYTES_PER_TOKEN = 256  # An upper bound, which saves reading the whole of a huge file.
_CONTEXT_HELP = f"Tokens per window; {quality.DEFAULT_CONTEXT} if the model allows."


def evaluate(
    model: Annotated[str, model_argument()],
    text: Annotated[Path, typer.Option(help="The text to predict.", metavar="FILE")],
    against: Annotated[str | None, typer.Option(help="Compare with this model.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help=_CONTEXT_HELP)] = None,
    max_tokens: Annotated[
        int, typer.Option(min=2, help="Use at most this many tokens, from the text's start.")
    ] = quality.DEFAULT_MAX_TOKENS,
    dtype: Annotated[str | None, typer.Option(help="bfloat16, float16 or float32.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure perplexity on a text, and what a conversion cost against its source."""
    if not (content := read_user_text(text, max_tokens * _BYTES_PER_TOKEN)).strip():
        raise QNextError(f"{text} is empty. Name a file with some text in it.")
    engine, other = load(model, dtype=dtype, speculate=False), None
    if against is not None:
        folder = locate(against)
        quality.require_same_tokens(engine.tokenizer, Tokenizer.from_folder(folder))
        other = load(folder, dtype=dtype, speculate=False)
    limits = (each.context_limit for each in (engine, other) if each)
    context = context or int(min(quality.DEFAULT_CONTEXT, *limits))
    # Use the other model's tokenizer, so that all conversions of a source get the same tokens.
    windows = quality.text_windows((other or engine).tokenizer, content, context, max_tokens)
    with progress_bars(lambda total: "Evaluating") as bars:
        result = quality.measure_quality(engine, windows, other, bars)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"Tokens predicted    {result.tokens:,}")
    print(f"Perplexity          {result.perplexity:,.3f}")
    if other is not None:
        print(f"Other's perplexity  {result.other_perplexity:,.3f}")
        print(f"KL from the other   {result.kl:.5f} nats per token")
        print(f"Top-1 agreement     {result.top1_agreement:.2%}")
