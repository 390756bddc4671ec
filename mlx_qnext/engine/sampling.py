"""Draws the next token on the device, so that the next step can be submitted before it is read."""

import random
from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from mlx_qnext.engine.options import Options
from mlx_qnext.errors import ModelError

NOT_A_NUMBER = -1  # Still a valid index, for the step that is submitted before it is read.

_BLOCK = 128
_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature can overflow.


class Sampler:
    """The order is bias, penalties, temperature, top-k, top-p, min-p.

    Penalties count every token of the reply so far, and none of the prompt. A draw is the best
    score after Gumbel noise that depends only on the seed, the position and the token. So a draft
    and the draw that checks it share their luck, and agree as far as their logits do.
    """

    def __init__(self, options: Options, vocab_size: int) -> None:
        self._options, self._vocab_size = options, vocab_size
        self._seed = random.Random(options.seed).getrandbits(62)
        self._position = 0
        self._noises: dict[int, mx.array] = {}
        self._bias: mx.array | None = None
        self._counts: mx.array | None = None
        if options.logit_bias:
            self._bias = mx.zeros(vocab_size)
            self._bias[mx.array(list(options.logit_bias))] = mx.array(
                [*options.logit_bias.values()]
            )
        if options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1:
            self._counts = mx.zeros(vocab_size)

    def record(self, token: mx.array | int) -> None:
        self._noises.pop(self._position, None)
        self._position += 1
        if self._counts is not None:
            self._counts = _counted(self._counts, token)

    def draw(self, logits: mx.array, drafts: Sequence[mx.array] = ()) -> mx.array:
        """logits [vocab] -> an int32 scalar: the token after `drafts`, which are not recorded."""
        return self.draw_each(logits[None], drafts).squeeze()

    def draw_each(self, logits: mx.array, drafts: Sequence[mx.array]) -> mx.array:
        """logits [N, vocab] -> int32 [N]. The last row follows all the drafts, and so on back."""
        options, rows = self._options, len(logits)
        if self._bias is not None:
            logits = logits + self._bias
        if self._counts is not None:
            counts = list(accumulate(drafts, _counted, initial=self._counts))[-rows:]
            logits = self._penalize(logits.astype(mx.float32), mx.stack(counts))
        if options.temperature < _GREEDY_BELOW or options.top_k == 1:
            return mx.argmax(logits, axis=-1).view(mx.int32)
        last = self._position + len(drafts)
        noise = mx.stack([self._noise(n) for n in range(last - rows + 1, last + 1)])
        if 0 < options.top_k < self._vocab_size:
            candidates = top_tokens(logits, options.top_k)
        elif options.top_p < 1:
            candidates = mx.argsort(-logits, axis=-1)
        else:
            return mx.argmax(self._scores(logits) + noise, axis=-1).view(mx.int32)
        scores = self._scores(_take(logits, candidates)) + _take(noise, candidates)
        return (
            _take(candidates, mx.argmax(scores, axis=-1, keepdims=True)).squeeze(1).view(mx.int32)
        )

    def _noise(self, position: int) -> mx.array:
        if position not in self._noises:
            key = mx.random.key(self._seed + position)
            self._noises[position] = mx.random.gumbel((self._vocab_size,), key=key)
        return self._noises[position]

    def _scores(self, logits: mx.array) -> mx.array:
        """For top-p they must come best first."""
        options, scores = self._options, logits.astype(mx.float32)
        if options.temperature != 1:
            scores = scores / options.temperature
        if options.top_p < 1:
            mass_before = mx.cumsum(mx.softmax(scores, axis=-1), axis=-1, inclusive=False)
            scores = mx.where(mass_before < max(options.top_p, 1e-30), scores, -mx.inf)
        if options.min_p > 0:
            share_of_best = mx.exp(scores - scores.max(axis=-1, keepdims=True))
            scores = mx.where(share_of_best >= options.min_p, scores, -mx.inf)
        return scores

    def _penalize(self, logits: mx.array, counts: mx.array) -> mx.array:
        options, seen = self._options, counts > 0
        if (penalty := options.repetition_penalty) != 1:
            penalized = mx.where(logits > 0, logits / penalty, logits * penalty)
            logits = mx.where(seen, penalized, logits)
        if options.presence_penalty:
            logits = mx.where(seen, logits - options.presence_penalty, logits)
        if options.frequency_penalty:
            logits = logits - options.frequency_penalty * counts
        return logits


def top_tokens(logits: mx.array, count: int) -> mx.array:
    """[N, vocab] -> each row's `count` likeliest tokens, best first, without sorting them all.

    They lie in the `count` blocks with the highest maxima, so two short sorts find them.
    """
    rows, size = logits.shape
    if count * _BLOCK >= size:
        return mx.argsort(-logits, axis=-1)[:, :count]
    if ragged := -size % _BLOCK:
        logits = mx.pad(logits, [(0, 0), (0, ragged)], constant_values=-mx.inf)
    best_blocks = mx.argsort(-logits.reshape(rows, -1, _BLOCK).max(axis=-1), axis=-1)[:, :count]
    tokens = (best_blocks[..., None] * _BLOCK + mx.arange(_BLOCK, dtype=mx.uint32)).flatten(1)
    return _take(tokens, mx.argsort(-_take(logits, tokens), axis=-1)[:, :count])


def checked(drawn: mx.array, logits: mx.array) -> mx.array:
    """NOT_A_NUMBER for a row of NaN. One anywhere in the hidden state reaches every logit."""
    return mx.where(mx.isnan(logits[..., :1].squeeze(-1)), NOT_A_NUMBER, drawn)


def not_a_number() -> ModelError:
    return ModelError(
        "The model's output is not a number: its weights or its adapter are damaged, or "
        "float16 overflowed. Try dtype bfloat16 or float32, or download the model again."
    )


def _counted(counts: mx.array, token: mx.array | int) -> mx.array:
    return counts.at[token].add(1)


def _take(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=-1)
