"""The inputs that calibration measures, how it rounds for them, and how it resumes."""

import shutil
import subprocess
import sys
from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_qnext as qn
from mlx_qnext.bench.quality import measure_quality, text_windows
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.weights import Weight
from mlx_qnext.conversion import calibration
from mlx_qnext.conversion.calibration import mlx_lm, native, rounding
from mlx_qnext.conversion.calibration.moments import PRIOR_TOKENS
from mlx_qnext.conversion.calibration.rounding import Inputs, Original, round_matrix
from mlx_qnext.conversion.fitting import fit
from mlx_qnext.conversion.plan import Entry
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.text.tokenizer import Tokenizer
from tests.support import as_numpy, open_tensors, tiny
from tests.support.converted import (
    FOUR_BITS,
    assert_same_tensors,
    correlated,
    decoded,
    fail_after,
    names,
    watch_calibration,
)

TEXT = "Rain fell on the quay all night, and by 6:30 the boats had gone. 船都走了。 x = f(y) + 12"
MIXTRAL = tiny.LLAMA | {
    "model_type": "mixtral",
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
}


@pytest.fixture
def calibrate(tmp_path):
    def convert(folder, name="out", text=TEXT, **options):
        (tmp_path / "text").write_text(text, encoding="utf-8")
        return qn.convert(folder, tmp_path / name, calibrate=tmp_path / "text", **options)

    return convert


def windows_of(folder):
    return calibration.windows(TEXT, Tokenizer.from_folder(folder), read_config(folder))


def inputs_in_mlx_lm(folder, windows, monkeypatch, embedding=None):
    """Every row that each matrix multiplies in mlx-lm's own graph, with the expert that took it."""
    from mlx_lm.models.switch_layers import SwitchLinear
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    if embedding is not None:
        getattr(model, "language_model", model).model.embed_tokens.weight = embedding
    paths = {id(module): f"{path}.weight" for path, module in model.named_modules()}
    seen = defaultdict(list)

    def watch(kind, method):
        original = getattr(kind, method)

        def watched(self, x, *chosen, **options):
            experts = np.array(chosen[0]) if chosen else np.zeros(x.shape[:-1], int)
            rows = as_numpy(x[..., 0, :] if chosen else x)
            rows = np.broadcast_to(rows, (*experts.shape, x.shape[-1])).reshape(experts.size, -1)
            seen[paths[id(self)]].append((rows, experts.ravel(), self.weight.shape[:-2]))
            return original(self, x, *chosen, **options)

        monkeypatch.setattr(kind, method, watched)

    watch(nn.Linear, "__call__"), watch(SwitchLinear, "__call__"), watch(nn.Embedding, "as_linear")
    for window in windows:
        model(window[None], cache=model.make_cache() if hasattr(model, "make_cache") else None)
    return seen


def mean_squares(calls):
    squares = np.concatenate([rows for rows, _, _ in calls]).astype(np.float64) ** 2
    experts, stack = np.concatenate([experts for _, experts, _ in calls]), calls[0][2]
    if not stack:
        return squares.mean(axis=0)
    prior = np.tile(squares.mean(axis=0), (PRIOR_TOKENS, 1))
    return np.array([np.vstack([squares[experts == n], prior]).mean(0) for n in range(*stack)])


@pytest.fixture(scope="module")
def mixtral_folder(tmp_path_factory):
    from mlx_lm.models import mixtral

    parameters = tree_flatten(mixtral.Model(mixtral.ModelArgs.from_dict(MIXTRAL)).parameters())
    tensors = tiny.random_tensors({name: x.shape for name, x in parameters})
    return tiny.write(tmp_path_factory.mktemp("mixtral"), MIXTRAL, tensors)


