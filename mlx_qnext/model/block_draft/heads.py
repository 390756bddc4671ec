"""The three ways of turning a block's hidden states into drafts.

Each takes hidden states [B, L, hidden], the anchors [B] and, unless every sequence is greedy, the
`offsets` of a `Perturb`. It gives int32 drafts [B, L], and is pure, so that it can be compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.block_draft import SELECT_PATH
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.top_tokens import top_tokens
from mlx_qnext.model.draft_model import CANDIDATES
from mlx_qnext.model.linear import Linear

Head = Callable[[mx.array, mx.array, mx.array | None], mx.array]


@dataclass(frozen=True)
class TokenHead:
    """DFlash's: each position takes its best token, whatever the others take."""

    kernels: Kernels
    logits: Callable[[mx.array], mx.array]
    tokens: mx.array | None = None  # The token of each logit, if they cover only some.

    def __call__(self, hidden: mx.array, anchors: mx.array, offsets: mx.array | None) -> mx.array:
        return self.best(self.logits(hidden), offsets)

    def best(self, logits: mx.array, offsets: mx.array | None) -> mx.array:
        """logits [B, L, vocab] -> int32 [B, L]."""
        tokens, scores = self.candidates(logits, 1 if offsets is None else CANDIDATES, offsets)
        if offsets is not None:
            tokens = mx.take_along_axis(tokens, scores.argmax(axis=-1, keepdims=True), axis=-1)
        return tokens.squeeze(-1).astype(mx.int32)

    def candidates(
        self, logits: mx.array, count: int, offsets: mx.array | None
    ) -> tuple[mx.array, mx.array]:
        """-> the `count` likeliest tokens [B, L, count], and their perturbed float32 scores."""
        found = top_tokens(self.kernels, logits.flatten(0, 1), count)
        tokens, scores = (x.reshape(*logits.shape[:2], -1) for x in found)
        tokens = tokens if self.tokens is None else self.tokens[tokens]
        if offsets is not None:
            scores = scores + mx.take_along_axis(offsets, tokens, axis=-1)
        return tokens, scores


@dataclass(frozen=True)
class SelectorHead:
    """DFlash 2's: each position picks, of its likeliest tokens, one that suits the pick before."""

    head: TokenHead
    count: int
    project: Linear
    predecessors: mx.array  # [vocab, rank]
    successors: mx.array

    def __call__(self, hidden: mx.array, anchors: mx.array, offsets: mx.array | None) -> mx.array:
        tokens, scores = self.head.candidates(self.head.logits(hidden), self.count, offsets)
        links = self.project(hidden), self.predecessors, self.successors
        return self.head.kernels.run(SELECT_PATH, anchors, tokens, scores, *links)[0]


@dataclass(frozen=True)
class MarkovHead:
    """DSpark's: each position's logits gain a low-rank bias from the pick before."""

    head: TokenHead
    embeddings: mx.array  # [vocab, rank]
    bias: Linear

    def __call__(self, hidden: mx.array, anchors: mx.array, offsets: mx.array | None) -> mx.array:
        path = [anchors[:, None]]
        for n, logits in enumerate(mx.split(self.head.logits(hidden), hidden.shape[1], axis=1)):
            own = None if offsets is None else offsets[:, n : n + 1]
            path.append(self.head.best(logits + self.bias(self.embeddings[path[-1]]), own))
        return mx.concatenate(path[1:], axis=1)
