"""Decides whether a model's routed experts stay on disk, and how much memory their cache gets."""

import mlx.core as mx

from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.engine.footprint import SMALLEST_CHUNK
from mlx_qnext.engine.memory import MemoryPlan, useful_context
from mlx_qnext.errors import QNextError
from mlx_qnext.offload.expert_files import ExpertFiles
from mlx_qnext.util.numbers import shortfall_texts

_WANTED_CONTEXT = 32768
_CONTEXT_SHARE = 1 / 3  # Of what the resident weights leave.


class StreamingWarning(UserWarning):
    """The model does not fit in the machine's memory, so it reads experts from disk."""


def plan_offload(
    checkpoint: Checkpoint, plan: MemoryPlan, dtype: mx.Dtype
) -> tuple[ExpertFiles, int] | None:
    """The experts and their cache's size, if offloading beats `plan`, which holds them all.

    Raises if the model fits neither way.
    """
    useful = useful_context(checkpoint.config.context_length)
    if plan.longest_context >= useful:
        return None
    try:
        files = ExpertFiles(checkpoint.weights, dtype)
    except QNextError as obstacle:
        plan.require_loadable(checkpoint.weights.parameters, f" {obstacle}")
        return None
    rest = plan.with_weights(-files.nbytes)
    smallest = rest.with_weights(files.least_bytes)
    if smallest.longest_context <= plan.longest_context:
        if files.groups and not plan.longest_context:
            least = plan.budget - smallest.free(useful, SMALLEST_CHUNK)
            needed, budget = shortfall_texts(least, plan.budget)
            raise QNextError(
                f"With its experts read from disk the model needs {needed} for {useful:,} tokens, "
                f"and the memory budget is {budget}. Convert it with fewer bits, or raise `memory`."
            )
        plan.require_loadable(checkpoint.weights.parameters)
        return None
    wanted = min(_WANTED_CONTEXT, checkpoint.config.context_length)
    spare = plan.budget - rest.footprint.weights
    size = max(rest.free(wanted, plan.chunk), spare * (1 - _CONTEXT_SHARE))
    size = min(size, rest.free(useful, SMALLEST_CHUNK), files.nbytes)
    return files, int(max(size, files.least_bytes))
