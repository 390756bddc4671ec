"""How well a model predicts a text, and how far its predictions are from another model's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_qnext.conversion.calibration import require_in_vocabulary
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.prefill import caps_for, plan_prefill, run_plan
from mlx_qnext.engine.sampler import not_a_number
from mlx_qnext.errors import QNextError
from mlx_qnext.model.interface import LanguageModel
from mlx_qnext.text.tokenizer import Tokenizer

DEFAULT_CONTEXT, DEFAULT_MAX_TOKENS = 1024, 16_384
# Tokens per pass. A row of logits takes 1 MB, and mlx-lm's models compute every row of a pass.
_ROWS = 256
_CHARACTERS_PER_TOKEN = 64  # An upper bound, which saves tokenizing the whole of a huge file.


@dataclass(frozen=True)
class Quality:
    """`tokens` counts the predicted tokens. The last three are None without another model."""

    tokens: int
    perplexity: float
    other_perplexity: float | None = None
    kl: float | None = None  # The mean of KL(other || model), in nats.
    top1_agreement: float | None = None


def text_windows(tokenizer: Tokenizer, text: str, context: int, max_tokens: int) -> list[list[int]]:
    """The text's first `max_tokens` tokens, in windows of up to `context` that include any BOS."""
    start = tokenizer.encode_prompt("")
    if context < (least := len(start) + 2):
        raise QNextError(f"The context must be at least {least} tokens, not {context}.")
    ids = tokenizer.encode_prompt(text[: max_tokens * _CHARACTERS_PER_TOKEN])[len(start) :]
    ids, room = ids[:max_tokens], context - len(start)
    windows = [start + ids[first : first + room] for first in range(0, len(ids), room)]
    if not windows or len(windows[0]) < 2:
        raise QNextError("The text is too short to predict any of it. Give at least two tokens.")
    return [window for window in windows if len(window) > 1]


def require_same_tokens(tokenizer: Tokenizer, other: Tokenizer) -> None:
    """Every ID must mean the same to both, but they may split text differently."""
    every = range(min(tokenizer.size, other.size))
    if tokenizer.decode(every) != other.decode(every):
        raise QNextError(
            "The two models have different tokenizers, so their predictions cannot be compared. "
            "Compare a model with its own source, or evaluate each alone."
        )


def measure_quality(
    engine: DirectEngine,
    windows: list[list[int]],
    other: DirectEngine | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Quality:
    """Every token of a window but its first is predicted. `progress` gets (done, total)."""
    engines = [engine] if other is None else [engine, other]
    _require_runnable(engines, windows)
    total, done = sum(len(window) - 1 for window in windows), 0
    sums = [0.0] * (1 if other is None else 4)
    for window in windows:
        for pieces in zip(*(predictions(each.model, window) for each in engines), strict=True):
            targets = pieces[0][0]
            terms = _terms(targets, *(predicted for _, predicted in pieces))
            mx.eval(terms)
            sums = [so_far + float(term) for so_far, term in zip(sums, terms, strict=True)]
            if math.isnan(sum(sums)):
                raise not_a_number()
            done += len(targets)
            progress(done, total)
    means = [value / total for value in sums]
    if other is None:
        return Quality(total, _perplexity(means[0]))
    return Quality(total, _perplexity(means[0]), _perplexity(means[1]), max(means[2], 0), means[3])


def _require_runnable(engines: list[DirectEngine], windows: list[list[int]]) -> None:
    sizes = [engine.model.vocab_size for engine in engines]
    if sizes[0] != sizes[-1]:
        raise QNextError(
            f"The two models have different vocabularies, of {sizes[0]:,} and {sizes[-1]:,} "
            "tokens. Compare a model with its own source, or evaluate each alone."
        )
    require_in_vocabulary(map(max, windows), sizes[0])
    limit = min(engine.context_limit for engine in engines)
    if (longest := max(map(len, windows))) > limit:
        raise QNextError(
            f"A context of {longest:,} tokens is more than the model and the memory allow. "
            f"Use at most {limit:,}."
        )


def predictions(model: LanguageModel, ids: list[int]) -> Iterator[tuple[mx.array, mx.array]]:
    """For each chunk, yields the next tokens [T] and the log-probabilities [T, vocab]."""
    # Every kind of model gets the same chunks, so that two models can be compared chunk by chunk.
    caps = replace(caps_for(model, _ROWS, carries_state=True), last_token_alone=False)
    plan = plan_prefill(caps, len(ids) - 1)
    for piece, hidden_states, _ in run_plan(model, ids, plan, model.new_cache(len(ids))):
        logits = model.logits(hidden_states).astype(mx.float32)
        targets = mx.array(ids[piece.start + 1 : piece.stop + 1])
        yield targets, logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def _terms(targets: mx.array, ours: mx.array, theirs: mx.array | None = None) -> list[mx.array]:
    """Sums over a chunk, in the order of Quality's fields."""

    def loss(predicted: mx.array) -> mx.array:
        return -mx.take_along_axis(predicted, targets[:, None], axis=-1).sum()

    if theirs is None:
        return [loss(ours)]
    divergence = mx.where(theirs == -mx.inf, 0, mx.exp(theirs) * (theirs - ours))
    agreed = ours.argmax(axis=-1) == theirs.argmax(axis=-1)
    return [loss(ours), loss(theirs), divergence.sum(axis=-1).sum(), mx.sum(agreed)]


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A broken model must not overflow a float.
