"""Vision towers and MTP heads, wherever and however other converters store them."""

import json
import shutil

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.mtp import stored_mtp
from mlx_qnext.checkpoint.tensors import INDEX_FILE, open_stored, weight_names
from tests.support import assert_close, open_tensors, user, vision
from tests.support.paths import DATA

TOWER, PATCHES = "optiq_vision.safetensors", "vision_tower.patch_embed.proj.weight"


def pack(source, folder, files, indexed=(), **settings):
    """Another converter's folder: `source`'s small files, without our record, and `files`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = {key: x for key, x in read_config(source).items() if key != "mlx_qnext"}
    (folder / "config.json").write_text(json.dumps(config | settings))
    for name, tensors in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        mx.save_safetensors(str(folder / name), tensors)
    index = {key: name for name in ("model.safetensors", *indexed) for key in files[name]}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": index}))
    return folder


def split(folder, prefix):
    tensors = open_tensors(folder)
    part = {name: tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    return tensors, part


def head_of(folder):
    checkpoint = open_checkpoint(settings := read_config(folder), open_stored(folder))
    head = stored_mtp(checkpoint.parts, settings, checkpoint)
    return {name: weight.whole().dense() for name, weight in head.items()}


def assert_same_head(folder, expected):
    for name, tensor in head_of(folder).items():
        assert mx.allclose(tensor, expected[name], atol=1e-6), name


def shifted(head, which=lambda name, x: True):
    return {name: x + 1 if "norm" in name and which(name, x) else x for name, x in head.items()}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """`demo` in MLX's layout, with its head's norms zero-centred."""
    return qn.convert("demo", tmp_path_factory.mktemp("demo") / "out", bits=None, dtype="float32")


@pytest.mark.parametrize("gains", [False, True])
@pytest.mark.parametrize(
    ("file", "prefix", "settings"),
    [
        ("mtp.safetensors", "mtp.", {}),
        ("mtp.safetensors", "", {}),
        ("mtp.safetensors", "mtp.", {"mtp_file": "optiq/mtp.safetensors"}),
        ("optiq/mtp.safetensors", "mtp.", {"mtp_file": "optiq/mtp.safetensors"}),
        (
            "x/head.safetensors",
            "mtp.",
            {"mlx_lm_extra_tensors": {"mtp_file": "x/head.safetensors"}},
        ),
        ("model.safetensors", "language_model.mtp.", {}),
    ],
)
def test_a_head_is_found_and_its_norms_are_read_right(
    demo, tmp_path, file, prefix, settings, gains
):
    trunk, head = split(demo, "mtp.")
    head = {prefix + name[4:]: x for name, x in (shifted(head) if gains else head).items()}
    files = {"model.safetensors": trunk}
    files[file] = files.get(file, {}) | head
    assert_same_head(pack(demo, tmp_path / "in", files, **settings), head_of(DEMO_FOLDER))


def test_another_converters_head_drafts_before_and_after_our_conversion(demo, tmp_path):
    trunk, head = split(demo, "mtp.")
    head = {f"language_model.{name}": x for name, x in shifted(head).items()}
    folder = pack(demo, tmp_path / "in", {"model.safetensors": trunk | head})
    counts = []
    for each in (demo, folder, qn.convert(folder, tmp_path / "out", bits=None)):
        with qn.load(each, speculate=3) as engine:
            usage = engine.chat([user("Hello")], temperature=0, max_tokens=10).usage
        counts.append((usage.draft_tokens, usage.accepted_tokens))
    assert counts[0][1] > 0 and counts == counts[:1] * 3


@pytest.mark.parametrize("prefix", ["", "language_model."])
def test_a_head_in_its_own_file_replaces_the_one_in_the_shards(demo, tmp_path, prefix):
    trunk, head = split(demo, "mtp.")
    stale = {prefix + name: x * 0 for name, x in head.items()} | {"mtp.fc.scales": mx.ones(1)}
    files = {"model.safetensors": trunk | stale, "mtp.safetensors": head}
    assert_same_head(pack(demo, tmp_path / "in", files), head_of(DEMO_FOLDER))


# Zero-centred means of the order that oMLX reports for Qwen3.6-35B-A3B: the head's, the model's.
MEANS = {
    "pre_fc_norm_embedding": (-0.73, None),
    "pre_fc_norm_hidden": (-0.51, None),
    "input_layernorm": (0.04, -0.15),
    "post_attention_layernorm": (0.87, 0.31),
    "q_norm": (0.75, 0.4),
    "k_norm": (0.75, 0.4),
    "norm": (1.9, 1.6),
}
CONVERTERS = {
    "none": lambda name, x: False,
    "all": lambda name, x: True,
    "the low ones": lambda name, x: x.mean() < 0.5,
    "the last": lambda name, x: name == "mtp.norm.weight",
    "the layer's": lambda name, x: ".layers." in name,
}


@pytest.mark.parametrize("shifts", CONVERTERS)
def test_a_head_whose_converter_shifted_only_some_norms(demo, tmp_path, shifts):
    trunk, head = split(demo, "mtp.")
    for tensors, column in ((head, 0), (trunk, 1)):
        for name, x in tensors.items():
            if (kind := name.split(".")[-2]) in MEANS and "linear_attn" not in name:
                tensors[name] = x - x.mean() + MEANS[kind][column] + column
    files = {"model.safetensors": trunk, "mtp.safetensors": shifted(head, CONVERTERS[shifts])}
    expected = {name[4:]: x for name, x in shifted(head).items()}
    assert_same_head(pack(demo, tmp_path / "in", files), expected)


def test_a_head_that_does_not_match_stops_neither_loading_nor_conversion(demo, tmp_path):
    trunk, head = split(demo, "mtp.")
    files = {"model.safetensors": trunk, "optiq/mtp.safetensors": head | {"mtp.x": mx.ones(1)}}
    folder = pack(demo, tmp_path / "in", files)
    assert "does not match" in qn.load(folder).speculator.no_head
    with pytest.warns(UserWarning, match="The MTP head is left out"):
        assert not split(qn.convert(folder, tmp_path / "out", bits=None), "mtp.")[1]


def test_fused_experts_may_be_quantized(demo, tmp_path):
    head = split(DEMO_FOLDER, "mtp.")[1]
    name = next(name for name in head if name.endswith("experts.gate_up_proj"))
    parts = mx.quantize(head.pop(name))
    head |= zip((f"{name}.{x}" for x in ("weight", "scales", "biases")), parts, strict=True)
    files = {"model.safetensors": split(demo, "mtp.")[0], "mtp.safetensors": head}
    up = head_of(pack(demo, tmp_path / "in", files))["layers.0.mlp.switch_mlp.up_proj.weight"]
    assert mx.array_equal(up, mx.split(mx.dequantize(*parts), 2, axis=1)[1])


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    return qn.convert(vision.write(root / "original"), root / "out", bits=None)


@pytest.mark.parametrize(
    ("file", "is_indexed", "named", "torch_order"),
    [
        (f"optiq/{TOWER}", True, f"optiq/{TOWER}", False),
        (TOWER, True, TOWER, False),
        (TOWER, False, TOWER, True),
        (TOWER, False, f"optiq/{TOWER}", False),
    ],
)
def test_optiqs_tower_is_found_and_converted(
    seeing, tmp_path, file, is_indexed, named, torch_order
):
    rest, tower = split(seeing, "vision_tower.")
    stored = tower | ({PATCHES: mx.moveaxis(tower[PATCHES], -1, 1)} if torch_order else {})
    files, indexed = {"model.safetensors": rest, file: stored}, [file] * is_indexed
    folder = pack(seeing, tmp_path / "in", files, indexed, optiq_vision={"sidecar": named})
    out = qn.convert(folder, tmp_path / "out", bits=None)
    found = split(out, "vision_tower.")[1]
    assert found.keys() == tower.keys() and "optiq_vision" not in read_config(out)
    assert all(mx.array_equal(found[name], x) for name, x in tower.items())


@pytest.mark.parametrize("way", ["folder", "download", "stream"])
def test_what_optiq_itself_wrote_keeps_its_head_and_tower(tiny_folder, tmp_path, mock_hub, way):
    original, source = tiny_folder("dense"), tmp_path / "in"
    shutil.copytree(original, source)
    shutil.copytree(DATA / "optiq", source, dirs_exist_ok=True)
    files = {str(x.relative_to(source)): x.read_bytes() for x in source.rglob("*") if x.is_file()}
    mock_hub.publish("Some/OptiQ", files)
    model = source if way == "folder" else "Some/OptiQ"
    out = qn.convert(model, tmp_path / "out", stream=way == "stream")
    expected = head_of(original)
    for name, tensor in head_of(out).items():
        assert_close(tensor, expected[name], 1e-6 if "norm" in name else 0.15)
    ours, theirs = (open_checkpoint(read_config(x), open_stored(x)) for x in (original, out))
    for name, tensor in ours.parts.vision.items():
        assert_close(theirs.parts.vision[name].array, tensor.array, 1e-2)


@pytest.mark.lengthy
def test_a_model_sees_through_optiqs_tower(seeing, tmp_path):
    rest, tower = split(seeing, "vision_tower.")
    tower[PATCHES] = mx.moveaxis(tower[PATCHES], -1, 1)
    files = {"model.safetensors": rest, f"optiq/{TOWER}": tower}
    content = [{"type": "image", "image": vision.picture(16, 16)}]
    replies = [
        qn.load(x, speculate=False).chat(
            [{"role": "user", "content": content}], temperature=0, max_tokens=3
        )
        for x in (seeing, pack(seeing, tmp_path / "in", files, [f"optiq/{TOWER}"]))
    ]
    assert replies[0].tokens == replies[1].tokens


@pytest.mark.parametrize(
    ("indexed", "present", "expected"),
    [
        ("model model_mtp", "model_mtp", "model model_mtp"),
        ("model model_mtp", "model", "model"),
        ("model model2", "model2", "model model2"),
        ("old optiq/optiq_vision", "model optiq_vision", "model optiq_vision"),
        ("../model", "model ../model", "model"),
        ("", "model mtp optiq/mtp other", "model mtp"),
    ],
)
def test_the_files_that_a_model_needs(tmp_path, indexed, present, expected):
    def files(names):
        return [f"{name}.safetensors" for name in names.split()]

    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": dict(enumerate(files(indexed)))}))
    assert weight_names(tmp_path, files(present)) == files(expected)
