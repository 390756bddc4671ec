"""Flash-Next's releases convert to what mlx-vlm reads, and other converters' packs load."""

import json
import re
import shutil

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.mtp import separate_mtp, stored_mtp
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.conversion import writer
from tests.support import assert_close, open_tensors, tiny
from tests.support.converted import TOKENS, assert_same_tensors, our_logits
from tests.support.hub import sharded_files

TABLE = "layers.1.ple.ple_embedding.ngram_embedding"
OFFSET = re.compile(r"(hc_norm|[qk]_(layer)?norm|\.norm_\w+|pre_fc_norm_\w+)\.weight$")
EXPECTED = tiny.reference("flash_next")["prefill"][:12]


def repacked(source, folder, tensors, side=None, text=None, **settings):
    """`source`'s config and tokenizer with other weights. `side` has those of separate files."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = read_config(source) | settings
    config["text_config"] |= text or {}
    (folder / "config.json").write_text(json.dumps(config))
    for file, held in ({"model.safetensors": tensors} | (side or {})).items():
        mx.save_safetensors(str(folder / file), held, {"format": "mlx"})
    return folder


def mlx_pack(original):
    """The original's tensors under MLX's names, as mlx-vlm and oMLX write them."""
    pack = {}
    for name, x in open_tensors(original).items():
        name = name.replace("model.language_model.", "language_model.model.")
        if "visual" not in name:
            pack[name] = x.swapaxes(1, 2) if "conv1d" in name else x
    return pack


def plus_one(pack, but="-"):
    return {n: x + 1 if OFFSET.search(n) and but not in n else x for n, x in pack.items()}


def taken(pack, part):
    return {name: pack.pop(name) for name in list(pack) if part in name}


def whole_table(shards):
    return mx.concatenate([shards[x] for x in sorted(shards, key=lambda x: (len(x), x))])


def mlx_vlm_pack(original, folder):
    pack = {name.replace("shard_", "shards."): x for name, x in mlx_pack(original).items()}
    head = {name.removeprefix("mtp."): x for name, x in taken(pack, "mtp.").items()}
    repacked(original, folder.with_name("head"), head, model_type="qwen4_exp_mtp")
    return repacked(original, folder, pack)


def omlx_pack(original, folder):
    """One that was made from the FP8 release keeps the table's scale apart."""
    pack = {n: x * 4 if TABLE in n else x for n, x in mlx_pack(original).items()}
    pack = {re.sub("^mtp", "language_model.mtp", name): x for name, x in pack.items()}
    pack[f"language_model.model.{TABLE}.weight_scale"] = mx.array([0.25], mx.bfloat16)
    return repacked(original, folder, pack)


def mtplx_pack(original, folder):
    pack = plus_one(mlx_pack(original), but="pre_fc_")
    pack = {name.replace("ple.conv1d.weight", "ple.conv_weight"): x for name, x in pack.items()}
    side = {"ngram-table.safetensors": {"ngram.weight": whole_table(taken(pack, TABLE))}}
    side["mtp.safetensors"] = taken(pack, "mtp.")
    return repacked(original, folder, pack, side, {"ngram_sidecar": True})


def pack_of_gains(original, folder):
    """Its converter has copied our record, which no longer holds."""
    record = {"format": 1, "norms": "zero_centred"}
    return repacked(original, folder, plus_one(mlx_pack(original)), mlx_qnext=record)


def gains(folder, head=None):
    """Every norm of the model and of its MTP head, as they would run."""
    model = open_checkpoint(settings := read_config(folder), open_stored(folder))
    mtp = separate_mtp(head, model) if head else stored_mtp(model.parts, settings, model)
    every = model.weights | {f"mtp.{name}": x for name, x in mtp.items()}
    return {name: x.arrays[0] for name, x in every.items() if OFFSET.search(name)}


def assert_is_the_original(folder, original, head=None):
    assert_close(our_logits(folder), EXPECTED)
    found = gains(folder, head)
    offsets = {n: x for n, x in open_tensors(original).items() if OFFSET.search(n)}
    assert len(found) == len(offsets) > 20
    for name, offset in offsets.items():
        assert_close(found[name.removeprefix("model.language_model.")], offset + 1)


@pytest.mark.parametrize("name", tiny.QWEN4_CONFIGS)
def test_unquantized_output_gives_transformers_logits(tiny_folder, tmp_path, name):
    out = qn.convert(tiny_folder(name), tmp_path / "out", bits=None)
    assert_close(our_logits(out), tiny.reference(name)["prefill"][:12])


@pytest.mark.parametrize("write", [mlx_vlm_pack, omlx_pack, mtplx_pack, pack_of_gains])
@pytest.mark.thinned(2)
def test_a_pack_loads_with_its_head_and_converts(tiny_folder, tmp_path, write):
    pack = write(original := tiny_folder("flash_next"), tmp_path / "pack")
    head = tmp_path / "head" if write is mlx_vlm_pack else None
    assert_is_the_original(pack, original, head)
    assert_is_the_original(qn.convert(pack, tmp_path / "out", bits=None), original, head)


@pytest.mark.parametrize("shifts", [(0.5,) * 4, (0, 0, 0, 1), (2,) * 4])
def test_norms_in_doubt_are_refused(tiny_folder, tmp_path, shifts):
    pack = mlx_pack(original := tiny_folder("flash_next"))
    for n, shift in enumerate(shifts):
        pack[f"language_model.model.layers.{n}.attn_hyper_connection.hc_norm.weight"] += shift
    folder = repacked(original, tmp_path / "pack", pack)
    for use in (qn.load, lambda folder: qn.convert(folder, tmp_path / "out")):
        with pytest.raises(qn.QNextError, match="gains or as offsets"):
            use(folder)
    assert not (tmp_path / "out").exists()


