"""Tells from their values whether a Qwen4 checkpoint stores its norms as offsets or as gains.

The originals store a norm's gain as an offset from one, and so do mlx-vlm and oMLX. MTPLX and some
others add the one. None records which, and the wrong reading gives nonsense without an error.
"""

from collections.abc import Callable, Iterable
from functools import cache
from statistics import median

import mlx.core as mx

from mlx_qnext.checkpoint.stored import Stored, derived
from mlx_qnext.checkpoint.weights import Weight, Weights
from mlx_qnext.errors import QNextError

# Every layer has this norm, whose mean gain is near one. The limits on the median of those means
# are the ones that oMLX and Rapid-MLX use. A few layers may disagree, as one of Flash-Next's does.
_WITNESS = "attn_hyper_connection.hc_norm.weight"
_OFFSETS, _GAINS = (-0.5, 0.25), (0.75, 1.5)
_AGREEMENT = 0.9


def offset_finder(weights: Weights, is_recorded: bool) -> Callable[[], bool]:
    """A function that says whether the norms are offsets. Its first call reads them, or raises.

    Our conversions record that they are. That only settles a doubt, since another converter may
    have changed the norms and copied the record.
    """
    witnesses = [x.parts[0] for name, x in weights.items() if name.endswith(_WITNESS)]
    return cache(lambda: _are_offsets([mean_of(norm) for norm in witnesses], is_recorded))


def read_as_gains(weights: Weights, names: Iterable[str], are_offsets: Callable[[], bool]) -> None:
    """`are_offsets` is called only when one of these norms is read."""

    def gain(norm: Stored) -> Stored:
        return derived(
            norm.shape,
            mx.float32,
            [norm],
            lambda read, *rows: read(norm, *rows).astype(mx.float32) + int(are_offsets()),
        )

    weights |= {name: Weight((gain(weights[name].parts[0]),)) for name in names}


def as_offset(gain: Weight) -> Weight:
    """In float32, because a 16-bit offset near -1 would lose a small gain."""
    (norm,) = gain.parts
    offset = derived(norm.shape, mx.float32, [norm], lambda read, *rows: read(norm, *rows) - 1)
    return Weight((offset,))


def zero_centred_names(weights: Weights) -> list[str]:
    return [name for name, spec in weights.table.items() if spec.zero_centred]


def mean_of(norm: Stored) -> float:
    with mx.stream(mx.cpu):
        return float(norm.rows(0, 1).astype(mx.float32).mean())


def _are_offsets(means: list[float], is_recorded: bool) -> bool:
    middle, below = median(means), sum(mean < 0.5 for mean in means)
    if _OFFSETS[0] <= middle <= _OFFSETS[1] and below >= _AGREEMENT * len(means):
        return True
    if _GAINS[0] <= middle <= _GAINS[1] and len(means) - below >= _AGREEMENT * len(means):
        return False
    if is_recorded:
        return True
    raise QNextError(
        "Cannot tell whether this checkpoint stores its norms as gains or as offsets from one: the "
        f"layers' means run from {min(means):.2f} to {max(means):.2f}, where all should be near 0 "
        "or near 1. Convert the original release with `mlx-qnext convert`."
    )
