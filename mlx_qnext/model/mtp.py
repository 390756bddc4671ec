"""The multi-token prediction (MTP) head, which drafts from a hidden state and the token after it.

Its keys and values are further entries of the model's cache. The model's hidden states wait in the
cache's backlog until the head drafts, so plain decoding pays little for having a head.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import mlx.core as mx

from mlx_qnext.kernels.compiled import Compiled
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.attention import TAIL
from mlx_qnext.model.cache import AppendEntry, Backlog, CacheLayout, ModelCache
from mlx_qnext.model.draft_model import Perturb
from mlx_qnext.model.interface import MAX_STEP_TOKENS
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.stack import Context, Stack

# A BPE vocabulary starts with its commonest tokens, so drafts come from this many of the first.
SHORTLIST = 65536
_MAX_BACKLOG = 32  # Tokens.
# MLX copies a buffer that the draft before still reads. Below this, that costs less than a tail.
_LONG_CONTEXT = 8192
_SUBMIT_EVERY = 4  # Drafts. The host builds so many while the GPU runs the earlier ones.


@dataclass(frozen=True)
class MtpInput:
    """The head's first stage. `gains` has one norm for the embedding and one for the state."""

    embedding: Linear
    gains: list[mx.array]
    eps: float
    fc: Linear

    def __call__(self, context: Context, hidden: mx.array, tokens: mx.array) -> list[mx.array]:
        parts = zip((self.embedding.take_rows(tokens).dense(), hidden), self.gains, strict=True)
        normed = [mx.fast.rms_norm(x, gain, self.eps).astype(hidden.dtype) for x, gain in parts]
        return [self.fc(mx.concatenate(normed, axis=-1))]


@dataclass(frozen=True)
class StreamsMtpInput:
    """`MtpInput` for a model with several residual streams: each gets the same embedding."""

    embedding: Linear
    gains: list[mx.array]  # [hidden] for the embedding, and [streams, hidden].
    eps: float
    fc_embedding: Linear
    fc_hidden: Linear

    def __call__(self, context: Context, hidden: mx.array, tokens: mx.array) -> list[mx.array]:
        streams = mx.unflatten(hidden, -1, self.gains[1].shape)
        inputs = self.embedding.take_rows(tokens).dense()[:, :, None], streams
        # Each stream is normalized alone, as in transformers. vLLM normalizes them together.
        embedded, streams = (
            (mx.fast.rms_norm(x, None, self.eps) * gain).astype(hidden.dtype)
            for x, gain in zip(inputs, self.gains, strict=True)
        )
        return [self.fc_hidden(streams) + self.fc_embedding(embedded)]


