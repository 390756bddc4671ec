"""Whether MLX's primitive or a kernel of ours is faster depends on the chip, so they are timed."""

import time
from collections.abc import Callable, Sequence

import mlx.core as mx

Contender = Callable[[mx.array], mx.array]


def fastest(contenders: Sequence[Contender], x: mx.array, repeats: int, building: bool) -> int:
    """The winner's index. The first is MLX's, and must lose by a tenth, so noise does not decide.

    They take turns, while the GPU's clock rises. `building` counts the time to build the graph,
    for work that will not be compiled.
    """

    def seconds(contender: Contender) -> float:
        started, last = time.perf_counter(), x
        for _ in range(repeats):
            # Each waits for the one before, as in a model. Side by side, latency would not show.
            last = contender(mx.minimum(x, last[..., :1]))
        built = time.perf_counter()
        mx.eval(last)
        return time.perf_counter() - (started if building else built)

    trials = [[seconds(contender) for contender in contenders] for _ in range(4)]
    usual, *ours = map(min, zip(*trials, strict=True))
    times = [0.9 * usual, *ours]
    return times.index(min(times))
