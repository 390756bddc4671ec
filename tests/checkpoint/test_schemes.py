"""Each quantization scheme against NumPy writers that share no code with its decoder.

A writer takes a module's name and shape, and gives its stored tensors and what they stand for.
"""

import re
import warnings
import zlib
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.schemes import decode_scheme, packing
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.tensors import open_stored
from tests.support import as_numpy, assert_close, open_tensors, run, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*They are expanded")


def random_for(module):
    return np.random.RandomState(zlib.crc32(module.encode()))


def bfloat16(values):
    bits = values.astype(np.float32, order="C").view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def write_fp8(module, shape, block=(None, None), suffix="_scale", grid=None, half=False):
    random, (*experts, height, width) = random_for(module), shape
    codes = random.randint(0, 127, shape) + 128 * random.randint(0, 2, shape)
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    sizes = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
    down, across = (
        np.arange(height) // (block[0] or height),
        np.arange(width) // (block[1] or width),
    )
    scales = bfloat16(random.uniform(5e-4, 2e-3, (*experts, down[-1] + 1, across[-1] + 1)))
    values = (-1) ** (codes >> 7) * sizes * scales[..., down, :][..., across]
    stored = mx.array(scales if grid is None else scales.reshape(grid))
    name = module if experts else f"{module}.weight"
    scales = stored.astype(mx.bfloat16) if half else stored
    return {name: codes.astype(np.uint8), name + suffix: scales}, bfloat16(values)


def integers(module, shape, bits, group, symmetric, permuted=False):
    """Levels [out, in], scales and zero points [out, groups], each column's group, and values."""
    random, groups = random_for(module), np.arange(shape[1]) // (group or shape[1])
    grid = (shape[0], groups[-1] + 1)
    groups = random.permutation(groups) if permuted else groups
    levels = random.randint(0, 2**bits, shape)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else random.randint(0, 2**bits, grid)
    # Three significant bits, so that float16 holds every product exactly.
    scales = (random.randint(4, 8, grid) * 2.0 ** (-bits - 4)).astype(np.float16)
    values = (levels - zeros[:, groups]) * scales[:, groups].astype(np.float64)
    return levels, scales, zeros, groups.astype(np.int32), values.astype(np.float32, order="C")


