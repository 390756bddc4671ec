"""Sampling and log-probabilities for a whole batch, in one compiled function on the device.

The order is bias, penalties, temperature, top-k, top-p, min-p. Penalties count every token of the
reply so far, and none of the prompt. A sample is the best score after Gumbel noise that depends
only on the seed, the position and the token. A draft and the sample that checks it therefore get
the same noise, and a row's sample does not depend on the other rows.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.engine.options import Options
from mlx_qnext.engine.outputs import Logprob
from mlx_qnext.errors import NotANumberError
from mlx_qnext.kernels.compiled import Compiled
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.top_tokens import top_tokens
from mlx_qnext.model.draft_model import Perturb
from mlx_qnext.model.interface import LanguageModel

NOT_A_NUMBER = -1  # Still a valid index, for the step that is submitted before it is read.

_LOGPROB_ROWS = 256  # A row of logits is 1 MB.
_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature can overflow.

Arrays = dict[str, mx.array]


class Sampling:
    """One sequence's options and the tokens of its reply, on the host."""

    def __init__(self, options: Options, vocab_size: int) -> None:
        # Random ignores an integer's sign, so a negative seed goes in as text.
        seed = str(options.seed) if options.seed and options.seed < 0 else options.seed
        self.seed, self.position = random.Random(seed).getrandbits(62), 0
        self.is_greedy = options.temperature < _GREEDY_BELOW or options.top_k == 1
        has_top_k = 0 < options.top_k < vocab_size
        # How many of the best tokens compete, or 0 if all do and they need no sorting.
        self.candidates = options.top_k if has_top_k else vocab_size * (options.top_p < 1)
        self.candidates = 1 if self.is_greedy else self.candidates
        self.settings = {
            "temperature": 1.0 if self.is_greedy else options.temperature,
            "noisy": not self.is_greedy,
            "top_k": self.candidates,
            "top_p": max(options.top_p, 1e-30) if options.top_p < 1 else math.inf,
            "min_p": options.min_p,
            "repetition": options.repetition_penalty,
            "presence": options.presence_penalty,
            "frequency": options.frequency_penalty,
        }
        self.top_logprobs = options.top_logprobs if options.logprobs else None
        self.biases = _Sparse()
        for token, bias in (options.logit_bias or {}).items():
            self.biases.add(token, bias)
        penalties = options.presence_penalty, options.frequency_penalty
        self.is_penalized, self.counts = (
            any(penalties) or options.repetition_penalty != 1,
            _Sparse(),
        )

    def record(self, token: int) -> None:
        """The reply has gained a token."""
        self.position += 1
        if self.is_penalized:
            self.counts.add(token, 1)


@dataclass(frozen=True)
class Samples:
    """`tokens` is int32 [B, T]. The others are [B, T, 1 + top], for each sample and the best."""

    tokens: mx.array
    logprobs: mx.array | None = None
    logprob_tokens: mx.array | None = None

    @property
    def arrays(self) -> list[mx.array]:
        return [x for x in (self.tokens, self.logprobs, self.logprob_tokens) if x is not None]

    @cached_property
    def values(self) -> list[Any]:
        """The arrays as lists, which waits for the GPU."""
        return [array.tolist() for array in self.arrays]

    def logprob(self, row: int, column: int, top: int) -> Logprob:
        _, values, tokens = (lists[row][column] for lists in self.values)
        return _logprob(tokens[: 1 + top], values[: 1 + top])


