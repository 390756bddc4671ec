"""A Llama or Qwen3 with anything that our graph lacks still works, through mlx-lm."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.model.mlx_lm_fallback import MlxLmModel
from tests.support import assert_close, open_tensors, tiny
from tests.support.converted import TOKENS, their_logits
from tests.support.terminal import in_process

FACTORS = {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64} | FACTORS
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}

# By the words that the reason must have: a tiny model, and changes to its config.
CASES = {
    "layer_types": ("llama", SLIDING),
    "use_sliding_window": ("qwen3", {"use_sliding_window": True, "sliding_window": 4}),
    "'dynamic'": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "'longrope'": ("llama", {"rope_scaling": LONGROPE}),
    "hidden_act": ("qwen3", {"hidden_act": "gelu"}),
    "rope_traditional": ("llama", {"rope_traditional": True}),
    "does not call for": ("llama", {}),
    "'mxfp4'": ("llama", {"quantization_config": {"quant_method": "mxfp4"}}),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    name, changes = CASES[words := request.param]
    tensors = tiny.tensors_of(name)
    if words == "does not call for":  # mlx-lm drops a tensor of this name.
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq_cached"] = tensors[
            "model.norm.weight"
        ]
    if words == "'mxfp4'":
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            packed, scales = map(np.array, mx.quantize(mx.array(tensors[key]), mode="mxfp4"))
            tensors |= {key: packed, key.replace(".weight", ".scales"): scales}
    return words, tiny.write(tmp_path / "model", tiny.ALL_CONFIGS[name] | changes, tensors)


@pytest.mark.filterwarnings("ignore:The source is already quantized")
@pytest.mark.thinned(3)
def test_it_loads_converts_and_calibrates_through_mlx_lm(case, tmp_path):
    _, folder = case
    expected, engine = their_logits(folder), qn.load(folder)
    assert isinstance(engine.model, MlxLmModel)
    assert_close(engine.forward(TOKENS).logits, expected[-1])
    assert_close(their_logits(qn.convert(folder, tmp_path / "plain", bits=None)), expected)
    (text := tmp_path / "text").write_text("A quick brown fox jumps over the lazy dog. " * 2)
    out = qn.convert(folder, tmp_path / "out", calibrate=text)
    scales = "model.layers.1.mlp.down_proj.scales"
    uncalibrated = open_tensors(qn.convert(folder, tmp_path / "uncalibrated"))
    assert not mx.array_equal(open_tensors(out)[scales], uncalibrated[scales])
    assert_close(qn.load(out, dtype="float32").forward(TOKENS).logits, their_logits(out)[-1])


def test_the_commands_give_the_reason(case, tmp_path, capsys, monkeypatch):
    words, folder = case
    code, _, err = in_process(capsys, "convert", folder, tmp_path / "out", "--dry-run")
    assert code == 0 and words in err and "through mlx-lm" in err
    code, _, err = in_process(capsys, "generate", folder, "Hi", "--max-tokens", 1)
    assert code == 0 and words in err and "through mlx-lm" in err
    code, out, _ = in_process(capsys, "doctor", folder)
    report = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert code == 0 and words in report["graph"] and "up to 512 tokens" in report["fits"]
    monkeypatch.setattr("mlx_qnext.cli.bench.memory_bandwidth", lambda: 10.0)
    code, _, err = in_process(capsys, "bench", folder)
    assert code == 1 and words in err


@pytest.mark.parametrize("option", [{"kv_bits": 8}, {"speculate": 2}])
def test_an_option_that_needs_our_graph_is_refused_with_the_reason(qwen2_folder, option):
    with pytest.raises(qn.QNextError, match=r"no 'qwen2' architecture.*Leave out"):
        qn.load(qwen2_folder, **option)


def test_a_model_that_neither_graph_can_run_is_refused(tmp_path):
    tensors = tiny.tensors_of("llama")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(qn.QNextError, match=r"lacks the tensor layers\.1\.mlp\.up_proj.*mlx-lm"):
        qn.load(tiny.write(tmp_path, tiny.ALL_CONFIGS["llama"], tensors))