def pack(fields, bits, order=None, padded=False):
    """Along the last axis, low bits first. A negative field borrows from the next."""
    if 32 % bits and not padded:
        stream = (fields[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
        return pack(stream, 1)
    per_word = 32 // bits
    fields = np.pad(fields.astype(np.int64), [(0, 0), (0, -fields.shape[1] % per_word)])
    fields = fields.reshape(len(fields), -1, per_word)[..., order or slice(None)]
    words = (fields * 2 ** (bits * np.arange(per_word))).sum(-1) % 2**32
    return words.astype(np.uint32).view(np.int32)


def write_gptq(module, shape, bits=4, group=32, symmetric=False, less=1, permuted=False):
    levels, scales, zeros, groups, values = integers(
        module, shape, bits, group, symmetric, permuted
    )
    parts = {
        "qweight": pack(levels, bits).T,
        "qzeros": pack(zeros.T - less, bits),
        "scales": scales.T,
        "g_idx": groups,
    }
    return {f"{module}.{part}": x for part, x in parts.items()}, values


def write_awq(module, shape, group=32):
    levels, scales, zeros, _, values = integers(module, shape, 4, group, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": pack(levels.T, 4, order), "qzeros": pack(zeros.T, 4, order)}
    return {f"{module}.{part}": x for part, x in (parts | {"scales": scales.T}).items()}, values


def write_packed(
    module, shape, bits=4, group=32, symmetric=True, permuted=False, old=False, padded=False
):
    levels, scales, zeros, groups, values = integers(
        module, shape, bits, group, symmetric, permuted
    )
    parts = {"packed": pack(levels, bits, padded=padded), "scale": scales, "shape": np.array(shape)}
    if old:
        parts["zero_point"] = (zeros - 2 ** (bits - 1)).astype(np.int8)
    elif not symmetric:
        parts["zero_point"] = pack(zeros.T, bits, padded=padded).T
    if permuted:
        parts["g_idx"] = groups
    return {f"{module}.weight_{part}": x for part, x in parts.items()}, values


def write_bytes(module, shape, bits=8, group=None, symmetric=True):
    levels, scales, zeros, _, values = integers(module, shape, bits, group, symmetric)
    signed = [(x - 2 ** (bits - 1)).astype(np.int8) for x in (levels, zeros)]
    parts = {"": signed[0], "_scale": scales} | ({} if symmetric else {"_zero_point": signed[1]})
    return {f"{module}.weight{part}": x for part, x in parts.items()}, values


def round_config(**settings):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 32} | settings


def modelopt_config(**settings):
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"} | settings


def fp8_config(**settings):
    return {"quant_method": "fp8"} | settings


def gptq_config(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32} | settings


def awq_config(**settings):
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"} | settings


def compressed(layout, weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}}


def float_config(strategy, **weights):
    return compressed("float-quantized", {"type": "float", "strategy": strategy} | weights)


def packed_config(**weights):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    return compressed("pack-quantized", usual | weights)


def case(config, write, group=None, **options):
    """`group` is the size of MLX's groups, or None for a dense result."""
    return config, partial(write, **options), group


def sized(config, write, size, group, **options):
    return config, partial(write, group=size, **options), group


BLOCKS = {"block": (48, 40), "suffix": "_scale_inv"}
CASES = {
    "fp8 blocks": case(fp8_config(weight_block_size=[48, 40]), write_fp8, **BLOCKS),
    "fp8 bf16 scales": case(fp8_config(weight_block_size=[48, 40]), write_fp8, half=True, **BLOCKS),
    "fp8 tensor": case(fp8_config(), write_fp8, grid=()),
    "fp8 channel": case(fp8_config(), write_fp8, block=(1, None), grid=-1),
    "float tensor": case(float_config("tensor"), write_fp8, grid=1),
    "float channel": case(float_config("channel"), write_fp8, block=(1, None), half=True),
    "float blocks": case(
        float_config("block", block_structure=[16, 96]), write_fp8, block=(16, 96)
    ),
    "gptq": case(gptq_config(), write_gptq, 32),
    "gptq symmetric": sized(gptq_config(group_size=128), write_gptq, 128, 128, symmetric=True),
    "gptq middle stored": case(gptq_config(sym=True), write_gptq, 32, symmetric=True, less=0),
    "gptq not symmetric after all": case(gptq_config(sym=True), write_gptq, 32),
    "gptq v2": case(gptq_config(checkpoint_format="gptq_v2"), write_gptq, 32, less=0),
    "gptq 2 bits": case(gptq_config(bits=2), write_gptq, 32, bits=2),
    "gptq 8 bits": case(gptq_config(bits=8), write_gptq, 32, bits=8),
    "gptq channel": sized(gptq_config(group_size=-1, desc_act=True), write_gptq, None, 128),
    "gptq short last group": sized(gptq_config(group_size=256), write_gptq, 256, 128),
    "gptq small groups": sized(gptq_config(group_size=16), write_gptq, 16, None),
    "gptq act-order": case(gptq_config(desc_act=True), write_gptq, permuted=True),
    "gptq act-order unused": case(gptq_config(desc_act=True), write_gptq, 32),
    "gptq override": sized(
        gptq_config(dynamic={"+:x": {"bits": 8, "group_size": 64}}), write_gptq, 64, 64, bits=8
    ),
    "awq": case(awq_config(), write_awq, 32),
    "awq groups of 96": sized(awq_config(group_size=96), write_awq, 96, 32),
    "awq groups of 48": sized(awq_config(group_size=48), write_awq, 48, None),
    "packed": case(packed_config(), write_packed, 32),
    "packed zeros": case(packed_config(symmetric=False), write_packed, 32, symmetric=False),
    "packed byte zeros": case(
        packed_config(symmetric=False), write_packed, 32, symmetric=False, old=True
    ),
    "packed trivial zeros": case(packed_config(), write_packed, 32, old=True),
    "packed 8 bits": sized(
        packed_config(num_bits=8, strategy="channel", symmetric=False),
        *(write_packed, None, 128),
        bits=8,
        symmetric=False,
    ),
    "packed 3 bits": case(
        packed_config(num_bits=3, symmetric=False), write_packed, 32, bits=3, symmetric=False
    ),
    "packed 5 bits padded": case(
        packed_config(num_bits=5, symmetric=False),
        *(write_packed, 32),
        bits=5,
        symmetric=False,
        padded=True,
    ),
    "packed 7 bits": case(packed_config(num_bits=7), write_packed, 32, bits=7),
    "packed 1 bit": case(packed_config(num_bits=1), write_packed, 32, bits=1),
    "bytes": case(compressed("int-quantized", {"strategy": "channel"}), write_bytes, 128),
    "bytes of 4 bits": sized(
        compressed("int-quantized", {"num_bits": 4, "group_size": 64, "symmetric": False}),
        *(write_bytes, 64, 64),
        bits=4,
        symmetric=False,
    ),
    "auto-round": case(
        round_config(packing_format="auto_round", sym=False), write_gptq, 32, less=0
    ),
    "auto-round as awq": case(round_config(packing_format="auto_round:auto_awq"), write_awq, 32),
    "packed act-order": case(packed_config(actorder="group"), write_packed, permuted=True),
}
SHAPE = (80, 384)


def arrays(tensors):
    return {
        name: x if isinstance(x, mx.array) else mx.array(x.copy(order="C"))
        for name, x in tensors.items()
    }


def decode(config, tensors):
    stored = {name: held(x) for name, x in arrays(tensors).items()}
    return decode_scheme({"quantization_config": config}, stored)


def values_of(decoded, module, width=SHAPE[1]):
    if f"{module}.scales" not in decoded:
        return as_numpy(decoded[f"{module}.weight"].array)
    words, scales, biases = (decoded[f"{module}.{x}"].array for x in ("weight", "scales", "biases"))
    quant = {"bits": words.shape[1] * 32 // width, "group_size": width // scales.shape[1]}
    return as_numpy(
        mx.dequantize(words, *(x.astype(mx.float32) for x in (scales, biases)), **quant)
    )


def assert_rows_match(tensor):
    assert (tensor.array.shape, tensor.array.dtype) == (tensor.shape, tensor.dtype)
    whole = tensor.array.reshape(tensor.height, -1)
    for start, stop in [(0, tensor.height), (0, 1), (3, 5), (7, 50), (47, tensor.height)]:
        block = tensor.rows(start, stop)
        assert block.dtype == whole.dtype and mx.array_equal(block, whole[start:stop])


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_is_decoded_exactly_whole_and_by_rows(name, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_STRIP_BYTES", 3000)
    config, write, group = CASES[name]
    tensors, expected = write("x", SHAPE)
    mx.save_safetensors(str(tmp_path / "model.safetensors"), arrays(tensors))
    settings = {"text_config": {"quantization_config": config}}
    decoded = decode_scheme(settings, open_stored(tmp_path))
    assert len(decoded) == (3 if group else 1)
    assert group is None or decoded["x.scales"].shape == (SHAPE[0], SHAPE[1] // group)
    np.testing.assert_array_equal(values_of(decoded, "x"), expected)
    for tensor in decoded.values():
        assert tensor.files == {"model.safetensors"}
        assert_rows_match(tensor)


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_read_early_and_rows_ignore_placeholders(name):
    config, write, _ = CASES[name]
    tensors, reads = arrays(write("x", SHAPE)[0]), []

    def rows(key, start, stop):
        reads.append((key, stop - start))
        return held(tensors[key]).rows(start, stop)

    remote = {
        key: replace(held(mx.zeros_like(x)), rows=partial(rows, key)) for key, x in tensors.items()
    }
    decoded = decode_scheme({"quantization_config": config}, remote)
    assert ["g_idx" in key for key, _ in reads] == ([True] if "act-order" in name else [])
    for key, expected in decode(config, tensors).items():
        assert mx.array_equal(decoded[key].rows(9, 12), expected.array[9:12])
    assert all(count <= 3 for key, count in reads if key.endswith((".weight", "_packed")))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (fp8_config(weight_block_size=[48, 40]), BLOCKS),
        (fp8_config(), {"grid": -1}),
        (fp8_config(), {"block": (40, None)}),
        (float_config("channel"), {"block": (1, None)}),
    ],
)
def test_fused_fp8_experts_have_their_own_blocks(config, options):
    tensors, expected = write_fp8("experts.gate_up_proj", (3, 80, 64), **options)
    (fused,) = decode(config, tensors).values()
    np.testing.assert_array_equal(as_numpy(fused.array), expected)
    assert_rows_match(fused)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("next", "fp8 blocks"),
        ("moe", "fp8 blocks"),
        ("dense", "float channel"),
        ("next", "gptq"),
        ("dense_text", "gptq act-order"),
        ("dense", "awq"),
        ("next", "packed zeros"),
        ("qwen3_yarn", "float channel"),
        ("llama", "gptq"),
        ("llama", "gptq act-order"),
        ("qwen3", "fp8 blocks"),
        ("llama_biased", "packed"),
        ("llama_biased", "awq"),
    ],
)
@pytest.mark.thinned(6)
def test_a_checkpoint_gives_the_logits_of_its_dense_equivalent(model, name, tmp_path):
    config, write, _ = CASES[name]
    plain = tiny.tensors_of(model)
    quantized = dict(plain)
    for key, tensor in plain.items():
        if re.search(r"(proj|_qkv|_qkvz|_z)(\.weight)?$", key) and "visual" not in key:
            del quantized[key]
            tensors, plain[key] = write(key.removesuffix(".weight"), tensor.shape)
            quantized |= tensors
    settings = tiny.ALL_CONFIGS[model]
    dense = tiny.write(tmp_path / "dense", settings, plain)
    folder = tiny.write(tmp_path / "q", settings | {"quantization_config": config}, {})
    (folder / "model.safetensors").unlink()
    for number in (1, 2):  # Scales have a shard of their own.
        shard = {key: x for key, x in quantized.items() if ("scale" in key) == (number == 2)}
        mx.save_safetensors(str(folder / f"model-0000{number}-of-00002.safetensors"), arrays(shard))
    assert_close(*(run(qn.load(path, dtype="float32").model)[0] for path in (folder, dense)))
    # A conversion reads by rows. At the source's own width, its levels stay as they are.
    converted = qn.convert(folder, tmp_path / "out", bits=None, dtype="float32")
    assert_close(*(run(qn.load(path, dtype="float32").model)[0] for path in (converted, dense)))
    source = open_checkpoint(read_config(folder), open_stored(folder)).weights
    name = [key for key in source if key.endswith("self_attn.o_proj.weight")][-1]
    if (packed := source[name]).quant:
        out = open_tensors(qn.convert(folder, tmp_path / "same", packed.quant["bits"]))
        (levels,) = (x for key, x in out.items() if key.endswith(f"model.{name}"))
        assert mx.array_equal(levels, packed.arrays[0])