@dataclass(frozen=True)
class MtpHead:
    """A `DraftModel`. `shortlist` is the first rows of the model's `lm_head`, if that has more.

    Its hidden states, like those that it reads of the model, are `width` wide. If they are several
    residual streams, `readout` mixes them for the LM head.
    """

    kernels: Kernels
    stack: Stack
    identity: Callable[[], str]
    lm_head: Linear
    shortlist: Linear | None
    width: int
    readout: Callable[[mx.array], mx.array] = lambda hidden_states: hidden_states
    name: str = "mtp"

    @property
    def layout(self) -> CacheLayout:
        return self.stack.layout

    @property
    def _kv_entry(self) -> str:
        return next(name for name in self.layout if name.endswith(".kv"))

    @cached_property
    def _scores(self) -> Compiled:
        lm_head = self.shortlist or self.lm_head
        return Compiled(self.kernels, partial(_logits_and_best, self.readout, lm_head))

    @cached_property
    def without_shortlist(self) -> "MtpHead":
        return replace(self, shortlist=None, name="mtp with the whole vocabulary")

    def __call__(
        self,
        hidden_states: mx.array,
        tokens: mx.array,
        cache: ModelCache,
        counts: Sequence[int] = (),
    ) -> tuple[mx.array, ModelCache]:
        """hidden_states [B, T, width] and the token after each [B, T] -> the head's own.

        With `counts`, the cache keeps only that many of each row's tokens.
        """
        inputs, length = [hidden_states, tokens], tokens.shape[1]
        stepwise, starts = length <= MAX_STEP_TOKENS, self._starts(cache)
        output, context = self.stack(inputs, starts, cache, stepwise, verify=bool(counts))
        after = replace(cache, fixed=context.fixed, appended=context.appended)
        if counts:
            fixed = self.stack.fold(context, mx.array(list(counts)))
            after = after.shortened(self.layout, [length - n for n in counts], fixed)
        return output.flatten(2), replace(after, lengths=cache.lengths)

    def offer(self, cache: ModelCache) -> int:
        # A backlog is empty if the cache was saved without this head.
        return MAX_STEP_TOKENS - 1 if all(cache.backlogs) else 0

    def draft(
        self, tokens: mx.array, cache: ModelCache, length: int, perturb: Perturb | None
    ) -> tuple[mx.array, ModelCache]:
        """Runs once for each draft, on its own output after the first."""
        hidden, cache = self.predict(cache, tokens[:, None])
        drafts: list[mx.array] = []
        scratch = self._with_tails(cache) if max(self._starts(cache)) >= _LONG_CONTEXT else cache
        for index in range(length):
            if index:
                hidden, scratch = self(hidden, drafts[-1], scratch)
            logits, best = self._scores(len(hidden), hidden)
            drafts.append(perturb.sample(logits, drafts) if perturb else best)
            if index % _SUBMIT_EVERY == 0 and index < length - 1:  # The caller submits the last.
                mx.async_eval(drafts[-1])
        return _joined(*drafts), cache

    def predict(self, cache: ModelCache, tokens: mx.array) -> tuple[mx.array, ModelCache]:
        """Read the backlogs -> [B, 1, width], for what follows the model's next `tokens` [B, 1]."""
        cache = self._caught_up(cache, MAX_STEP_TOKENS + 1)
        counts = [*map(len, cache.backlogs)]
        width, hidden, following = max(counts), [], []
        for backlog, token in zip(cache.backlogs, mx.split(tokens, len(counts)), strict=True):
            hidden.append(_padded(_joined(*backlog.hidden_states), width))
            following.append(_padded(_joined(*backlog.tokens, token), width))
        inputs = mx.concatenate(hidden), mx.concatenate(following)
        if min(counts) == width:
            output, cache = self(*inputs, cache)
            last = output[:, -1:]
        else:
            output, cache = self(*inputs, cache, counts)
            last = mx.take_along_axis(output, mx.array([[[n - 1]] for n in counts]), axis=1)
        return last, replace(cache, backlogs=(Backlog(),) * len(counts))

    def observe(self, cache: ModelCache, tokens: mx.array, hidden_states: mx.array) -> ModelCache:
        """Add the tokens [B, T] that the model has just consumed to each row's backlog."""
        rows = (mx.split(array, len(tokens)) for array in (tokens, hidden_states))
        cache = replace(cache, backlogs=tuple(map(Backlog.extended, cache.backlogs, *rows)))
        return self._caught_up(cache, _MAX_BACKLOG)

    def warm_up(self) -> None:
        """Check the kernels of a draft, ahead of any request."""
        self.stack.warm_up()
        hidden = self.lm_head.take_rows(mx.zeros((1, 2), mx.int32)).dense()
        hidden = mx.tile(hidden, self.width // hidden.shape[-1])
        entry = self.layout[self._kv_entry]
        tokens = mx.zeros((1, 2), mx.int32)
        cache = self.observe(ModelCache.empty(self.layout), tokens, hidden.astype(entry.dtype))
        mx.eval(self.draft(tokens[:, 0], cache, 2, None)[0])

    def _caught_up(self, cache: ModelCache, at_least: int) -> ModelCache:
        """Each backlog that is `at_least` this long goes into the cache, but for its last state."""
        if max(map(len, cache.backlogs)) < at_least:
            return cache
        rows = cache.part(self.layout).rows()
        for n, row in enumerate(rows):
            if len(backlog := row.backlogs[0]) >= at_least:
                hidden, tokens = _joined(*backlog.hidden_states), _joined(*backlog.tokens)
                context = self.stack.fill_cache([hidden[:, :-1], tokens], self._starts(row)[0], row)
                last = Backlog((mx.contiguous(hidden[:, -1:]),))
                entries = context.fixed, context.appended
                rows[n] = ModelCache(row.lengths, row.rope_deltas, *entries, (last,))
        return cache.with_part(ModelCache.join(rows))

    def _starts(self, cache: ModelCache) -> list[int]:
        """RoPE is relative, so the length of the head's own cache serves as the position."""
        name = self._kv_entry
        entries = (cache.appended[each] for each in (name, name + TAIL) if each in cache.appended)
        return [sum(kv.length for kv in row) for row in zip(*entries, strict=True)]

    def _with_tails(self, cache: ModelCache) -> ModelCache:
        entry = self.layout[name := self._kv_entry]
        assert isinstance(entry, AppendEntry)
        tails = tuple(entry.empty(MAX_STEP_TOKENS) for _ in cache.lengths)
        return replace(cache, appended=cache.appended | {name + TAIL: tails})


def _logits_and_best(
    readout: Callable[[mx.array], mx.array], lm_head: Linear, hidden_states: mx.array
) -> tuple[mx.array, mx.array]:
    logits = lm_head(readout(hidden_states))
    return logits, mx.argmax(logits, axis=-1).view(mx.int32)


def _joined(*arrays: mx.array) -> mx.array:
    return mx.concatenate(list(arrays), axis=1)


def _padded(array: mx.array, width: int) -> mx.array:
    """[1, T, ...] -> [1, width, ...]. The padding is trimmed from the cache afterwards."""
    spare = (1, width - array.shape[1], *array.shape[2:])
    return _joined(array, mx.broadcast_to(array[:, :1], spare)) if spare[1] else array
