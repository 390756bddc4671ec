"""Comparing converted folders here and in mlx-lm, and interrupting a conversion."""

import itertools

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

import mlx_qnext as qn
from mlx_qnext.conversion import writer
from mlx_qnext.conversion.calibration import native
from tests.support import as_numpy, prefill_then_steps, run, tiny

TOKENS = tiny.TOKENS[:12]


def our_logits(folder):
    return run(qn.load(folder, dtype="float32").model, prefill_then_steps(TOKENS, 10))[0]


def their_logits(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return model(mx.array([TOKENS]))[0]


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and mx.array_equal(actual[name], tensor), name


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def fail_after(monkeypatch, blocks, fault):
    write, count = writer._write, itertools.count()

    def failing(*arguments):
        if next(count) == blocks:
            raise fault
        return write(*arguments)

    monkeypatch.setattr(writer, "_write", failing)


FOUR_BITS = {"bits": 4, "group_size": 64, "mode": "affine"}


def decoded(parts, quant):
    packed, scales, biases = parts
    floats = scales.astype(mx.float32), biases.astype(mx.float32)
    return as_numpy(mx.dequantize(packed, *floats, **quant)).astype(np.float64)


def correlated(random, count, width):
    """Inputs whose columns differ in size, and mostly follow a few shared directions."""
    shared = random.randn(count, 12) @ random.randn(12, width)
    return (shared + random.randn(count, width)) * random.lognormal(0, 0.5, width)


def watch_calibration(monkeypatch, originals=None):
    """-> a dict that gets each rounded matrix's inputs, by its name. So does `originals`."""
    seen, round_matrix = {}, native.round_matrix

    def watched(entry, inputs, original):
        seen[entry.name] = inputs
        if originals is not None:
            originals[entry.name] = original
        return round_matrix(entry, inputs, original)

    monkeypatch.setattr(native, "round_matrix", watched)
    return seen