@pytest.mark.parametrize("odd", ["permuted", "wider", "plain"])
def test_one_odd_expert_makes_its_whole_stack_dense(odd):
    tensors, expected = {}, {}
    for number in range(3):
        module = f"mlp.experts.{number}.up_proj"
        options = {"permuted": {"permuted": True}, "wider": {"bits": 8}}.get(odd, {})
        parts, expected[module] = write_gptq(module, SHAPE, **(options if number == 1 else {}))
        is_plain = odd == "plain" and number == 1
        tensors |= {f"{module}.weight": expected[module]} if is_plain else parts
    with pytest.warns(UserWarning, match="expanded"):
        decoded = decode(gptq_config(desc_act=True), tensors)
    assert len(decoded) == 3 and len({x.dtype for x in decoded.values()}) == 1
    for module, values in expected.items():
        np.testing.assert_array_equal(values_of(decoded, module), values)


def test_the_head_stays_packed_and_the_vision_tower_is_dense():
    tensors = write_awq("mtp.fc", SHAPE)[0] | write_awq("model.visual.merger.fc", SHAPE)[0]
    packed = {"mtp.fc.weight", "mtp.fc.scales", "mtp.fc.biases"}
    assert decode(awq_config(), tensors).keys() == packed | {"model.visual.merger.fc.weight"}