@pytest.mark.parametrize("name", ["next", "dense", "moe", "llama_biased", "qwen3", "llama"])
@pytest.mark.thinned(6)
def test_inputs_are_those_of_the_rounded_model_in_mlx_lm(
    name, tiny_folder, calibrate, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "WINDOW", 50)
    folder, seen, steps = tiny_folder(name), watch_calibration(monkeypatch), []
    out = calibrate(folder, progress=lambda *step: steps.append(step))
    assert steps[: steps[0][1] + 1] == [(n, steps[0][1]) for n in range(steps[0][1] + 1)]

    windows = windows_of(folder)
    assert len(windows) > 1
    (embedding,) = (x for key, x in open_tensors(folder).items() if "embed_tokens" in key)
    unpacked = qn.convert(out, tmp_path / "unpacked", bits=None)
    expected = inputs_in_mlx_lm(unpacked, windows, monkeypatch, embedding)
    assert seen.keys() == expected.keys()
    for key, calls in expected.items():
        ours = as_numpy(seen[key].importance).squeeze()
        np.testing.assert_allclose(ours, mean_squares(calls), 5e-3, err_msg=key)


@pytest.mark.parametrize("name", ["dense", "llama_biased"])
@pytest.mark.thinned(2)
def test_rounding_aims_at_the_unrounded_model(name, tiny_folder, calibrate, tmp_path, monkeypatch):
    folder, originals = tiny_folder(name), {}
    watch_calibration(monkeypatch, originals)
    calibrate(folder)
    unrounded = qn.convert(folder, tmp_path / "unrounded", bits=None)  # In mlx-lm's spelling.
    expected = inputs_in_mlx_lm(unrounded, windows_of(folder), monkeypatch)
    assert any("layers." not in key for key in expected)  # The LM head.
    for key, calls in expected.items():
        rows = np.concatenate([rows for rows, _, _ in calls])
        np.testing.assert_allclose(as_numpy(originals[key].rows), rows, atol=2e-3, err_msg=key)


def test_a_lead_in_the_residual_is_made_up_for(monkeypatch):
    monkeypatch.setattr(rounding, "_PIECE", 8 * 64)
    random = np.random.RandomState(0)
    weights, rows = random.randn(16, 64), correlated(random, 2000, 64)
    lead = rows @ random.randn(64, 16) * 0.2
    original = Original(mx.array(rows), mx.array(lead))
    arguments = entry_of(mx.array(weights)), Inputs([mx.array(rows)])
    aimed, plain = (
        np.square(rows @ (decoded(round_matrix(*arguments, x), FOUR_BITS) - weights).T - lead).sum()
        for x in (original, None)
    )
    assert aimed < 0.4 * plain


@pytest.mark.parametrize("name", ["qwen2", "mixtral"])
def test_mean_squares_on_mlx_lms_graph(name, request, monkeypatch):
    monkeypatch.setattr(calibration, "WINDOW", 50)
    windows = windows_of(folder := request.getfixturevalue(f"{name}_folder"))
    ours = mlx_lm.mlx_lm_moments(folder, read_config(folder), None, windows, lambda *_: None)
    expected = inputs_in_mlx_lm(folder, windows, monkeypatch)
    assert ours.keys() == expected.keys()
    for key, calls in expected.items():
        np.testing.assert_allclose(as_numpy(ours[key]), mean_squares(calls), 5e-3, err_msg=key)


def entry_of(weights):
    return Entry("m.weight", Weight((held(weights),)), weights.shape, mx.float32, True, FOUR_BITS)


@pytest.mark.parametrize(
    ("width", "tokens", "pooled", "gets_feedback"),
    [
        (64, [63], None, [False]),
        (320, [79], None, [False]),
        (320, [2100], None, [True]),
        (64, [500, 0, 20, 300], None, [True, False, False, True]),
        (320, [70, 0, 20, 900], 2, [True, False, False, True]),
        (320, [70, 70], 2, [False, False]),
    ],
)
def test_what_has_seen_too_little_is_only_fitted(width, tokens, pooled, gets_feedback):
    random = np.random.RandomState(0)
    edges = np.cumsum([999, *tokens])
    unseen, *rows = np.split(correlated(random, edges[-1], width), edges[:-1])
    weights = mx.array(random.randn(len(tokens), 16, width))
    inputs = Inputs([mx.array(x) for x in rows], pooled)
    rounded = round_matrix(entry_of(weights), inputs)
    assert (inputs.importance > 0).all()
    for n, expected in enumerate(gets_feedback):
        both = [x[n] for x in rounded], fit(weights[n], inputs.importance[n], FOUR_BITS, mx.float32)
        ours, fitted = (
            np.square((decoded(x, FOUR_BITS) - as_numpy(weights[n])) @ unseen.T).sum() for x in both
        )
        assert ours < 0.95 * fitted if expected else ours == fitted
        assert mx.array_equal(both[0][1], both[1][1]) != expected  # Only refining moves a scale.


