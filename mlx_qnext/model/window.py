"""Fixed cache entries that hold the values of the last few tokens, as a conv state does."""

import mlx.core as mx

from mlx_qnext.model.stack import Context


def slide_window(context: Context, name: str, seen: mx.array) -> mx.array:
    """Store the entry `name`, given its old values and then the pass's: seen [B, past + T, ...].

    -> `seen`. Go on from that, so that a prefill takes its snapshots while `seen` is in memory.
    """
    if context.verify:
        context.records.append(seen)
        return seen
    past = context.fixed[name].shape[1]
    ends = {**context.cuts, seen.shape[1] - past: context.fixed}
    for count, entries in ends.items():
        # A copy, because a slice would keep the whole chunk in memory.
        entries[name] = mx.contiguous(seen[:, count : count + past])
    return seen if context.stepwise else mx.depends(seen, [x[name] for x in ends.values()])


def fold_window(seen: mx.array, counts: mx.array, window: mx.array) -> list[mx.array]:
    """The `fold` of a stage whose one entry goes through `slide_window`."""
    places = counts[: len(seen), None] + mx.arange(window.shape[1], dtype=counts.dtype)
    return [mx.take_along_axis(seen, mx.expand_dims(places, list(range(2, seen.ndim))), axis=1)]