def test_each_module_takes_the_group_that_targets_it():
    # The two integer matrices have parts of the same shapes.
    a, b = write_packed("a", (80, 256), 4, 64), write_packed("b.up", (80, 128), 8, 32)
    c = write_fp8("c", SHAPE, block=(1, None))
    groups = {}
    for target, config in [
        ("Linear", packed_config(group_size=64)),
        ("re:.*up$", packed_config(num_bits=8)),
        ("c", float_config("channel")),
    ]:
        groups[target] = config["config_groups"]["a"] | {"targets": [target]}
        groups[target]["format"] = config["format"]
    config = compressed("mixed-precision", {}) | {"config_groups": groups}
    decoded = decode(config, a[0] | b[0] | c[0])
    for module, (_, values) in {"a": a, "b.up": b, "c": c}.items():
        np.testing.assert_array_equal(values_of(decoded, module, values.shape[1]), values)


def test_damage_becomes_weights_that_are_not_numbers():
    tensors = write_gptq("x", SHAPE, permuted=True)[0]
    tensors["x.g_idx"][5] = 10**6
    assert np.isnan(values_of(decode(gptq_config(desc_act=True), tensors), "x")[:, 5]).all()
    tensors = write_fp8("x", SHAPE)[0]
    tensors["x.weight"][0, 0] = 127
    assert np.isnan(values_of(decode(fp8_config(), tensors), "x")).sum() == 1


