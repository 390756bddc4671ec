"""Penalties, and the draw of a token, for a batch in which each row has its own settings.

All that the host knows of the rows travels in one uint32 `table` [B, LISTED + 3 N]. A row has the
bits of the float `SETTINGS`, the random key of its first position, and N listed tokens, each with
the bits of its count and of its bias.
"""

import math
from dataclasses import replace

import mlx.core as mx

from mlx_qnext.kernels.launch import (
    MAX_THREADS,
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
)

# `top_k` is 1 for a greedy row, and 0 for a row that draws from the unsorted vocabulary.
SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition", "presence", "frequency")
KEY = len(SETTINGS)
LISTED = KEY + 2
MOST_CANDIDATES = 64  # For the kernel, whose work grows with their square.

_SPAN = 2048


def setting(table: mx.array, name: str) -> mx.array:
    """-> float32 [B, 1, 1]."""
    return table.view(mx.float32)[:, SETTINGS.index(name), None, None]


def noise(table: mx.array, length: int, size: int) -> mx.array:
    """-> Gumbel noise [B, length, size] for each row's next positions, or zeros if it is greedy."""
    high, first = table[:, KEY, None], table[:, KEY + 1, None]
    low = first + mx.arange(length, dtype=mx.uint32)
    keys = mx.stack([high + (low < first), low], axis=-1).flatten(0, 1)
    drawn = mx.vmap(lambda key: mx.random.gumbel((size,), key=key))(keys)
    return mx.where(setting(table, "top_k") == 1, 0, drawn.reshape(-1, length, size))


def draw_unsorted(logits: mx.array, table: mx.array, size: int) -> mx.array:
    """logits [B, T, up to `size`] -> [B, T], for rows with neither top-k nor top-p."""
    scores = logits.astype(mx.float32) / setting(table, "temperature")
    share = mx.exp(scores - scores.max(axis=-1, keepdims=True))
    scores = mx.where(share >= setting(table, "min_p"), scores, -mx.inf)
    _, length, given = logits.shape
    return mx.argmax(scores + noise(table, length, size)[..., :given], axis=-1)


def _penalize_reference(logits: mx.array, table: mx.array, unrecorded: mx.array) -> list[mx.array]:
    """logits [B, T, vocab] -> float32.

    The last position also counts all of `unrecorded` [B, T or more], the one before it all but the
    last, and so on. Logits may be given for only the first tokens of the vocabulary.
    """
    rows, length, size = logits.shape
    listed = table[:, LISTED:].reshape(rows, -1, 3)
    places = mx.arange(rows)[:, None], mx.minimum(listed[..., 0], size)
    counts, biases = (
        mx.zeros((rows, size + 1)).at[places].add(listed[..., n].view(mx.float32))[:, None, :size]
        for n in (1, 2)
    )
    counts = (
        counts + mx.cumsum((unrecorded[..., None] == mx.arange(size)) * 1.0, axis=1)[:, -length:]
    )
    logits, repetition = logits + biases, setting(table, "repetition")
    scaled = mx.where(logits > 0, logits / repetition, logits * repetition)
    lowered = scaled - setting(table, "presence") - setting(table, "frequency") * counts
    return [mx.where(counts > 0, lowered, logits)]


def _penalize_launch(logits: mx.array, table: mx.array, unrecorded: mx.array) -> Launch:
    rows, length, size = logits.shape
    return launch_of(
        "penalize",
        Threads((MAX_THREADS * rows * length, math.ceil(size / _SPAN), 1), (MAX_THREADS, 1, 1)),
        {"logits": logits, "table": table, "unrecorded": unrecorded},
        {"penalized": (logits.shape, mx.float32)},
        {"T": logits.dtype, "SPAN": _SPAN, "LISTED": LISTED, **_columns(4, 7)},
    )


def _draw_reference(
    candidates: mx.array, values: mx.array, table: mx.array, size: int
) -> list[mx.array]:
    """Tokens [B, T, K] of a vocabulary of `size`, best first, and their logits -> [B, T]."""
    is_kept = mx.arange(values.shape[2]) < setting(table, "top_k")
    scores = mx.where(is_kept, values / setting(table, "temperature"), -mx.inf)
    mass_before = mx.cumsum(mx.softmax(scores, axis=-1), axis=-1, inclusive=False)
    competes = (mass_before < setting(table, "top_p")) & (
        mx.exp(scores - scores[..., :1]) >= setting(table, "min_p")
    )
    drawn = scores + mx.take_along_axis(noise(table, values.shape[1], size), candidates, axis=-1)
    winners = mx.argmax(mx.where(competes, drawn, -mx.inf), axis=-1, keepdims=True)
    return [mx.take_along_axis(candidates, winners, axis=-1).squeeze(-1)]


def _draw_launch(candidates: mx.array, values: mx.array, table: mx.array, size: int) -> Launch:
    rows, length, _ = values.shape
    launch = launch_of(
        "draw",
        group_per_row(rows * length, SIMD_WIDTH),
        {"candidates": candidates, "values": values, "table": table},
        {"tokens": ((rows, length), mx.uint32)},
        {"KEY": KEY, **_columns(0, 4)},
    )
    return replace(launch, numbers=[size])


def _columns(start: int, stop: int) -> dict[str, int]:
    return {SETTINGS[n].upper(): n for n in range(start, stop)}


PENALIZE = Operation("penalize", _penalize_reference, _penalize_launch)
DRAW: Operation[...] = Operation("draw", _draw_reference, _draw_launch)
