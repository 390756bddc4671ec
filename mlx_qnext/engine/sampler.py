"""Sampling and log-probabilities for a whole batch, in one compiled function on the device.

The order is bias, penalties, temperature, top-k, top-p, min-p. Penalties count every token of the
reply so far, and none of the prompt. A sample is the best score after Gumbel noise that depends
only on the seed, the position and the token. A draft and the sample that checks it therefore get
the same noise, and a row's sample does not depend on the other rows.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_qnext.engine.options import Options
from mlx_qnext.engine.outputs import Logprob
from mlx_qnext.errors import NotANumberError
from mlx_qnext.kernels.compiled import Compiled
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.matmul import sample
from mlx_qnext.kernels.sampling import (
    DRAW,
    KEY,
    LISTED,
    MOST_CANDIDATES,
    PENALIZE,
    SETTINGS,
    draw_unsorted,
    noise,
    setting,
)
from mlx_qnext.kernels.top_tokens import top_tokens
from mlx_qnext.model.draft_model import Perturb
from mlx_qnext.model.interface import LanguageModel

NOT_A_NUMBER = -1  # Still a valid index, for the step that is submitted before it is read.

_FIRST_LISTED = 256  # Tokens with a count or a bias that a row has room for at first.
_COUNT, _BIAS = 1, 2  # Columns of a listed token, after the token itself.
_LOGPROB_ROWS = 256  # A row of logits is 1 MB.
_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature can overflow.


class Sampling:
    """One sequence's options and the tokens of its reply, as its row of the kernels' table."""

    def __init__(self, options: Options, vocab_size: int) -> None:
        # Random ignores an integer's sign, so a negative seed goes in as text.
        seed = str(options.seed) if options.seed and options.seed < 0 else options.seed
        self._seed, self.position = random.Random(seed).getrandbits(62), 0
        self.is_greedy = options.temperature < _GREEDY_BELOW or options.top_k == 1
        has_top_k = 0 < options.top_k < vocab_size
        sorted_tokens = options.top_k if has_top_k else vocab_size if options.top_p < 1 else 0
        # How many of the best tokens compete, or 0 if all do and they need no sorting.
        self.candidates = 1 if self.is_greedy else sorted_tokens
        self.top_logprobs = options.top_logprobs if options.logprobs else None
        settings = {
            "temperature": 1.0 if self.is_greedy else options.temperature,
            "top_k": self.candidates,
            "top_p": max(options.top_p, 1e-30) if options.top_p < 1 else 2.0,
            "min_p": options.min_p,
            "repetition": options.repetition_penalty,
            "presence": options.presence_penalty,
            "frequency": options.frequency_penalty,
        }
        self._row = np.zeros(LISTED + 3 * _FIRST_LISTED, np.uint32)
        self._row.view(np.float32)[:KEY] = [settings[name] for name in SETTINGS]
        self._places: dict[int, int] = {}
        for token, bias in (options.logit_bias or {}).items():
            self._add(token, _BIAS, bias)
        penalties = options.presence_penalty, options.frequency_penalty
        self._keeps_counts = any(penalties) or options.repetition_penalty != 1
        self.is_penalized = self._keeps_counts or bool(self._places)

    def record(self, token: int) -> None:
        """The reply has gained a token."""
        self.position += 1
        if self._keeps_counts:
            self._add(token, _COUNT, 1)

    def row(self, unrecorded: int) -> np.ndarray:
        """For sampling after this many tokens that it has not recorded."""
        self._row[KEY:LISTED] = divmod(self._seed + self.position + unrecorded, 2**32)
        return self._row

    def _add(self, token: int, column: int, value: float) -> None:
        place = self._places.setdefault(token, LISTED + 3 * len(self._places))
        if place == len(self._row):  # Fourfold, since each size is traced.
            self._row = np.pad(self._row, (0, 3 * (place - LISTED)))
        self._row[place] = token
        self._row.view(np.float32)[place + column] += value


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
        self._sample = Compiled(kernels, partial(_sample, kernels, vocab_size))
        self._offsets = Compiled(kernels, partial(_offsets, kernels, vocab_size))

    def __call__(
        self,
        rows: Sequence[Sampling],
        logits: mx.array,
        inputs: mx.array | None = None,
        allowed: mx.array | None = None,
    ) -> Samples:
        """logits [B, T, vocab], the last of which follow the unrecorded `inputs` [B, T or more].

        Without `inputs` they follow the recorded tokens. `allowed` [vocab] is a grammar's mask.
        """
        return self._run(_Plan.of(rows), rows, logits, inputs, allowed)

    def _run(
        self,
        plan: "_Plan",
        rows: Sequence[Sampling],
        logits: mx.array,
        inputs: mx.array | None,
        allowed: mx.array | None = None,
    ) -> Samples:
        ahead = 0 if inputs is None else inputs.shape[1] - logits.shape[1] + 1
        table = _table(rows, ahead) if plan.penalizes or plan.draws else None
        inputs = inputs if plan.penalizes else None
        key = (plan, logits.dtype, logits.shape, inputs is None or inputs.shape)
        return Samples(*self._sample(key, logits, table, inputs, allowed, *plan))

    def perturb(self, rows: Sequence[Sampling], tokens: mx.array, length: int) -> Perturb | None:
        """For `length` drafts after each row's unrecorded token [B]."""
        plan = _Plan.of(rows)._replace(top_logprobs=-1)
        if not (plan.penalizes or plan.draws):
            return None
        return _Perturb(self._run, self._offsets, plan, rows, tokens[:, None], length)

    def warm_up(self, defaults: Iterable[Options], dtype: mx.Dtype) -> None:
        """Compile what these options need, alone and in a batch, for a step and for a block."""
        for options, (rows, tokens) in product(defaults, ((1, 1), (8, 1), (1, 2))):
            batch = [Sampling(options, self._vocab_size) for _ in range(rows)]
            logits = sample((rows, tokens, self._vocab_size), dtype)
            inputs = mx.zeros((rows, tokens), mx.int32)
            for _ in range(2):  # The first call checks the kernels.
                mx.eval(self(batch, logits, inputs).arrays)
                if perturb := self.perturb(batch, inputs[:, 0], tokens):
                    mx.eval(perturb.offsets)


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