@pytest.mark.parametrize(
    ("shape", "pooled"), [((40, 64), None), ((5, 8, 64), None), ((5, 8, 64), 2)]
)
def test_pieces_do_not_change_the_result(shape, pooled, monkeypatch):
    random = np.random.RandomState(0)
    entry = entry_of(mx.array(random.randn(*shape)))
    rows = [mx.array(correlated(random, 100, 64)) for _ in range(5 if len(shape) == 3 else 1)]
    whole = round_matrix(entry, Inputs(rows, pooled))
    monkeypatch.setattr(rounding, "_PIECE", 2 * 64 * 64 if len(shape) == 3 else 16 * 64)
    assert all(map(mx.array_equal, round_matrix(entry, Inputs(rows, pooled)), whole))


@pytest.mark.lengthy
def test_kernels_are_checked_on_a_few_tokens(tiny_folder, calibrate, monkeypatch):
    first_sizes = {}

    class Watched(Kernels):
        def run(self, operation, *arguments):
            first_sizes.setdefault(operation.name, arguments[0].shape[1])
            return operation.reference(*arguments)

    expected = open_tensors(calibrate(tiny_folder("llama"), "expected"))
    monkeypatch.setattr(native, "make_kernels", lambda: Watched(runner=print))
    assert_same_tensors(open_tensors(calibrate(tiny_folder("llama"))), expected)
    assert set(first_sizes.values()) == {16}


def stop_at(step):
    def progress(done, total):
        if done == step:
            raise KeyboardInterrupt

    return progress