class Sampler:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self.kernels, self._vocab_size = kernels, vocab_size
        self._sample = Compiled(kernels, partial(_sample, kernels))
        self._offsets = Compiled(kernels, partial(_offsets, vocab_size))

    def __call__(
        self,
        rows: Sequence[Sampling],
        logits: mx.array,
        inputs: mx.array | None = None,
        allowed: mx.array | None = None,
    ) -> Samples:
        """logits [B, T, vocab], from a pass over `inputs` [B, T] that the rows have not recorded.

        Without `inputs` they follow the recorded tokens. `allowed` [vocab] is a grammar's mask.
        """
        is_greedy = all(row.is_greedy for row in rows)
        arrays = self._arrays(rows, logits.shape[1], inputs, is_greedy)
        if allowed is not None:
            arrays["allowed"] = allowed
        # Rounded up, so that requests with many values of top_k share a few traces.
        most = max(row.candidates for row in rows)
        most = -(-most // 4) * 4 if most <= 64 else 1 << (most - 1).bit_length()
        top = max((row.top_logprobs for row in rows if row.top_logprobs is not None), default=-1)
        plan = 0 if is_greedy else most, not all(row.candidates for row in rows), top
        key = (plan, logits.dtype, logits.shape[:2], *arrays)
        return Samples(*self._sample(key, logits, arrays, *plan))

    def perturb(self, rows: Sequence[Sampling], tokens: mx.array, length: int) -> Perturb | None:
        """For `length` drafts after each row's unrecorded token [B]."""
        is_greedy = all(row.is_greedy for row in rows)
        if not (arrays := self._arrays(rows, length, tokens[:, None], is_greedy)):
            return None
        offsets = self._offsets(None, arrays, length)

        def perturb(candidates: mx.array, first: int) -> mx.array:
            return _take(offsets[:, first : first + candidates.shape[1]], candidates)

        return perturb

    def warm_up(self, defaults: Iterable[Options], dtype: mx.Dtype) -> None:
        """Compile what these options need, alone and in a batch, for a step and for a block."""
        for options in defaults:
            for rows, tokens in ((1, 1), (2, 1), (1, 2), (2, 2)):
                batch = [Sampling(options, self._vocab_size)] * rows
                logits = mx.zeros((rows, tokens, self._vocab_size), dtype)
                inputs = mx.zeros((rows, tokens), mx.int32)
                for _ in range(2):  # The first call checks the kernels.
                    mx.eval(self(batch, logits, inputs).arrays)
                    mx.eval(self(batch[:1], logits[:1, :1]).arrays)

    def _arrays(
        self, rows: Sequence[Sampling], length: int, inputs: mx.array | None, is_greedy: bool
    ) -> Arrays:
        """What `_sample` reads besides the logits. A step is left out if no row needs it."""
        arrays: Arrays = {}
        if any(row.biases.size for row in rows):
            arrays["biases"] = _dense([row.biases for row in rows], self._vocab_size)
        if any(row.is_penalized for row in rows):
            arrays["counts"] = _dense([row.counts for row in rows], self._vocab_size)
            arrays |= {} if inputs is None else {"inputs": inputs}
        if not is_greedy:
            firsts = [row.seed + row.position + (inputs is not None) for row in rows]
            seeds = [divmod(first + n, 2**32) for first in firsts for n in range(length)]
            arrays["keys"] = mx.array(seeds, mx.uint32)
        if arrays:
            table = [[[[float(row.settings[name])]] for row in rows] for name in _SETTINGS]
            arrays["settings"] = mx.array(table)
        return arrays


def logprobs_of(
    kernels: Kernels, logits: mx.array, tokens: Sequence[int], top: int
) -> list[Logprob]:
    """For each row of raw logits [N, vocab]: its token's log-probability, and the `top` best."""
    found = _logprobs(kernels, logits, mx.array(list(tokens), mx.int32), top)
    values, columns = (array.tolist() for array in found)
    return list(map(_logprob, columns, values))  # type: ignore[arg-type]


def chunk_logprobs(
    model: LanguageModel, hidden_states: mx.array, tokens: Sequence[int], chunk: range, top: int
) -> list[Logprob]:
    """The log-probability of the token after each one in a `chunk` of `tokens`."""
    following, found = tokens[chunk.start + 1 : chunk.stop + 1], []
    for start in range(0, len(following), _LOGPROB_ROWS):
        rows = slice(start, min(start + _LOGPROB_ROWS, len(following)))
        found += logprobs_of(model.kernels, model.logits(hidden_states[rows]), following[rows], top)
    return found


def not_a_number() -> NotANumberError:
    return NotANumberError(
        "The model's output is not a number: its weights or its adapter are damaged, or "
        "float16 overflowed. Try dtype bfloat16 or float32, or download the model again."
    )


_SETTINGS = (
    *("temperature", "noisy", "top_k", "top_p", "min_p"),
    *("repetition", "presence", "frequency"),
)


class _Sparse:
    """A number for each of a few tokens. The arrays have spare zeros at their ends."""

    def __init__(self) -> None:
        self.tokens, self.values = np.zeros(64, np.int32), np.zeros(64, np.float32)
        self._places: dict[int, int] = {}

    @property
    def size(self) -> int:
        return len(self._places)

    def add(self, token: int, value: float) -> None:
        if (place := self._places.setdefault(token, self.size)) == len(self.tokens):
            self.tokens, self.values = (np.pad(x, (0, place)) for x in (self.tokens, self.values))
        self.tokens[place] = token
        self.values[place] += value


def _dense(rows: Sequence[_Sparse], vocab_size: int) -> mx.array:
    """-> float32 [B, 1, vocab]."""
    places = np.concatenate([row.tokens + n * vocab_size for n, row in enumerate(rows)])
    values = mx.array(np.concatenate([row.values for row in rows]))
    dense = mx.zeros(len(rows) * vocab_size).at[mx.array(places)].add(values)
    return dense.reshape(len(rows), 1, vocab_size)


def _sample(
    kernels: Kernels, raw: mx.array, arrays: Arrays, candidates: int, has_unsorted: bool, top: int
) -> list[mx.array]:
    """`candidates` is the most that any row sorts, and `top` is -1 if no row wants logprobs."""
    shape, logits = raw.shape, raw
    if "allowed" in arrays:
        logits = mx.where(arrays["allowed"], logits, -mx.inf)
    logits = _penalized(logits, arrays)
    if "keys" not in arrays:
        tokens = mx.argmax(logits, axis=-1)
    else:
        settings, noise = _settings(arrays), _noise(arrays["keys"], shape)
        if candidates:
            best, scores = top_tokens(kernels, logits.flatten(0, 1), candidates)
            best, scores = (array.reshape(*shape[:2], -1) for array in (best, scores))
            is_in = mx.arange(best.shape[2]) < settings["top_k"]
            scores = mx.where(is_in, scores / settings["temperature"], -mx.inf)
            mass_before = mx.cumsum(mx.softmax(scores, axis=-1), axis=-1, inclusive=False)
            scores = mx.where(mass_before < settings["top_p"], scores, -mx.inf)
            winners = _draw(scores, scores[..., :1], _take(noise, best), settings)
            tokens = _take(best, winners[..., None]).squeeze(-1)
        if has_unsorted:
            scores = logits.astype(mx.float32) / settings["temperature"]
            drawn = _draw(scores, scores.max(axis=-1, keepdims=True), noise, settings)
            tokens = mx.where(settings["top_k"][..., 0] > 0, tokens, drawn) if candidates else drawn
    # The first logit tells, since any NaN reaches them all.
    tokens = mx.where(mx.isnan(raw[..., :1].squeeze(-1)), NOT_A_NUMBER, tokens.view(mx.int32))
    if top < 0:
        return [tokens]
    found = _logprobs(kernels, raw.flatten(0, 1), tokens.flatten(), top)
    return [tokens, *(array.reshape(*shape[:2], -1) for array in found)]


def _offsets(vocab_size: int, arrays: Arrays, length: int) -> mx.array:
    """-> [B, length, vocab], which turns a drafter's logits into the scores of a draw."""
    settings = _settings(arrays)
    shape = (len(settings["noisy"]), length, vocab_size)
    offsets = _penalized(mx.zeros((shape[0], 1, vocab_size)), arrays)
    if "keys" in arrays:
        scale = settings["temperature"] * settings["noisy"]
        offsets = offsets + scale * _noise(arrays["keys"], shape)
    return mx.broadcast_to(offsets, shape)


def _settings(arrays: Arrays) -> Arrays:
    """Each is [B, 1, 1]."""
    parts = mx.split(arrays["settings"], len(_SETTINGS))
    return {name: part.squeeze(0) for name, part in zip(_SETTINGS, parts, strict=True)}


def _penalized(logits: mx.array, arrays: Arrays) -> mx.array:
    if "biases" in arrays:
        logits = logits + arrays["biases"]
    if "counts" not in arrays:
        return logits
    settings, counts, logits = _settings(arrays), arrays["counts"], logits.astype(mx.float32)
    if "inputs" in arrays:
        each = (arrays["inputs"][..., None] == mx.arange(logits.shape[2])).astype(mx.float32)
        counts = counts + (mx.cumsum(each, axis=1) if each.shape[1] > 1 else each)
    scaled = mx.where(logits > 0, logits / settings["repetition"], logits * settings["repetition"])
    lowered = scaled - settings["presence"] - settings["frequency"] * counts
    return mx.where(counts > 0, lowered, logits)


def _noise(keys: mx.array, shape: tuple[int, ...]) -> mx.array:
    return mx.vmap(lambda key: mx.random.gumbel(shape[-1:], key=key))(keys).reshape(shape)


def _draw(scores: mx.array, best: mx.array, noise: mx.array, settings: Arrays) -> mx.array:
    scores = mx.where(mx.exp(scores - best) >= settings["min_p"], scores, -mx.inf)
    return mx.argmax(scores + noise * settings["noisy"], axis=-1)


def _logprobs(kernels: Kernels, logits: mx.array, tokens: mx.array, top: int) -> list[mx.array]:
    """logits [N, vocab] and tokens [N] -> values and their tokens, both [N, 1 + top]."""
    columns = tokens[:, None]
    if top:
        best = top_tokens(kernels, logits, top)[0]
        columns = mx.concatenate([columns, best.view(mx.int32)], axis=1)
    total = mx.logsumexp(logits.astype(mx.float32), axis=-1, keepdims=True)
    return [_take(logits, columns) - total, columns]


def _logprob(tokens: list[int], values: list[float]) -> Logprob:
    if math.isnan(values[0]):
        raise not_a_number()
    return Logprob(tokens[0], values[0], list(zip(tokens[1:], values[1:], strict=True)))


def _take(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=-1)
