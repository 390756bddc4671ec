"""The stream mixer and sparse attention against transformers' own classes."""

import mlx.core as mx
import pytest

from mlx_qnext.kernels.attention import ATTENTION_INPUTS, AttentionHeads, AttentionWeights
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.indexer import INDEXER_INPUTS, IndexerHeads, IndexerWeights
from mlx_qnext.kernels.sparse_attention import SparseAttention
from mlx_qnext.kernels.streams import MixerWeights, StreamMixer
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.linear import Linear
from tests.support import assert_close
from tests.support.chips import Prefers
from tests.support.kernel_cases import RUNNER, needs_runner

pytestmark = [pytest.mark.oracle, *needs_runner]
either_way = pytest.mark.parametrize("runner", [None, RUNNER], ids=["references", "kernels"])

# With 16 heads no block scores exactly zero. transformers breaks such ties arbitrarily.
HEADS, INDEXER = AttentionHeads(4, 2, 32), IndexerHeads(16, 16, 4, 2)


@pytest.fixture(scope="module")
def theirs():
    """A function from the end of a class's name to a random instance, and its weights."""
    import torch
    from transformers.models.qwen4_exp import Qwen4ExpTextConfig, modeling_qwen4_exp

    config = Qwen4ExpTextConfig(
        hidden_size=64,
        hc_lowrank=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        indexer_n_heads=16,
        indexer_kv_heads=1,
        indexer_head_dim=16,
        indexer_budget=8,
        indexer_compress_ratio=4,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        attn_implementation="eager",
    )

    def make(name, *arguments):
        torch.manual_seed(0)
        module = getattr(modeling_qwen4_exp, f"Qwen4ExpText{name}")(config, *arguments)
        weights = {}
        for path, weight in module.requires_grad_(False).named_parameters():
            weights[path.split(".")[-2]] = mx.array(weight.normal_(0, 0.2).numpy())
        return module.eval(), weights

    return make


@either_way
@pytest.mark.parametrize("tokens", [1, 70])
def test_the_stream_mixer(theirs, runner, tokens):
    import torch

    module, weights = theirs("GatedResidual")
    streams, update = torch.randn(1, tokens, 256), torch.randn(1, tokens, 64)
    first, _, gates = module(streams)
    written = streams + (gates[..., None] * update[..., None, :]).flatten(-2)
    second, _, next_gates = module(written)

    down, up = (Linear((weights[f"input_mix_weight_{name}"],)) for name in ("down", "up"))
    layer = MixerWeights(4, 1 + weights["hc_norm"], 1e-6, down, up, weights["block_inject_weight"])
    mixer = StreamMixer(Kernels(runner, tuner=Prefers("fused")), layer)
    same, *before = mixer(mx.array(streams.numpy()))
    after = mixer(same, mx.array(update.numpy()), before[1])
    for ours, expected in zip(
        [*before, *after], [first, gates, written, second, next_gates], strict=True
    ):
        assert_close(ours, expected.numpy(), 1e-5)


@either_way
def test_sparse_attention_in_pieces(theirs, runner):
    import torch

    module, weights = theirs("Attention", 0)
    x, angles = torch.randn(1, 61, 64), 6 * torch.rand(1, 61, 4)
    both = torch.cat([angles, angles], dim=-1)
    expected = module(x, (both.cos(), both.sin()), torch.arange(62)[None])[0]

    def gains(*names):
        return 1 + mx.stack([weights[name] for name in names])

    layer = AttentionWeights(HEADS, gains("q_norm", "k_norm"), 1e-6, 1.0)
    indexer = IndexerWeights(INDEXER, gains("q_layernorm", "k_layernorm"), 1e-6, 1.0)
    matrix = mx.concatenate([weights[f"{name}_proj"] for name in ("q", "k", "v", "index_qk")])
    kernels = Kernels(runner, tuner=Prefers("ours"))
    attend = SparseAttention(kernels, HEADS, INDEXER, mx.float32)
    kv, blocks = KVCache.empty(4, 32, mx.float32, 0), KVCache.empty(1, 16, mx.float32, 0)
    window, found = mx.zeros((1, 3, 20)), []
    for count in (2, 19, 1, 1, 1, 1, 16, 20):
        piece, turns = (mx.array(y[:, kv.length :][:, :count].numpy()) for y in (x, angles))
        projected = piece @ matrix.T
        queries, keys_values = kernels.run(ATTENTION_INPUTS, projected, turns, layer)
        index, keys, _, window = kernels.run(INDEXER_INPUTS, projected, turns, window, indexer)
        blocks = blocks.append(keys[None, :, (3 - kv.length) % 4 :: 4])
        kv = kv.append(keys_values)
        stored = [kv.buffer.array], [kv.length], [blocks.buffer.array]
        found.append(attend.finish(projected, attend(queries, index, *stored, count <= 16)))
    assert_close(mx.concatenate(found, axis=1) @ weights["o_proj"].T, expected.numpy(), 1e-5)