@pytest.mark.lengthy
def test_an_interrupted_calibration_goes_on(tiny_folder, calibrate, tmp_path, monkeypatch):
    folder = tiny_folder("llama")
    expected, seen = calibrate(folder, "expected"), watch_calibration(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        calibrate(folder, progress=stop_at(1))
    assert seen and all("layers.0." in key for key in seen)
    scratch = tmp_path / "out.partial" / ".calibration"  # As if killed between a step's two files.
    shutil.copy(scratch / "v1-results-0.safetensors", scratch / "v1-results-1.safetensors")
    seen.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_after(patch, 5, KeyboardInterrupt)
        calibrate(folder)
    assert seen and not any("layers.0." in key for key in seen)
    seen.clear()
    out = calibrate(folder)
    assert not seen and names(out) == names(expected)
    assert_same_tensors(open_tensors(out), open_tensors(expected))


def test_another_text_starts_anew(tiny_folder, calibrate):
    with pytest.raises(KeyboardInterrupt):
        calibrate(tiny_folder("llama"), progress=stop_at(1))
    with pytest.warns(UserWarning, match="starts anew"), pytest.raises(KeyboardInterrupt):
        calibrate(tiny_folder("llama"), text=TEXT + "!", progress=stop_at(0))


@pytest.mark.lengthy
def test_mlx_lms_graph_is_run_only_once(qwen2_folder, calibrate, monkeypatch):
    expected = open_tensors(calibrate(qwen2_folder, "expected"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_after(patch, 5, KeyboardInterrupt)
        calibrate(qwen2_folder)
    monkeypatch.delattr(mlx_lm, "_trace")
    assert_same_tensors(open_tensors(calibrate(qwen2_folder)), expected)


@pytest.mark.parametrize("name", ["llama", "dense_text", "qwen2"])
@pytest.mark.lengthy
def test_memory_does_not_grow_with_the_number_of_layers(
    name, tmp_path, tiny_folder, qwen2_folder, calibrate
):
    source = qwen2_folder if name == "qwen2" else tiny_folder(name)
    config = read_config(source) | {"full_attention_interval": 1}
    stored = tiny.load_file(source / "model.safetensors")
    shapes = {key: x.shape for key, x in stored.items() if not key.startswith("mtp.")}
    last = f"layers.{config['num_hidden_layers'] - 1}."

    def peak(layers):
        deep = {key: shape for key, shape in shapes.items() if "layers." not in key} | {
            key.replace(last, f"layers.{n}."): shape
            for key, shape in shapes.items()
            for n in range(layers)
            if last in key
        }
        settings = config | {"num_hidden_layers": layers}
        folder = tiny.write(tmp_path / str(layers), settings, tiny.random_tensors(deep))
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        calibrate(folder, f"out{layers}")
        return mx.get_peak_memory() - before, (folder / "model.safetensors").stat().st_size

    (shallow, small), (deep, large) = peak(2), peak(10)
    assert deep - shallow < 0.25 * (large - small)


@pytest.mark.lengthy
def test_our_graph_needs_neither_mlx_lm_nor_torch(tiny_folder, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    script = (
        "import sys, mlx_qnext\n"
        "mlx_qnext.convert(*sys.argv[1:3], calibrate=sys.argv[3])\n"
        "assert not {'mlx_lm', 'transformers', 'torch'} & sys.modules.keys()"
    )
    paths = tiny_folder("dense"), tmp_path / "out", tmp_path / "text"
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.parametrize("text", ["", " \n" * 100, "Too short."])
def test_too_little_text_is_refused(text, tiny_folder, calibrate, tmp_path):
    with pytest.raises(qn.QNextError, match="needs at least 64"):
        calibrate(tiny_folder("dense"), text=text)
    assert names(tmp_path) == ["text"]


def test_a_long_text_is_sampled_from_end_to_end(tiny_folder):
    tokenizer = Tokenizer.from_folder(tiny_folder("dense"))
    windows = calibration.windows("a" * 50_000 + "b" * 50_000, tokenizer, tiny.CONFIGS["dense"])
    assert windows.size == calibration.MAX_TOKENS
    assert tokenizer.decode(windows[:, 0].tolist()) == "a" * 16 + "b" * 16


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        ("mlp.up_proj", r"layers\.0\.mlp\.up_proj.weight holds NaN"),
        ("post_attention_layernorm", r"inputs of .*layers\.0\.mlp\.gate_proj.*NaN"),
    ],
)
def test_damage_is_refused_by_name(damaged, message, tmp_path, calibrate):
    tensors = tiny.random_tensors(tiny.inventory("dense_text"))
    tensors[f"model.layers.0.{damaged}.weight"].flat[0] = np.nan
    folder = tiny.write(tmp_path / "in", tiny.CONFIGS["dense_text"], tensors)
    with pytest.raises(qn.QNextError, match=message):
        calibrate(folder)
    assert names(tmp_path) == ["in", "text"]


def test_a_tokenizer_of_another_model_is_refused(tiny_folder):
    tokenizer = Tokenizer.from_folder(tiny_folder("dense"))
    with pytest.raises(qn.QNextError, match="has only 9"):
        calibration.windows(TEXT, tokenizer, {"vocab_size": 9})


@pytest.mark.lengthy
def test_calibration_brings_demo_closer_on_another_text(demo, calibrate, tmp_path):
    turns = ["What is 23 + 45?", "My name is Ada.", "Repeat: the red cat", "What is my name?"]
    text = "".join(f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n" for turn in turns)
    windows = text_windows(demo.tokenizer, text + TEXT * 3, 128, 512)

    def divergence(folder):
        unpacked = qn.convert(folder, f"{folder}-unpacked", bits=None, dtype="float32")
        return measure_quality(qn.load(unpacked, speculate=False), windows, demo).kl

    sample = calibration.BUILT_IN_TEXT.read_text(encoding="utf-8")[:3000]
    plain = divergence(qn.convert("demo", tmp_path / "plain"))
    assert divergence(calibrate("demo", text=sample)) < 0.9 * plain
