"""A block drafter as the engine's `DraftModel`.

The target's tapped layers wait in each row's backlog until there is a draft to make or many have
gathered, so plain decoding pays little for having a drafter.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlx_qnext.kernels.compiled import Compiled
from mlx_qnext.kernels.matmul import sample
from mlx_qnext.model.block_draft.heads import Head
from mlx_qnext.model.block_draft.network import DraftNetwork, Fixed, WholeContext
from mlx_qnext.model.cache import Backlog, FixedEntry, ModelCache
from mlx_qnext.model.draft_model import Perturb
from mlx_qnext.model.interface import MAX_STEP_TOKENS

# A backlog of this many positions is taken in at once. None gets to twice as many.
LONG_BACKLOG = 32
# A draft pads the backlogs to a multiple of this, so that it has few shapes to compile.
_BACKLOG_STEP = 8


class BlockDrafter:
    def __init__(
        self, network: DraftNetwork, head: Head, dtype: mx.Dtype, identity: Callable[[], str]
    ) -> None:
        self.config, self.identity = network.config, identity
        self.name, self.layout = self.config.name, self.config.cache_entries(dtype)
        self.head, self._network, self._dtype = head, network, dtype
        self._fixed = [name for name, entry in self.layout.items() if type(entry) is FixedEntry]
        self._appended = [name for name in self.layout if name not in self._fixed]
        self._compiled_network = Compiled(network.kernels, network)
        self._compiled_head = Compiled(network.kernels, head)

    def observe(self, cache: ModelCache, tokens: mx.array, hidden_states: mx.array) -> ModelCache:
        rows, count = tokens.shape
        if count < LONG_BACKLOG and max(map(len, cache.backlogs)) >= LONG_BACKLOG:
            # Submitted now, or nothing would evaluate it while no draft is made. The newest states
            # are left out, because their pass must not be submitted from here.
            cache = self._taken_in(cache)
            mx.async_eval(cache.part(self.layout).arrays())
        # A view of part of a prefill's chunk would keep all of that in memory.
        each = mx.split(hidden_states, rows) if rows > 1 else [mx.contiguous(hidden_states)]
        pairs = zip(cache.backlogs, each, strict=True)
        backlogs = tuple(Backlog((*backlog.hidden_states, new)) for backlog, new in pairs)
        cache = replace(cache, backlogs=backlogs)
        return self._taken_in(cache) if count >= LONG_BACKLOG else cache

    def offer(self, cache: ModelCache) -> int:
        return self.config.drafts

    def draft(
        self, tokens: mx.array, cache: ModelCache, length: int, perturb: Perturb | None
    ) -> tuple[mx.array, ModelCache]:
        hidden, cache = self.hidden_states(tokens, cache)
        # The GPU starts on the first layers while the host submits the others.
        mx.async_eval([cache.fixed[name] for name in self._fixed[: len(self._fixed) // 2]])
        first = self.config.block_size - self.config.drafts
        offsets = perturb.offsets if perturb else None
        return self._drafts(hidden[:, first : first + length], tokens, offsets), cache

    def hidden_states(self, anchors: mx.array, cache: ModelCache) -> tuple[mx.array, ModelCache]:
        """-> [B, block, hidden]. It is always the whole block, as the drafter was trained on it."""
        if max(map(len, cache.backlogs)) > MAX_STEP_TOKENS:
            cache = self._taken_in(cache)
        tapped, counts, fixed, whole = self._inputs(cache, _BACKLOG_STEP)
        if whole:
            hidden, fixed = self._network(anchors, tapped, counts, fixed, whole)
        else:
            hidden, fixed = self._compiled_network(tapped.shape, anchors, tapped, counts, fixed)
        return hidden, _updated(cache, fixed, whole)

    def check_kernels(self) -> None:
        """Check the kernel variants of one sequence's drafts, ahead of any request."""
        cache, anchor = ModelCache.empty(self.layout), mx.array([1], mx.int32)
        for count in (LONG_BACKLOG, MAX_STEP_TOKENS, 1):
            tapped = sample((1, count, self.config.tapped_size), self._dtype, count)
            cache = self.observe(cache, mx.zeros((1, count), mx.int32), tapped)
            drafts, cache = self.draft(anchor, cache, self.offer(cache), None)
            mx.eval(drafts)
        hidden = sample((1, self.config.drafts, self.config.body.hidden_size), self._dtype)
        offsets = mx.zeros((*hidden.shape[:2], self.config.body.vocab_size))
        for _ in range(2):  # The second call compiles the head for sequences that sample.
            mx.eval(self._drafts(hidden, anchor, offsets))

    def _drafts(self, hidden: mx.array, anchors: mx.array, offsets: mx.array | None) -> mx.array:
        return self._compiled_head((hidden.shape, offsets is None), hidden, anchors, offsets)

    def _taken_in(self, cache: ModelCache) -> ModelCache:
        tapped, counts, fixed, whole = self._inputs(cache, 1)
        return _updated(cache, self._network.take_in(tapped, counts, fixed, whole), whole)

    def _inputs(
        self, cache: ModelCache, multiple: int
    ) -> tuple[mx.array, mx.array, Fixed, WholeContext | None]:
        """The backlogs, padded to one length that is a `multiple`; their lengths; the entries."""
        rows = [backlog.hidden_states for backlog in cache.backlogs]
        counts, window = list(map(len, cache.backlogs)), self.config.window
        if not self._appended and max(counts) > window:  # No layer will see the older positions.
            rows = [(mx.concatenate(list(x), axis=1)[:, -window:],) if x else () for x in rows]
            counts = [min(count, window) for count in counts]
        length, width = math.ceil(max(*counts, 1) / multiple) * multiple, self.config.tapped_size
        parts, zero = [], mx.array(0, self._dtype)
        for states, count in zip(rows, counts, strict=True):
            parts += [x.astype(self._dtype) for x in states]
            parts += [mx.broadcast_to(zero, (1, length - count, width))] * (count < length)
        tapped = mx.concatenate(parts, axis=1).reshape(len(rows), length, width)
        appended = {name: cache.appended[name] for name in self._appended}
        whole = WholeContext(appended, counts) if appended else None
        return tapped, mx.array(counts), {name: cache.fixed[name] for name in self._fixed}, whole


def _updated(cache: ModelCache, fixed: Fixed, whole: WholeContext | None) -> ModelCache:
    appended = cache.appended | whole.appended if whole else cache.appended
    backlogs = (Backlog(),) * len(cache.backlogs)
    return replace(cache, fixed=cache.fixed | fixed, appended=appended, backlogs=backlogs)
