"""NVFP4's global scale, through every path that a matrix takes, against NumPy's dense weights."""

import json
import re
import zlib

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.cluster.shares import tensor_share
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.linear import Linear
from mlx_qnext.offload.expert_cache import ExpertCache
from mlx_qnext.offload.expert_files import ExpertFiles
from tests.support import as_numpy, assert_close, open_tensors, prefill_then_steps, run, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The result keeps NVFP4")

CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PIECES = prefill_then_steps(tiny.TOKENS[:8], 6)


def write_nvfp4(module, shape):
    """As ModelOpt stores a matrix: its tensors, and the values that they stand for."""
    random = np.random.RandomState(zlib.crc32(module.encode()))
    codes = random.randint(0, 16, shape)
    scales = random.randint(112, 127, (shape[0], shape[1] // 16))
    factor = np.float32(random.uniform(5e-4, 2e-3) / shape[1] ** 0.5)
    steps = (1 + (scales & 7) / 8) * 2.0 ** ((scales >> 3) - 7)
    values = (-1) ** (codes >> 3) * CODES[codes & 7] * steps.repeat(16, axis=1) * factor
    tensors = {
        f"{module}.weight": (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8),
        f"{module}.weight_scale": scales.astype(np.uint8),
        f"{module}.weight_scale_2": np.array(factor),
    }
    return tensors, values.astype(np.float32)


def write_pair(root, name, modules="proj|_qkvz?|_z|_ba|lm_head"):
    """A quantized checkpoint and its dense equivalent."""
    plain = tiny.tensors_of(name)
    for key in [key for key in plain if key.endswith("experts.down_proj")]:  # Unfuse the experts.
        stem = key.removesuffix("down_proj")
        gates, ups = np.split(plain.pop(f"{stem}gate_up_proj"), 2, axis=1)
        for matrix, stack in {"gate": gates, "up": ups, "down": plain.pop(key)}.items():
            plain |= {f"{stem}{n}.{matrix}_proj.weight": x.copy() for n, x in enumerate(stack)}
    quantized = dict(plain)
    for key, tensor in plain.items():
        if re.search(rf"({modules})\.weight$", key) and "visual" not in key:
            tensors, plain[key] = write_nvfp4(key.removesuffix(".weight"), tensor.shape)
            quantized |= tensors
    settings = tiny.ALL_CONFIGS[name]
    scheme = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    dense = tiny.write(root / "dense", settings, plain)
    return tiny.write(root / "nvfp4", settings | scheme, quantized), dense


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("nvfp4"), "next", "proj|_qkvz|_ba|tokens|lm_head")


@pytest.fixture(scope="module")
def expected(pair):
    return logits(pair[1])


@pytest.fixture(scope="module")
def converted(pair):
    with pytest.warns(UserWarning, match="mlx-vlm reads but mlx-lm does not"):
        return qn.convert(pair[0], pair[0].with_name("out"), mode="nvfp4", dtype="float32")


def logits(folder, dtype="float32", **options):
    return run(qn.load(folder, dtype=dtype, **options).model, PIECES)[0]


def weights_of(folder):
    return open_checkpoint(read_config(folder), open_stored(folder)).weights


def test_it_runs_packed(pair, expected):
    assert weights_of(pair[0])["layers.0.mlp.switch_mlp.up_proj.weight"].has_global_scale
    assert_close(logits(pair[0]), expected)


def test_a_conversion_keeps_every_code_and_scale(pair, converted, tmp_path):
    source, result = weights_of(pair[0]), weights_of(converted)
    for name in (name for name, weight in source.items() if weight.quant):
        assert all(map(mx.array_equal, source[name].arrays, result[name].arrays)), name
        assert result[name].has_global_scale
    again = open_tensors(qn.convert(converted, tmp_path / "again", mode="nvfp4"))
    assert all(mx.array_equal(again[name], x) for name, x in open_tensors(converted).items())


def test_another_width_applies_the_global_scale_first(pair, tmp_path):
    with pytest.warns(UserWarning, match="rounded a second time"):
        result = weights_of(qn.convert(pair[0], tmp_path / "out", bits=8))
    for name in ("layers.0.mlp.switch_mlp.up_proj.weight", "lm_head.weight"):
        assert_close(result[name].whole().dense(), weights_of(pair[1])[name].arrays[0], 1e-2)


def test_offloaded_experts_keep_their_global_scales(converted):
    checkpoint = open_checkpoint(read_config(converted), open_stored(converted))
    files = ExpertFiles(checkpoint.weights, mx.float32)
    cache = ExpertCache(files, files.least_bytes)
    cache.attach(builder := checkpoint.builder(Kernels(None), mx.float32))
    assert_close(run(checkpoint.architecture.build(builder), PIECES)[0], logits(converted))
    assert cache.traffic.misses


def test_ranks_share_a_matrix_by_rows_and_by_columns(pair):
    def share(folder):
        whole = open_checkpoint(read_config(folder), open_stored(folder))
        return tensor_share(whole, 1, 2).checkpoint.weights

    packed, dense = map(share, pair)
    for name in ("self_attn.q_proj", "self_attn.o_proj", "mlp.switch_mlp.down_proj"):
        name = f"layers.3.{name}.weight"
        assert_close(packed[name].whole().dense(), dense[name].arrays[0], 1e-6)


def test_float16_does_not_overflow_before_the_global_scale(pair):
    name = "layers.3.self_attn.o_proj.weight"
    x = mx.full((1, 128), 50, mx.float16)
    packed, dense = (weights_of(folder)[name] for folder in pair)
    assert not mx.isfinite(Linear(packed.arrays[:2], packed.quant)(x)).all()
    assert packed.whole()(x).dtype == mx.float16
    assert_close(packed.whole()(x), as_numpy(x) @ as_numpy(dense.arrays[0]).T, 2e-3)


def test_mlx_lms_global_scale_for_each_expert_is_read(pair, tmp_path):
    from mlx_lm.models.switch_layers import QuantizedSwitchLinear

    layer = QuantizedSwitchLinear(64, 64, 12, False, 16, 4, "nvfp4", global_scale=True)
    stem = "model.layers.0.mlp.switch_mlp.up_proj"
    tensors = open_tensors(folder := qn.convert(pair[1], tmp_path / "out", bits=None))
    tensors |= {f"{stem}.{name}": x for name, x in layer.parameters().items()}
    weight = open_checkpoint(read_config(folder), tensors).weights[f"{stem[6:]}.weight"]
    theirs = [
        mx.dequantize(words, scales, mode="nvfp4", global_scale=scale, dtype=mx.float32)
        for words, scales, scale in zip(layer.weight, layer.scales, layer.global_scale, strict=True)
    ]
    assert_close(weight.whole().dense(), mx.stack(theirs), 1e-6)
    assert_close(weight.rows(60, 130).dense(), mx.concatenate(theirs)[60:130], 1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["dense", "moe"])
def test_mlx_vlm_loads_the_conversion(name, tmp_path):
    from mlx_vlm.utils import load_model

    source, _ = write_pair(tmp_path, name)
    settings = read_config(source)
    settings["vision_config"]["model_type"] = settings["model_type"]  # As Qwen publishes them.
    settings["text_config"]["model_type"] = f"{settings['model_type']}_text"
    (source / "config.json").write_text(json.dumps(settings))
    folder = qn.convert(source, tmp_path / "out", mode="nvfp4", dtype="float32")
    theirs = load_model(folder).language_model(mx.array([tiny.TOKENS[:8]])).logits[0]
    assert_close(theirs, logits(folder), 1e-2)  # Its nvfp4 embeddings come out in bfloat16.
