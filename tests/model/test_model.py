"""The graph's number types, and the paths that only long prompts take."""

import mlx.core as mx
import pytest

from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.kernels import mlx_attention
from mlx_qnext.model import delta_net
from tests.support import assert_close, build, every_kind_of_pass, relative_error, run, tiny


def test_the_reference_notices_heads_paired_the_other_way(tiny_folder, monkeypatch):
    model = build(tiny_folder("dense"))
    monkeypatch.setattr(mx, "repeat", lambda x, n, axis: mx.concatenate([x] * n, axis=axis))
    assert relative_error(run(model)[0], tiny.reference("dense")["prefill"]) > 0.05


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize("name", ["dense", "next", "llama_biased", "qwen3"])
def test_sixteen_bit_activations_stay_so_and_the_recurrence_does_not(tiny_folder, name, dtype):
    logits, cache = run(build(tiny_folder(name), dtype=dtype), every_kind_of_pass())
    assert {logits.dtype, *(kv.buffer.array.dtype for (kv,) in cache.appended.values())} == {dtype}
    found = {(key.rpartition(".")[2], array.dtype) for key, array in cache.fixed.items()}
    recurrent = {("conv_state", dtype), ("ssm_state", mx.float32)}
    assert found == (recurrent if name in tiny.CONFIGS else set())
    # The median, because rounding may send a token to another expert.
    errors = mx.abs(logits - mx.array(tiny.reference(name)["decode"]))
    assert mx.median(errors) < 8 * mx.finfo(dtype).eps


@pytest.mark.parametrize("limit", [24 * 24 * 2, 24 * 24, 100, 1])
def test_attention_in_blocks_agrees_with_transformers(tiny_folder, monkeypatch, limit):
    monkeypatch.setattr(mlx_attention, "MAX_SCORES", limit)
    model = build(tiny_folder("moe"))
    for pieces in ([tiny.TOKENS], [tiny.TOKENS[:5], tiny.TOKENS[5:]]):
        assert_close(run(model, pieces)[0], tiny.reference("moe")["prefill"])


def test_a_scan_in_several_launches_agrees_with_transformers(tiny_folder, monkeypatch):
    monkeypatch.setattr(delta_net, "SCAN_TOKENS", 5)
    assert_close(run(build(tiny_folder("dense")))[0], tiny.reference("dense")["prefill"])


@pytest.mark.oracle
def test_the_demo_agrees_with_transformers_over_a_long_text(demo):
    from tests.support import oracle

    tokens = demo.tokenizer.encode("<|im_start|>user\nMy name is Ada.<|im_end|>\n" * 30)
    assert_close(demo.score(tokens), oracle.scores(DEMO_FOLDER, tokens))