def test_activation_and_kv_scales_are_dropped_with_one_warning():
    extra = dict.fromkeys(["x.input_scale", "attn.k_scale", "attn.v_scale"], np.ones(1))
    with pytest.warns(UserWarning, match="3 tensors .input_scale, k_scale, v_scale") as caught:
        assert list(decode(fp8_config(), write_fp8("x", SHAPE)[0] | extra)) == ["x.weight"]
    assert len(caught) == 1


def test_consumed_metadata_and_mlx_checkpoints_need_no_warning():
    tensors = {"x.weight": np.ones((2, 4), np.uint32), "x.scales": np.ones((2, 1), np.uint8)}
    with warnings.catch_warnings(action="error"):
        decode(gptq_config(), write_gptq("x", SHAPE)[0])
        decode(packed_config(), write_packed("x", SHAPE)[0])
        assert decode({"bits": 4, "group_size": 32}, tensors).keys() == tensors.keys()


REFUSED = {
    "bitsandbytes": {"quant_method": "bitsandbytes"},
    "e5m2": fp8_config(fmt="e5m2"),
    "expert_dtype is 'fp4'": fp8_config(expert_dtype="fp4"),
    "blocks are": fp8_config(weight_block_size=[0, 128]),
    "weight_scale_semantics": fp8_config(weight_scale_semantics="inverse"),
    "marlin": gptq_config(checkpoint_format="marlin"),
    "bits is 5": gptq_config(bits=5),
    "bits is 6": gptq_config(dynamic={"+:x": {"bits": 6}}),
    "gptq_p": gptq_config(checkpoint_format="gptq_p"),
    "pack_dtype": gptq_config(pack_dtype="int16"),
    "low-rank": gptq_config(adapter={"rank": 8}),
    "packing_format": round_config(packing_format="auto_round:gguf"),
    "data_type is 'int_asym_dq'": round_config(extra_config={"x": {"data_type": "int_asym_dq"}}),
    "spinquant_config": round_config(spinquant_config={"r1": True}),
    "NVFP4_AWQ": modelopt_config(quant_algo="NVFP4_AWQ"),
    "group_size is 32": modelopt_config(group_size=32),
    "W4A16_AWQ": modelopt_config(
        quant_algo="MIXED_PRECISION", quantized_layers={"x": {"quant_algo": "W4A16_AWQ"}}
    ),
    "mode is 'nf4'": {"bits": 4, "x": {"mode": "nf4"}},
    "hadamard": gptq_config(rotation="hadamard"),
    "gemv": awq_config(version="GEMV"),
    "llm-awq": awq_config(backend="llm-awq"),
    "num_bits and group_size": compressed("nvfp4-pack-quantized", {"type": "float", "num_bits": 4}),
    "mxfp6": compressed("mxfp6-pack-quantized", {"type": "float", "num_bits": 6}),
    "codebook": packed_config(type="codebook"),
    "strategy is 'block'": packed_config(strategy="block"),
    "group_size is None": packed_config(group_size=None),
    "symmetric": float_config("channel", symmetric=False),
    "transform_config": packed_config() | {"transform_config": {"config_groups": {"R1": {}}}},
    "sparse-24-bitmask": packed_config() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "config_groups": packed_config() | {"config_groups": {"W4A16": ["Linear"]}},
}


