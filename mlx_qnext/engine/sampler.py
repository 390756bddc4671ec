"""Sampling and log-probabilities. Sampling stays on the device, so the next step need not wait."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_qnext.engine.options import Options
from mlx_qnext.engine.outputs import Logprob
from mlx_qnext.errors import NotANumberError
from mlx_qnext.model.interface import LanguageModel

NOT_A_NUMBER = -1  # Still a valid index, for the step that is submitted before it is read.

_BLOCK = 128
_LOGPROB_ROWS = 256  # A row of logits is 1 MB.
_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature can overflow.


class Sampler:
    """The order is bias, penalties, temperature, top-k, top-p, min-p.

    Penalties count every token of the reply so far, and none of the prompt. A sample is the best
    score after Gumbel noise that depends only on the seed, the position and the token. A draft and
    the sample that checks it therefore get the same noise, and agree as far as their logits do.
    """

    def __init__(self, options: Options, vocab_size: int) -> None:
        self._options, self._vocab_size = options, vocab_size
        # Random ignores an integer's sign, so a negative seed goes in as text.
        seed = str(options.seed) if options.seed and options.seed < 0 else options.seed
        self._seed = random.Random(seed).getrandbits(62)
        self._position = 0
        self._noises: dict[int, mx.array] = {}
        self._bias: mx.array | None = None
        self._counts: mx.array | None = None
        if biases := options.logit_bias:
            self._bias = mx.zeros(vocab_size)
            self._bias[mx.array([*biases])] = mx.array([*biases.values()])
        if options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1:
            self._counts = mx.zeros(vocab_size)

    def record(self, token: mx.array | int) -> None:
        """The reply has gained a token."""
        self._noises.pop(self._position, None)
        self._position += 1
        if self._counts is not None:
            self._counts = _counted(self._counts, token)

    def sample(self, logits: mx.array, unrecorded: Any = ()) -> mx.array:
        """logits [N, vocab] -> int32 [N].

        The last row follows all the `unrecorded` tokens, the row before it all but one, and so on.
        """
        options, rows = self._options, len(logits)
        if self._bias is not None:
            logits = logits + self._bias
        if self._counts is not None:
            counts = list(accumulate(unrecorded, _counted, initial=self._counts))[-rows:]
            logits = self._penalize(logits.astype(mx.float32), mx.stack(counts))
        if options.temperature < _GREEDY_BELOW or options.top_k == 1:
            return mx.argmax(logits, axis=-1).view(mx.int32)
        last = self._position + len(unrecorded)
        noise = mx.stack([self._noise(n) for n in range(last - rows + 1, last + 1)])
        if 0 < options.top_k < self._vocab_size:
            candidates = top_tokens(logits, options.top_k)
        elif options.top_p < 1:
            candidates = mx.argsort(-logits, axis=-1)
        else:
            return mx.argmax(self._scores(logits) + noise, axis=-1).view(mx.int32)
        scores = self._scores(_take(logits, candidates)) + _take(noise, candidates)
        best = mx.argmax(scores, axis=-1, keepdims=True)
        return _take(candidates, best).squeeze(1).view(mx.int32)

    def _noise(self, position: int) -> mx.array:
        if position not in self._noises:
            key = mx.random.key(self._seed + position)
            self._noises[position] = mx.random.gumbel((self._vocab_size,), key=key)
        return self._noises[position]

    def _scores(self, logits: mx.array) -> mx.array:
        """With top-p, the logits must be sorted, best first."""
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


def logprobs_of(logits: mx.array, tokens: Sequence[int], top: int) -> list[Logprob]:
    """For each row of raw logits [N, vocab]: its token's log-probability, and the `top` best."""
    logits, columns = logits.astype(mx.float32), mx.array(list(tokens), mx.uint32)[:, None]
    if top:
        columns = mx.concatenate([columns, top_tokens(logits, top)], axis=1)
    chosen = mx.take_along_axis(logits, columns, axis=-1)
    values: Any = (chosen - mx.logsumexp(logits, axis=-1, keepdims=True)).tolist()
    if any(math.isnan(row[0]) for row in values):
        raise not_a_number()
    ids: Any = columns.tolist()
    return [
        Logprob(token, value, list(zip(likeliest, theirs, strict=True)))
        for (token, *likeliest), (value, *theirs) in zip(ids, values, strict=True)
    ]


def chunk_logprobs(
    model: LanguageModel, hidden_states: mx.array, tokens: Sequence[int], chunk: range, top: int
) -> list[Logprob]:
    """The log-probability of the token after each one in a `chunk` of `tokens`."""
    following, found = tokens[chunk.start + 1 : chunk.stop + 1], []
    for start in range(0, len(following), _LOGPROB_ROWS):
        rows = slice(start, min(start + _LOGPROB_ROWS, len(following)))
        found += logprobs_of(model.logits(hidden_states[rows]), following[rows], top)
    return found


def checked(sampled: mx.array, logits: mx.array) -> mx.array:
    """NOT_A_NUMBER for a row of NaN. Its first logit tells, since any NaN reaches them all."""
    return mx.where(mx.isnan(logits[..., :1].squeeze(-1)), NOT_A_NUMBER, sampled)


def not_a_number() -> NotANumberError:
    return NotANumberError(
        "The model's output is not a number: its weights or its adapter are damaged, or "
        "float16 overflowed. Try dtype bfloat16 or float32, or download the model again."
    )


def _counted(counts: mx.array, token: mx.array | int) -> mx.array:
    return counts.at[token].add(1)


def _take(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=-1)
