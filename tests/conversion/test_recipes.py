"""Recipes: the widths and types that a conversion chooses, and the options that it refuses."""

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from tests.support import assert_close, open_tensors, tiny
from tests.support.converted import assert_same_tensors, our_logits, their_logits
from tests.support.terminal import cli


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("moe", {"mode": "mxfp4"}),
        ("next", {"mode": "nvfp4"}),
        ("dense", {"mode": "mxfp8"}),
        ("dense_text", {"recipe": "mixed_3_6"}),
        ("next", {"recipe": "mixed_4_8", "group_size": 32}),
        ("moe", {"dtype": "float16"}),
        ("next", {"calibrate": "text"}),
        ("llama", {"recipe": "mixed_3_6"}),
        ("qwen3", {"calibrate": "text"}),
    ],
)
@pytest.mark.thinned(6)
def test_every_kind_of_output_loads_in_mlx_lm(tiny_folder, tmp_path, name, options):
    if "calibrate" in options:
        (tmp_path / "text").write_text("A quick brown fox jumps over the lazy dog. " * 4)
        options = {"calibrate": tmp_path / "text"}
    out = qn.convert(tiny_folder(name), tmp_path / "out", **options)
    assert_close(our_logits(out), their_logits(out))
    original, unpacked = (
        open_tensors(qn.convert(folder, tmp_path / f"plain{n}", bits=None))
        for n, folder in enumerate((tiny_folder(name), out))
    )
    errors = [mx.linalg.norm(unpacked[key] - x) / mx.linalg.norm(x) for key, x in original.items()]
    assert 0.005 < max(errors) < 0.3
    assert qn.load(out).model.dtype == (mx.float16 if "dtype" in options else mx.float32)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_what_is_written_is_what_mlx_quantizes(tiny_folder, tmp_path, mode):
    source = open_tensors(tiny_folder("moe"))
    fused = source["model.language_model.layers.2.mlp.experts.gate_up_proj"]
    out = open_tensors(qn.convert(tiny_folder("moe"), tmp_path / "out", mode=mode))
    for suffix, part in zip(
        ("weight", "scales", "biases"), mx.quantize(fused[:, 64:], mode=mode), strict=False
    ):
        assert mx.array_equal(
            out[f"language_model.model.layers.2.mlp.switch_mlp.up_proj.{suffix}"], part
        )


def test_a_mixed_recipe_spends_its_bits_outside_the_experts(tiny_folder, tmp_path):
    table = read_config(qn.convert(tiny_folder("next"), tmp_path / "o", recipe="mixed_3_6"))[
        "quantization"
    ]
    widths = {name: entry["bits"] for name, entry in table.items() if isinstance(entry, dict)}
    assert (table["bits"], widths["lm_head"], widths["model.layers.0.mlp.gate"]) == (3, 6, 8)
    assert not any("switch_mlp" in name or "embed" in name for name in widths)


def test_the_same_width_is_never_rounded_again(tiny_folder, tmp_path, recwarn):
    for group in (32, 128):
        once = qn.convert(tiny_folder("dense"), tmp_path / f"once{group}", 4, group)
        twice = open_tensors(out := qn.convert(once, tmp_path / f"twice{group}"))
        name = "language_model.model.layers.0.mlp.down_proj"
        assert mx.array_equal(twice[f"{name}.weight"], open_tensors(once)[f"{name}.weight"])
        assert_close(our_logits(out), their_logits(out))
    assert_close(our_logits(tmp_path / "twice32"), our_logits(tmp_path / "once32"))
    assert not recwarn


@pytest.mark.parametrize("name", ["moe", "llama"])
def test_fit_takes_the_best_recipe_that_really_loads(tiny_folder, tmp_path, name):
    def least_memory(bits):
        memory = qn.load(qn.convert(tiny_folder(name), tmp_path / f"{bits}", bits)).memory
        return memory.budget - memory.free(512, 512)

    low, high = least_memory(3), least_memory(4)
    out = qn.convert(tiny_folder(name), tmp_path / "fit", fit=(low + high) / 2)
    assert read_config(out)["quantization"]["bits"] == 3
    assert qn.load(out, memory=(low + high) / 2).context_limit == 512
    with pytest.raises(qn.QNextError, match="Even at 2 bits"):
        qn.convert(tiny_folder(name), tmp_path / "no", fit="1MB")


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "fp4"},
        {"mode": "mxfp4", "bits": 8},
        {"mode": "nvfp4", "group_size": 32},
        {"recipe": "mixed_6_3"},
        {"recipe": "best"},
        {"fit": "48"},
        {"fit": "48GB", "bits": 8},
        {"dtype": "int8"},
        {"calibrate": True, "mode": "mxfp4"},
        {"calibrate": "nowhere.txt"},
    ],
)
def test_options_that_cannot_be_met_are_refused(tmp_path, options):
    with pytest.raises(qn.QNextError):
        qn.convert("demo", tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_float16_refuses_what_it_cannot_hold(tmp_path):
    weights = tiny.random_tensors(tiny.inventory("dense"))
    weights["model.language_model.layers.2.mlp.up_proj.weight"][3, 3] = -1e6
    with pytest.raises(qn.QNextError, match=r"up_proj.*too large for float16"):
        source = tiny.write(tmp_path / "in", tiny.CONFIGS["dense"], weights)
        qn.convert(source, tmp_path / "out", dtype="float16")
    assert [file.name for file in tmp_path.iterdir()] == ["in"]


def test_a_dry_run_gives_the_size_and_writes_nothing(tmp_path):
    code, out, _ = cli("convert", "demo", tmp_path / "out", "--recipe", "mixed_3_6", "--dry-run")
    assert code == 0 and not list(tmp_path.iterdir())
    real = qn.convert("demo", tmp_path / "out", recipe="mixed_3_6")
    size = sum(tensor.nbytes for tensor in open_tensors(real).values())
    assert f"size {size / 1e6:.1f} MB" in " ".join(out.split()) and "disk needed" in out


def test_a_quantized_source_is_neither_inflated_nor_called_calibrated(tmp_path):
    once = qn.convert("demo", tmp_path / "once")
    fitted = qn.convert(once, tmp_path / "fit", fit="48GB")
    assert_same_tensors(open_tensors(fitted), open_tensors(once))
    assert_close(our_logits(fitted), their_logits(fitted))
    with pytest.raises(qn.QNextError, match="nothing to fit"):
        qn.convert(once, tmp_path / "again", calibrate=True)