@pytest.mark.parametrize("words", REFUSED)
def test_an_unknown_scheme_or_variant_is_refused_by_name(words):
    with pytest.raises(qn.QNextError, match=f"{words}.*Use the original"):
        decode(REFUSED[words], {})


def sections_of(config):
    """The config, and each object within it that holds settings."""
    groups = [*config.get("config_groups", {}).values()]
    modules = [x for key in ("dynamic", "extra_config") for x in config.get(key, {}).values()]
    return [config, *groups, *(group["weights"] for group in groups), *modules]


@pytest.mark.parametrize(
    "config",
    [
        fp8_config(),
        gptq_config(dynamic={"+:x": {"bits": 8}}),
        awq_config(),
        packed_config(),
        round_config(extra_config={"x": {"bits": 8}}),
        modelopt_config(),
    ],
)
def test_a_setting_that_is_not_known_is_refused_wherever_it_stands(config):
    for section in sections_of(config):
        section["shuffled"] = True
        with pytest.raises(qn.QNextError, match=r"shuffled is True.*remove it from config\.json"):
            decode(config, {})
        section["shuffled"] = None
        assert decode(config, {}) == {}


def test_the_settings_that_transformers_adds_as_it_saves_are_known():
    assert decode(fp8_config(expert_dtype="fp8", scale_fmt="float", dequantize=False), {}) == {}
    assert decode(packed_config() | {"use_optimized_inference": False}, {}) == {}


def test_the_scheme_of_qwens_gptq_releases_is_read():
    left_out = {f"-:.*{x}.*": {} for x in ("attn", "shared_expert", "mtp", "visual")}
    config = gptq_config(group_size=128, sym=True, desc_act=False, static_groups=False)
    config |= {"damp_percent": 0.01, "true_sequential": True, "modules_to_not_convert": []}
    tensors, expected = write_gptq("x", SHAPE, group=128, symmetric=True, less=0)
    decoded = decode(config | {"dynamic": {"lm_head": {}} | left_out}, tensors)
    np.testing.assert_array_equal(values_of(decoded, "x"), expected)


