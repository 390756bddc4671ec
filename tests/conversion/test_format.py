"""What a conversion writes, with mlx-lm as the judge of the format."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint import tensors
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.conversion import writer
from tests.support import assert_close, open_tensors, relative_error, tiny
from tests.support.converted import assert_same_tensors, our_logits, their_logits


@pytest.mark.parametrize("name", tiny.CONFIGS | tiny.PLAIN_CONFIGS)
def test_unquantized_output_gives_transformers_logits_here_and_in_mlx_lm(
    tiny_folder, tmp_path, name
):
    out = qn.convert(tiny_folder(name), tmp_path / "out", bits=None)
    for logits in (our_logits(out), their_logits(out)):
        assert_close(logits, tiny.reference(name)["prefill"][:12])
    assert read_config(out)["model_type"] == tiny.ALL_CONFIGS[name]["model_type"].removesuffix(
        "_text"
    )


@pytest.mark.parametrize(
    ("name", "bits", "group_size"),
    [
        ("next", 2, 32),
        ("moe", 3, 64),
        ("moe", 4, 64),
        ("next_unusual", 5, 64),
        ("dense_text", 6, 128),
        ("dense", 8, 32),
        ("llama_biased", 4, 32),
        ("qwen3", 3, 64),
    ],
)
@pytest.mark.thinned(2)
def test_mlx_lm_loads_our_conversion_with_the_same_logits(
    tiny_folder, tmp_path, name, bits, group_size
):
    out = qn.convert(tiny_folder(name), tmp_path / "out", bits, group_size)
    assert_close(our_logits(out), their_logits(out))
    assert mlx_lm.load(out)[1].encode("Hi") == qn.load(out).tokenizer.encode("Hi")


def test_more_bits_lose_less(tiny_folder, tmp_path):
    expected = tiny.reference("dense")["prefill"][:12]
    outputs = (
        qn.convert(tiny_folder("dense"), tmp_path / str(bits), bits) for bits in (2, 4, 6, 8)
    )
    errors = [relative_error(our_logits(out), expected) for out in outputs]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.1


def mixed_widths(path, _):
    """Neighbours that we would merge get different widths, or none."""
    widths = {"in_proj_z": 6, "in_proj_ba": 8, "k_proj": 8, "up_proj": 6, "in_proj_a": 0, "gate": 0}
    bits = widths.get(path.rsplit(".", 1)[-1], 4)
    return {"bits": bits, "group_size": 32} if bits else False


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("next", {}),
        ("moe", {}),
        ("dense", {"quantize": False}),
        ("next", {"quant_predicate": mixed_widths}),
        ("moe", {"quant_predicate": mixed_widths}),
        ("dense", {"q_mode": "mxfp4"}),
        ("llama", {"quant_predicate": mixed_widths}),
        ("qwen3", {"q_mode": "mxfp4"}),
    ],
)
def test_we_load_mlx_lm_conversions(tiny_folder, tmp_path, name, options):
    mlx_lm.convert(str(tiny_folder(name)), str(tmp_path / "out"), **{"quantize": True} | options)
    assert_close(our_logits(tmp_path / "out"), their_logits(tmp_path / "out"))


def test_the_demo_converts_to_what_mlx_lm_makes_of_it(tmp_path):
    mlx_lm.convert(str(qn.checkpoint.hub.DEMO_FOLDER), str(tmp_path / "theirs"), quantize=True)
    ours = mx.load(str(qn.convert("demo", tmp_path / "ours") / "model.safetensors"))
    assert_same_tensors(ours, open_tensors(tmp_path / "theirs"))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_plain_model_converts_to_what_mlx_lm_makes_of_it(tiny_folder, tmp_path, name):
    mlx_lm.convert(str(tiny_folder(name)), str(tmp_path / "theirs"), quantize=True)
    ours = qn.convert(tiny_folder(name), tmp_path / "ours")
    assert_same_tensors(open_tensors(ours), open_tensors(tmp_path / "theirs"))


def test_the_mtp_head_and_the_tower_are_kept(tiny_folder, tmp_path):
    source = open_tensors(tiny_folder("moe"))
    out = qn.convert(tiny_folder("moe"), tmp_path / "out", bits=8)
    head, model = (mx.load(str(out / f"{name}.safetensors")) for name in ("mtp", "model"))
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == model.keys() and all(name.startswith("mtp.") for name in head)
    assert read_config(out)["mlx_qnext"] == {"format": 1, "mtp_norms": "zero_centred"}
    for name in (name for name in source if name.startswith("mtp.") and "norm" in name):
        assert mx.array_equal(head[name], source[name])
    up = (head[f"mtp.layers.0.mlp.switch_mlp.up_proj.{x}"] for x in ("weight", "scales", "biases"))
    fused = source["mtp.layers.0.mlp.experts.gate_up_proj"]
    assert_close(mx.dequantize(*up, bits=8, group_size=64), fused[:, 64:], 0.01)
    tower = {
        n.replace("model.visual", "vision_tower"): x for n, x in source.items() if "visual" in n
    }
    patches = "vision_tower.patch_embed.proj.weight"
    tower[patches] = tower[patches].transpose(0, 2, 3, 4, 1)
    assert_same_tensors({name: x for name, x in model.items() if "vision" in name}, tower)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("name", ["next", "moe"])
def test_converting_our_output_changes_nothing(tiny_folder, tmp_path, name, bits):
    once = qn.convert(tiny_folder(name), tmp_path / "once", bits)
    twice = qn.convert(once, tmp_path / "twice", bits)
    assert_same_tensors(open_tensors(twice), open_tensors(once))
    assert read_config(twice) == read_config(once)


def test_quantizing_twice_warns(tiny_folder, tmp_path):
    once = qn.convert(tiny_folder("dense"), tmp_path / "once", 8)
    with pytest.warns(UserWarning, match="second time"):
        twice = qn.convert(once, tmp_path / "twice", 4)
    assert_close(our_logits(twice), their_logits(twice))


@pytest.mark.parametrize("name", ["next", "moe"])
@pytest.mark.thinned(2)
def test_small_blocks_and_shards_give_the_same_tensors(tiny_folder, tmp_path, monkeypatch, name):
    whole = qn.convert(tiny_folder(name), tmp_path / "whole")
    monkeypatch.setattr(writer, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(writer, "BLOCK_ELEMENTS", 3000)  # Blocks that straddle experts.
    out = qn.convert(tiny_folder(name), tmp_path / "out")
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 3
    assert_same_tensors(open_tensors(out), open_tensors(whole))
    assert_close(our_logits(out), their_logits(out))


def test_a_weight_that_is_not_finite_is_refused(tiny_folder, tmp_path):
    tensors = tiny.random_tensors(tiny.inventory("dense"))
    tensors["model.language_model.layers.2.mlp.up_proj.weight"][3, 3] = float("nan")
    with pytest.raises(qn.QNextError, match=r"layers\.2\.mlp\.up_proj"):
        qn.convert(tiny.write(tmp_path / "in", tiny.CONFIGS["dense"], tensors), tmp_path / "out")


def test_a_source_that_could_not_be_loaded_is_refused(tiny_folder, tmp_path):
    source = shutil.copytree(tiny_folder("dense"), tmp_path / "in")
    (source / "tokenizer.json").unlink()
    with pytest.raises(qn.QNextError, match=r"tokenizer\.json"):
        qn.convert(source, tmp_path / "out")


@pytest.mark.parametrize("option", [{"bits": 7}, {"bits": "4"}, {"bits": 4.0}, {"group_size": 48}])
def test_a_bad_option_is_refused(tmp_path, option):
    with pytest.raises(qn.QNextError, match=next(iter(option))):
        qn.convert("demo", tmp_path / "out", **option)


def test_settings_that_mlx_lm_reads_otherwise_are_respelled_for_it(tmp_path):
    config = json.loads(json.dumps(tiny.CONFIGS["moe"]))
    config["text_config"]["norm_topk_prob"] = False
    config["text_config"]["rope_parameters"]["attention_factor"] = 1.5
    source = tiny.write(tmp_path / "in", config, tiny.random_tensors(tiny.inventory("moe")))
    out = qn.convert(source, tmp_path / "out", bits=None)
    assert_close(their_logits(out), our_logits(source))
    assert_close(our_logits(out), our_logits(source))


def test_no_read_is_larger_than_a_block(tiny_folder, tmp_path, monkeypatch):
    sizes, read = [], tensors._read_rows
    monkeypatch.setattr(tensors, "_read_rows", lambda *a: (x := read(*a), sizes.append(x.size))[0])
    monkeypatch.setattr(writer, "BLOCK_ELEMENTS", 8192)
    qn.convert(tiny_folder("moe"), tmp_path / "out")
    assert max(sizes) <= 8192
    assert sum(sizes) == sum(x.size for x in open_tensors(tiny_folder("moe")).values())


def test_a_folder_as_people_have_it(tiny_folder, tmp_path):
    (folder := tmp_path / "my model é").mkdir()
    for file in tiny_folder("dense").iterdir():
        (folder / file.name).symlink_to(file)
        (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(tiny.CONFIGS["dense"]), encoding="utf-8-sig")
    index = {"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    out = qn.convert(folder, tmp_path / "out put", bits=None)
    assert_close(our_logits(out), tiny.reference("dense")["prefill"][:12])
    assert not list(out.glob("._*")) and str(tmp_path) not in (out / "README.md").read_text()
