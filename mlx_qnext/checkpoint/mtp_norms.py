"""Tells from their values how another converter stored the norms of an MTP head.

Some converters copy them zero-centred, some add one to all, and older versions of oQ added one
only to those whose mean was below 0.5. None records which. The figures here are the means that
oMLX reports for Qwen3.6's heads. A wrong guess cannot change a reply, but its drafts are rejected.
"""

from statistics import fmean

from mlx_qnext.checkpoint.norms import mean_of
from mlx_qnext.checkpoint.weights import Weights

# As a gain, a norm's mean is 0.19 to 0.56 above that of the model's norms of its kind.
# Zero-centred, it is therefore at least 0.44 below.
_LEAST_GAP_OF_A_GAIN = -0.2
# The norms on the head's two inputs have no such kind. They damp: as gains, their means are 0.27 to
# 0.49.
_DAMPING_GAINS = (0.15, 0.75)


def zero_centred_norms(head: Weights, model: Weights) -> list[str]:
    """The names of those of the head's norms that are still offsets from one. This reads them."""
    means = {name: _mean(head, name) for name, spec in head.table.items() if spec.zero_centred}

    def is_low(*names: str) -> bool:
        gaps = (means[name] - _usual_gain(model, name) for name in names)
        return fmean(gaps) < _LEAST_GAP_OF_A_GAIN

    inputs = [name for name in means if name.startswith("pre_fc_")]
    attention = [name for name in means if ".self_attn." in name]
    blocks = [name for name in means if name.endswith("layernorm.weight")]
    found = ["norm.weight"] if is_low("norm.weight") else []
    # The norms of the queries and keys vary least from layer to layer, so they speak for the rest.
    if not is_low(*attention):
        return found + [name for name in inputs if means[name] < 0]
    low, high = _DAMPING_GAINS
    if all(low < means[name] < high for name in inputs):  # One was added to some norms only.
        return found + attention + [name for name in blocks if is_low(name)]
    return found + attention + blocks + inputs


def _usual_gain(model: Weights, name: str) -> float:
    """The mean of the model's norms that have the place of the head's norm `name`."""
    kind = name.removeprefix("layers.0")
    alike = [x for x in model if x == name or (kind != name and x.endswith(kind))]
    return fmean([_mean(model, x) for x in alike] or [1.0])


def _mean(weights: Weights, name: str) -> float:
    return mean_of(weights[name].parts[0])
