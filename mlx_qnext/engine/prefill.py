"""PrefillCaps decide how a prompt may be cut, a plan says where, and every caller runs the plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import mlx.core as mx

from mlx_qnext.engine.sight import Sight
from mlx_qnext.model.interface import LanguageModel, State

DEFAULT_CHUNK = 2048
_LONG_PIECE = 64


@dataclass(frozen=True)
class PrefillCaps:
    """What one call may do with its prompt.

    `chunked`: it may be cut into pieces, of at most `chunk_size` tokens.
    `padding_safe`: padding could be removed from the state afterwards. Not so for a recurrence.
    `last_token_alone`: the model gives logits for a whole piece or for none of it, so the last
    token should be a piece of its own.
    """

    chunked: bool
    chunk_size: int | None
    padding_safe: bool
    last_token_alone: bool = False


def caps_for(model: LanguageModel, chunk_size: int, carries_state: bool) -> PrefillCaps:
    return PrefillCaps(
        chunked=carries_state,
        chunk_size=chunk_size if carries_state else None,
        padding_safe=not model.recurrent,
        last_token_alone=carries_state and not model.separate_head,
    )


def plan_prefill(
    caps: PrefillCaps, length: int, reused: int = 0, snapshots: Iterable[int] = ()
) -> list[range]:
    """Pieces that cover [reused, length) in order. If chunked, one ends at each snapshot point."""
    if reused >= length:
        return []
    if not caps.chunked:
        return [range(reused, length)]
    cuts = {*snapshots, length - 1} if caps.last_token_alone else set(snapshots)
    edges = [reused, *sorted(cut for cut in cuts if reused < cut < length), length]
    size = caps.chunk_size or length
    return [
        range(start, min(start + size, end))
        for begin, end in pairwise(edges)
        for start in range(begin, end, size)
    ]


def run_plan(
    model: Any,
    tokens: Sequence[int],
    plan: Sequence[range],
    state: State,
    sight: Sight | None = None,
) -> Iterator[tuple[range, mx.array, State]]:
    """Each piece, with its features [T, ...] and the state after it. Features stay unevaluated."""
    for piece in plan:
        if glimpse := sight and sight.glimpse(tokens, piece):
            features, state = model.see(glimpse, state)
        else:
            features, state = model(mx.array([tokens[piece.start : piece.stop]]), state)
        yield piece, features[0], state
        # Unread features would pin the KV buffer, and the next piece would copy it.
        del features
        if piece is not plan[-1]:
            mx.eval(state.arrays())
            release_scratch(piece)


def release_scratch(piece: range) -> None:
    """Scratch grows with the context, so the allocator could not reuse what it keeps."""
    if len(piece) >= _LONG_PIECE:
        mx.clear_cache()


def prefill(
    model: LanguageModel, tokens: Sequence[int], caps: PrefillCaps, state: State
) -> tuple[mx.array, State]:
    """The logits [vocab] after the last of `tokens`, and the state that includes them."""
    for piece, features, after in run_plan(model, tokens, plan_prefill(caps, len(tokens)), state):
        if piece.stop == len(tokens):
            return model.logits(features[-1:])[0], after
        del features
    raise ValueError("a prefill needs at least one token")