@pytest.mark.parametrize(
    ("config", "write", "name"),
    [
        (gptq_config(desc_act=False), partial(write_gptq, permuted=True), "g_idx"),
        (packed_config(), partial(write_packed, permuted=True), "weight_g_idx"),
        (packed_config(group_size=64), partial(write_packed, bits=8), "weight_shape"),
        (packed_config(), partial(write_packed, symmetric=False), "weight_zero_point"),
        (packed_config(), partial(write_packed, symmetric=False, old=True), "weight_zero_point"),
        (
            compressed("int-quantized", {"strategy": "channel", "num_bits": 4}),
            write_bytes,
            "weight",
        ),
    ],
)
def test_values_that_contradict_the_config_are_refused_as_they_are_read(config, write, name):
    parts = decode(config, write("x", SHAPE)[0]).values()
    for read in (lambda x: x.array, lambda x: x.rows(0, 1)):
        with pytest.raises(qn.QNextError, match=f"x.{name} contradict"):
            list(map(read, parts))


def test_a_variant_that_we_refuse_does_not_go_to_mlx_lm(tmp_path):
    settings = tiny.ALL_CONFIGS["llama"] | {"quantization_config": awq_config(rotation="hadamard")}
    with pytest.raises(qn.QNextError, match=r"^This checkpoint.*rotates"):
        qn.load(tiny.write(tmp_path, settings, tiny.tensors_of("llama")))


def test_quantized_tensors_without_a_scheme_are_named_as_such():
    with pytest.raises(qn.QNextError, match=r"x\.qweight is quantized, but config\.json"):
        decode({}, write_gptq("x", SHAPE)[0])


def test_the_scheme_of_an_mlx_conversions_source_is_ignored():
    words, scales = mx.quantize(mx.ones(SHAPE), mode="mxfp4")
    tensors = {"x.weight": held(words), "x.scales": held(scales)}
    settings = {"quantization": {"bits": 4}, "text_config": {"quantization_config": fp8_config()}}
    assert decode_scheme(settings, tensors) == tensors


def test_modelopts_fp8_blocks_have_four_axes():
    tensors, expected = write_fp8("x", (64, 96), block=(32, 32), grid=(2, 1, 3, 1))
    (decoded,) = decode(modelopt_config(quant_algo="FP8_PB_WO", group_size=32), tensors).values()
    np.testing.assert_array_equal(as_numpy(decoded.array), expected)
    assert_rows_match(decoded)


def test_one_integer_scale_serves_a_whole_matrix():
    levels = np.arange(-64, 64, dtype=np.int8).reshape(2, 64)
    tensors = {"x.weight": levels, "x.weight_scale": np.float32([0.5])}
    decoded = decode(compressed("int-quantized", {}), tensors)
    np.testing.assert_array_equal(values_of(decoded, "x", 64), levels / 2)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("fp8 blocks", "weight_scale_inv"),
        ("float channel", "weight_scale"),
        ("gptq", "scales"),
        ("gptq", "qzeros"),
        ("gptq act-order", "g_idx"),
        ("awq", "qzeros"),
        ("packed", "weight_scale"),
        ("packed zeros", "weight_zero_point"),
        ("packed act-order", "weight_g_idx"),
    ],
)
def test_a_missing_or_misshapen_part_is_refused_by_name(name, part):
    config, write, _ = CASES[name]
    tensors = write("x", SHAPE)[0]
    short = tensors.pop(f"x.{part}")[1:]
    with pytest.raises(qn.QNextError, match=f"x.{part}"):
        decode(config, tensors)
    with pytest.raises(qn.QNextError, match=r"x\..*does not fit"):
        decode(config, tensors | {f"x.{part}": short})


@pytest.mark.parametrize("name", ["fp8 blocks", "float channel", "gptq", "awq", "packed"])
def test_scales_beside_a_plain_matrix_are_refused(name):
    config, write, _ = CASES[name]
    with pytest.raises(qn.QNextError, match=r"belongs to no matrix|both quantized and plain"):
        decode(config, write("x", SHAPE)[0] | {"x.weight": np.ones(SHAPE, np.float32)})