def fp8_release(original, folder):
    """-> the FP8 release's layout, and a checkpoint of the values that it stands for."""
    stored, values = open_tensors(original), open_tensors(original)
    stored[f"model.language_model.{TABLE}.weight_scale"] = mx.array([2**-8], mx.bfloat16)

    def rounded(x):
        return (codes := mx.to_fp8(x * 2**8)), mx.from_fp8(codes, mx.float32) * 2**-8

    for name in list(values):
        if TABLE in name:
            stored[name], values[name] = rounded(values[name])
        elif ".experts." in name:
            codes, values[name] = rounded(stored.pop(name))
            stem, _, fused = name.rpartition(".")
            kinds = fused.removesuffix("_proj").split("_")
            for n, expert in enumerate(codes):
                for kind, matrix in zip(kinds, mx.split(expert, len(kinds)), strict=True):
                    stored[f"{stem}.{n}.{kind}_proj.weight"] = matrix
                    stored[f"{stem}.{n}.{kind}_proj.weight_scale_inv"] = mx.array([[2**-8]])
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    release = repacked(original, folder / "fp8", stored, quantization_config=scheme)
    return release, repacked(original, folder / "values", values)


def test_the_fp8_release_loads_and_converts_as_its_values_do(tiny_folder, tmp_path):
    release, values = fp8_release(tiny_folder("flash_next"), tmp_path)
    assert_close(our_logits(release), our_logits(values))
    outputs = (qn.convert(x, x.with_suffix(".out"), dtype="float32") for x in (release, values))
    assert_same_tensors(*map(open_tensors, outputs))


def test_a_quantized_table_keeps_its_levels_in_other_shards(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BLOCK_ELEMENTS", 1000)
    pack, stem = mlx_pack(original := tiny_folder("flash_next")), f"language_model.model.{TABLE}"
    pack = {name: x for name, x in pack.items() if "mtp." not in name}
    parts = mx.quantize(whole_table(taken(pack, TABLE)), group_size=32)
    for suffix, part in zip(("weight", "scales", "biases"), parts, strict=True):
        pack |= {f"{stem}.shard_{n}.{suffix}": x for n, x in enumerate(mx.split(part, 3))}
    pack[f"{stem}.weight_scale"] = mx.array([0.5])
    source = repacked(original, tmp_path / "pack", pack, text={"split_ngram_parts": 5})
    written = open_tensors(qn.convert(source, tmp_path / "out"))
    for suffix, part in zip(("weight", "scales", "biases"), parts, strict=True):
        shards = [written[f"{stem}.shards.{n}.{suffix}"] for n in range(5)]
        assert list(map(len, shards)) == [87, 87, 86, 86, 86]
        assert mx.array_equal(mx.concatenate(shards), part if suffix == "weight" else part / 2)


def test_a_release_is_streamed_and_a_pack_is_not(tiny_folder, mock_hub, tmp_path):
    original = tiny_folder("flash_next")
    mock_hub.publish("Some/Pack", sharded_files(omlx_pack(original, tmp_path / "a"), 3, tmp_path))
    with pytest.raises(qn.QNextError, match="how its norms are stored"):
        qn.convert("Some/Pack", tmp_path / "pack", stream=True)
    assert not mock_hub.downloads()
    release, _ = fp8_release(original, tmp_path)
    mock_hub.publish("Some/Qwen", sharded_files(release, 4, tmp_path))
    out = qn.convert("Some/Qwen", tmp_path / "out", stream=True)
    assert len(mock_hub.downloads()) == 4
    assert_same_tensors(open_tensors(out), open_tensors(qn.convert(release, tmp_path / "whole")))


def test_calibration_is_refused(tiny_folder, tmp_path):
    with pytest.raises(qn.QNextError, match="calibrate does not work with several residual"):
        qn.convert(tiny_folder("qwen4"), tmp_path / "out", calibrate=True)


def mlx_vlm_logits(folder):
    from mlx_vlm.utils import load_model

    model = load_model(folder).language_model
    return model(mx.array([TOKENS]), cache=model.make_cache()).logits[0]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flash_next", {}),
        ("flash_next", {"recipe": "mixed_3_6", "group_size": 32}),
        ("qwen4_moe", {"bits": 8}),
        ("qwen4", {"bits": None}),
    ],
)
def test_mlx_vlm_loads_our_conversion_with_the_same_logits(tiny_folder, tmp_path, name, options):
    out = qn.convert(tiny_folder(name), tmp_path / "out", **options)
    assert_close(our_logits(out), mlx_vlm_logits(out))


@pytest.mark.oracle
def test_we_load_mlx_vlms_conversion_and_its_head(tiny_folder, tmp_path):
    from mlx_vlm.quant_utils import quantize_model
    from mlx_vlm.speculative.drafters.qwen4_exp_mtp.split import split_qwen4_exp_mtp
    from mlx_vlm.utils import load_model, save_weights

    original = tiny_folder("flash_next")
    named = {"model_type": "qwen4_exp_text"}
    source = repacked(original, tmp_path / "source", open_tensors(original), text=named)
    model = load_model(source)
    model, settings = quantize_model(
        model, read_config(source), 64, 4, "affine", model.quant_predicate
    )
    pack = repacked(original, tmp_path / "pack", {}, **settings)
    save_weights(pack, model)
    assert f"language_model.model.{TABLE}.shards.0.scales" in open_tensors(pack)
    assert_close(our_logits(pack), mlx_vlm_logits(pack))
    split_qwen4_exp_mtp(str(source), str(tmp_path / "head"))
    assert_same_tensors(gains(pack, tmp_path / "head"), gains(original))