class _Plan(NamedTuple):
    """The steps that at least one row of a batch needs."""

    penalizes: bool
    draws: bool  # Otherwise every row is greedy.
    candidates: int
    has_unsorted: bool
    top_logprobs: int  # -1 for no logprobs at all.

    @classmethod
    def of(cls, rows: Sequence[Sampling]) -> "_Plan":
        # Rounded up, so that requests with many values of top_k share a few traces.
        most = max(row.candidates for row in rows)
        return cls(
            any(row.is_penalized for row in rows),
            not all(row.is_greedy for row in rows),
            -(-most // 8) * 8 if most <= MOST_CANDIDATES else 1 << (most - 1).bit_length(),
            not all(row.candidates for row in rows),
            max(-1 if row.top_logprobs is None else row.top_logprobs for row in rows),
        )


@dataclass(frozen=True)
class _Perturb:
    run: Callable[..., Samples]
    make_offsets: Compiled
    plan: _Plan
    rows: Sequence[Sampling]
    tokens: mx.array  # [B, 1]
    length: int

    def sample(self, logits: mx.array, drafts: Sequence[mx.array]) -> mx.array:
        inputs = mx.concatenate([self.tokens, *drafts], axis=1)
        return self.run(self.plan, self.rows, logits, inputs).tokens

    @property
    def offsets(self) -> mx.array:
        steps, table = (self.plan.penalizes, self.plan.draws), _table(self.rows, 1)
        return self.make_offsets((steps, len(table)), table, self.tokens, self.length, *steps)


def _table(rows: Sequence[Sampling], unrecorded: int) -> mx.array:
    each = [row.row(unrecorded) for row in rows]
    table = np.zeros((len(each), max(map(len, each))), np.uint32)
    for place, row in zip(table, each, strict=True):
        place[: len(row)] = row
    return mx.array(table)


def _sample(
    kernels: Kernels,
    size: int,
    raw: mx.array,
    table: mx.array,
    inputs: mx.array | None,
    allowed: mx.array | None,
    *steps: Any,
) -> list[mx.array]:
    plan, shape = _Plan(*steps), raw.shape[:2]
    logits = raw if allowed is None else mx.where(allowed, raw, -mx.inf)
    if plan.penalizes:
        unrecorded = mx.full(shape, -1) if inputs is None else inputs
        (logits,) = kernels.run(PENALIZE, logits, table, unrecorded)
    if not plan.draws:
        tokens = mx.argmax(logits, axis=-1)
    elif not plan.candidates:
        tokens = draw_unsorted(logits, table, size)
    else:
        found = top_tokens(kernels, logits.flatten(0, 1), plan.candidates)
        best, values = (array.reshape(*shape, -1) for array in found)
        draw = DRAW.reference if plan.candidates > MOST_CANDIDATES else partial(kernels.run, DRAW)
        (tokens,) = draw(best, values, table, size)
        if plan.has_unsorted:
            is_sorted = setting(table, "top_k").squeeze(-1) > 0
            tokens = mx.where(is_sorted, tokens, draw_unsorted(logits, table, size))
    # The first logit tells, since any NaN reaches them all.
    tokens = mx.where(mx.isnan(raw[..., :1].squeeze(-1)), NOT_A_NUMBER, tokens.view(mx.int32))
    if plan.top_logprobs < 0:
        return [tokens]
    scored = _logprobs(kernels, raw.flatten(0, 1), tokens.flatten(), plan.top_logprobs)
    return [tokens, *(array.reshape(*shape, -1) for array in scored)]


def _offsets(
    kernels: Kernels,
    size: int,
    table: mx.array,
    tokens: mx.array,
    length: int,
    penalizes: bool,
    draws: bool,
) -> mx.array:
    """-> [B, length, vocab], which turns a drafter's logits into the scores of a draw."""
    offsets = mx.zeros((len(table), 1, size))
    if penalizes:
        (offsets,) = kernels.run(PENALIZE, offsets, table, tokens)
    if draws:
        offsets = offsets + setting(table, "temperature") * noise(table, length, size)
    return mx.broadcast_to(offsets, (len(table), length, size))


def _logprobs(kernels: Kernels, logits: mx.array, tokens: mx.array, top: int) -> list[mx.array]:
    """logits [N, vocab] and tokens [N] -> values and their tokens, both [N, 1 + top]."""
    columns = tokens[:, None]
    if top:
        best = top_tokens(kernels, logits, top)[0]
        columns = mx.concatenate([columns, best.view(mx.int32)], axis=1)
    total = mx.logsumexp(logits.astype(mx.float32), axis=-1, keepdims=True)
    return [mx.take_along_axis(logits, columns, axis=-1) - total, columns]


def _logprob(tokens: list[int], values: list[float]) -> Logprob:
    if math.isnan(values[0]):
        raise not_a_number()
    return Logprob(tokens[0], values[0], list(zip(tokens[1:], values[1:], strict=True)))
