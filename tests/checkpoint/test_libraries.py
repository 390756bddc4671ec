"""Checkpoints that the quantization libraries wrote, against their own dequantized weights."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.tensors import open_stored
from tests.support import assert_close, build, run, tiny
from tests.support.hub import files_of
from tests.support.paths import DATA
from tests.support.terminal import in_process

pytestmark = pytest.mark.filterwarnings("ignore:Dropped", "ignore:.*They are expanded")

WRITTEN = DATA / "quantized"
NAMES = sorted(folder.name for folder in WRITTEN.iterdir())
TOKENS = [list(range(0, 32, 3))]


def assert_right(folder, name):
    """Most libraries round their scales or their weights to 16 bits, and we widen FP8 to those."""
    is_exact = name.startswith("compressed-tensors") and not name.endswith("-fp8")
    expected = np.load(WRITTEN / name / "logits.npy")
    assert_close(run(build(folder), TOKENS)[0], expected, 1e-4 if is_exact else 2e-2)


def with_tokenizer(name, tmp_path):
    return shutil.copytree(WRITTEN / name, tiny.write(tmp_path / "in", {}, {}), dirs_exist_ok=True)


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_libraries_logits_and_stays_packed(name):
    assert_right(folder := WRITTEN / name, name)
    weights = open_checkpoint(read_config(folder), open_stored(folder)).weights
    is_expanded = any(word in name for word in ("-fp8", "act-order"))
    downs = [x for key, x in weights.items() if key.endswith("down_proj.weight")]
    assert {x.quant is None for x in downs} == {is_expanded}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thinned(11)
def test_its_conversion_gives_them_too(name, tmp_path):
    source = with_tokenizer(name, tmp_path)
    assert_right(qn.convert(source, tmp_path / "out", bits=None, dtype="float32"), name)


@pytest.mark.parametrize("name", [x for x in NAMES if "hybrid" in x or "0.21.0-int3" in x])
def test_it_streams_from_the_hub_and_a_dry_run_fetches_no_weights(name, tmp_path, mock_hub, capsys):
    mock_hub.publish("Some/Model", files_of(with_tokenizer(name, tmp_path)))
    assert not in_process(capsys, "convert", "Some/Model", tmp_path / "out", "--dry-run")[0]
    assert not mock_hub.downloads()
    options = {"bits": None, "dtype": "float32", "stream": True}
    assert_right(qn.convert("Some/Model", tmp_path / "out", **options), name)


@pytest.mark.parametrize("name", ["auto-round-0.16.1-int4", "modelopt-0.49.0-hybrid-mixed"])
def test_a_new_setting_is_refused_before_any_weight_is_downloaded(name, tmp_path, mock_hub):
    config = read_config(folder := with_tokenizer(name, tmp_path))
    config["quantization_config"]["shuffled"] = True
    (folder / "config.json").write_text(json.dumps(config))
    mock_hub.publish("Some/Model", files_of(folder))
    with pytest.raises(qn.QNextError, match="shuffled is True"):
        qn.load("Some/Model")
    assert not mock_hub.downloads()


def test_modelopts_scheme_may_be_only_in_its_own_file(tmp_path):
    name = next(x for x in NAMES if x.startswith("modelopt") and x.endswith("nvfp4"))
    config = read_config(folder := with_tokenizer(name, tmp_path))
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_right(folder, name)


def test_a_type_that_mlx_lacks_is_not_called_damage(tmp_path):
    mx.save_safetensors(str(path := tmp_path / "model.safetensors"), {"x": mx.zeros(8, mx.uint8)})
    data = path.read_bytes()
    header = data[8:-8].replace(b'"U8"', b'"F8_E5M2"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[-8:])
    with pytest.raises(qn.QNextError, match=r"of a type \(F8_E5M2\)"):
        open_stored(tmp_path)
