"""A trained model on our graph and through our kernels. It has outliers that random ones lack."""

import os
import subprocess
import sys
from collections import Counter
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.hub import HubModel, locate
from mlx_qnext.checkpoint.hub_cache import HubName
from mlx_qnext.conversion.source import RemoteShards
from mlx_qnext.kernels import matmul
from mlx_qnext.kernels.chip import Chip
from mlx_qnext.model.model import Model
from mlx_qnext.text.tokenizer import Tokenizer
from tests.support import as_numpy, assert_close, build, open_tensors, prefill_then_steps, run
from tests.support.chips import Prefers
from tests.support.kernel_cases import RUNNER
from tests.support.paths import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 30
TEXT = "The capital of France is Paris, and of Italy, Rome."
MATMULS = ["few_row_matmul", "simdgroup_matmul"]

pytestmark = pytest.mark.hub

COMMAND_THEN_IMPORTS = """
import sys
from mlx_qnext.cli.main import main
try:
    main()
finally:
    print("\\nImported:", sorted({"mlx_lm", "torch", "transformers"} & sys.modules.keys()))
"""


def command(*arguments, **environment):
    """The output of `mlx-qnext`, in a process that must import no other model's code."""
    line = [sys.executable, "-c", COMMAND_THEN_IMPORTS, *map(str, arguments)]
    output = subprocess.check_output(
        line, cwd=ROOT, env=os.environ | environment, text=True, stdin=subprocess.DEVNULL
    )
    assert output.endswith("Imported: []\n")
    return output


@pytest.mark.parametrize("stream", [False, True])
def test_a_hub_name_converts_to_a_sensible_chat_on_our_graph(tmp_path, stream):
    if stream:
        command("convert", SMOL, tmp_path / "smol", "--stream", HF_HUB_CACHE=str(tmp_path / "hub"))
        assert list((tmp_path / "hub").rglob("config.json"))
        assert {file.parent.name for file in tmp_path.rglob("*.safetensors")} == {"smol"}
    else:
        command("convert", SMOL, tmp_path / "smol")
    options = ["--temperature", 0, "--max-tokens", 12, "--dtype", "float32"]
    reply = command("generate", tmp_path / "smol", "What is the capital of France?", *options)
    assert "Paris" in reply


def test_a_shard_is_read_from_the_hub_and_discarded(tmp_path):
    on_hub = HubModel.find(HubName(SMOL))
    shards = RemoteShards(on_hub, on_hub.checked_folder(), tmp_path / "s")
    tensors, expected = shards.tensors(), open_tensors(locate(SMOL))
    assert {n: x.shape for n, x in tensors.items()} == {n: x.shape for n, x in expected.items()}
    assert not (tmp_path / "s").exists()
    name = "model.embed_tokens.weight"
    assert (tensors[name].rows(5, 9) == expected[name][5:9]).all()
    shards.keep_only([])
    assert not list((tmp_path / "s").glob("*.safetensors"))


@pytest.mark.oracle
def test_float32_logits_agree_with_transformers():
    from tests.support import oracle

    with qn.load(SMOL, dtype="float32", prefill_chunk=5) as engine:
        assert isinstance(engine.model, Model)
        tokens = engine.tokenizer.encode(TEXT)
        expected = oracle.logits(locate(SMOL), tokens)
        for name, pieces in (("prefill", [tokens]), ("decode", prefill_then_steps(tokens))):
            logits, _ = run(engine.model, pieces)
            error, largest = np.abs(as_numpy(logits) - expected).max(), np.abs(expected).max()
            print(f"{name}: absolute error {error:.2e}, relative {error / largest:.2e}")
            assert_close(logits, expected)
        assert_close(engine.score(tokens), oracle.scores(locate(SMOL), tokens))


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    """With groups of 32, a width of 576 suits `simdgroup_matmul`."""
    return qn.convert(SMOL, tmp_path_factory.mktemp("smol") / "4bit", bits=4, group_size=32)


@pytest.fixture(scope="module")
def pieces(four_bits):
    """A prefill that is short enough for our matmuls, and two decode steps."""
    return prefill_then_steps(Tokenizer.from_folder(four_bits).encode(TEXT)[:8], first=6)


@pytest.fixture(scope="module")
def references(four_bits, pieces):
    """A function from a number type to the logits in that type, with none of our kernels."""
    return cache(lambda dtype: as_numpy(run(build(four_bits, dtype=dtype), pieces)[0]))


def distances(logits, exact):
    """The RMS error without each position's mean error, the RMS error, and the largest error.

    The first is the steadiest, and the one that matters: a common shift changes no probability.
    """
    errors = as_numpy(logits) - exact
    centred = errors - errors.mean(axis=-1, keepdims=True)
    return np.array([*(np.sqrt(np.mean(x**2)) for x in (centred, errors)), np.abs(errors).max()])


def check_every_launch(kernels):
    """Compare every launch with its reference, and not only the first of each variant.

    -> the launches by kernel, without those that only check one on a sample, and the largest input.
    """
    counts, largest, checked_run = Counter(), [0.0], kernels.run

    def counted_run(operation, *arguments):
        kernels.verified.clear()
        outputs = checked_run(operation, *arguments)
        assert list(kernels.verified.values()) == [operation.name]
        is_sample = operation.name in MATMULS and len(arguments[1][0]) == matmul._CHECKED_OUTPUTS
        counts[operation.name] += not is_sample
        largest[0] = max(largest[0], mx.abs(arguments[0]).max().item())
        return outputs

    kernels.run = counted_run
    return counts, largest


@pytest.mark.parametrize("kernel", MATMULS)
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=["bfloat16", "float16"])
def test_trained_activations_pass_through_our_kernels(
    four_bits, pieces, references, dtype, kernel, monkeypatch
):
    # At run time the sizes and the clock choose among the kernels.
    monkeypatch.setattr(matmul, "_LARGE_BYTES", 0)
    monkeypatch.setattr(matmul, "_FEW_ROWS", 9)
    monkeypatch.setattr(Chip, "fewest_rows_for_tiles", 1)
    model = build(four_bits, RUNNER, dtype)
    model.kernels.tuner = Prefers(kernel)
    model.stack.warm_up()
    counts, largest = check_every_launch(model.kernels)
    logits, _ = run(model, pieces)

    passes = len(pieces)
    assert not model.kernels.fallbacks
    assert +counts == {
        kernel: passes * (4 * LAYERS + 1),
        "add_norm": passes * (2 * LAYERS + 1),
        "attention_inputs": passes * LAYERS,
        "swiglu": passes * LAYERS,
        "attention_parts": passes * LAYERS,
        "attention_merge": passes * LAYERS,
    }
    assert largest[0] > 1000, "the outliers that this test is for"
    ours, theirs = (distances(x, references(mx.float32)) for x in (logits, references(dtype)))
    print(f"largest input {largest[0]:.0f}; ours {ours.round(4)}, references {theirs.round(4)}")
    # Both sides round alike, so which is nearer is chance. Merely reordering the sums in the
    # references' matmuls varies the first distance by over a tenth, and the others twofold or more.
    assert (ours < theirs * [1.1, 2, 2]).all()
