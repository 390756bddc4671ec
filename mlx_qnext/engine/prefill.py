"""PrefillCaps decide how a prompt may be cut, and a plan says where."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import mlx.core as mx

from mlx_qnext.model.interface import Cache, ForwardBatch, LanguageModel

_LONG_CHUNK = 64


@dataclass(frozen=True)
class PrefillCaps:
    """What one call may do with its prompt.

    `chunked`: it may be cut into chunks of at most `chunk_size` tokens.
    `padding_safe`: padding could be removed from the cache afterwards. A recurrence keeps it.
    `last_token_alone`: the model gives logits for a whole chunk or for none of it, so the last
    token should be a chunk of its own.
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
        last_token_alone=carries_state and not model.separate_lm_head,
    )


def plan_prefill(
    caps: PrefillCaps, length: int, cached: int = 0, snapshots: Iterable[int] = ()
) -> list[range]:
    """Chunks that cover [cached, length) in order. If chunked, one ends at each snapshot point."""
    if cached >= length:
        return []
    if not caps.chunked:
        return [range(cached, length)]
    cuts = {*snapshots, length - 1} if caps.last_token_alone else set(snapshots)
    edges = [cached, *sorted(cut for cut in cuts if cached < cut < length), length]
    size = caps.chunk_size or length
    return [
        range(start, min(start + size, end))
        for begin, end in pairwise(edges)
        for start in range(begin, end, size)
    ]


def run_plan(
    model: LanguageModel, tokens: Sequence[int], plan: Sequence[range], cache: Cache
) -> Iterator[tuple[range, mx.array, Cache]]:
    """Each chunk, with its unevaluated hidden states [T, ...] and the cache after it."""
    for chunk in plan:
        ids = mx.array([tokens[chunk.start : chunk.stop]])
        upcoming = tokens[chunk.stop : chunk.stop + len(chunk)]
        output = model.forward(ForwardBatch(ids, eager=True, upcoming=upcoming), cache)
        yield chunk, output.hidden_states[0], (cache := output.cache)
        # Unevaluated hidden states would pin the KV buffer, and the next chunk would copy it.
        del output
        if chunk is not plan[-1]:
            mx.eval(cache.arrays())
            release_scratch(len(chunk))


def release_scratch(tokens: int) -> None:
    """A chunk's scratch grows with the context, so the allocator cannot reuse the last one's."""
    if tokens >= _LONG_CHUNK:
        mx.clear_cache()


def prefill(
    model: LanguageModel, tokens: Sequence[int], caps: PrefillCaps, cache: Cache
) -> tuple[mx.array, Cache]:
    """The logits [vocab] after the last of `tokens`, and the cache that includes them."""
    for chunk, hidden, after in run_plan(model, tokens, plan_prefill(caps, len(tokens)), cache):
        if chunk.stop == len(tokens):
            return model.logits(hidden[-1:])[0], after
        del hidden
    raise ValueError("a prefill needs at least one token")
