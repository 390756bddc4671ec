"""The published configs and tensor inventories, at full size and with no data."""

import json

import mlx.core as mx
import pytest
from pytest import approx

from mlx_qnext.bench.shapes import SHAPES, random_tensors
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.layouts import sort_tensors
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.engine.defaults import read_defaults
from mlx_qnext.engine.footprint import estimate
from mlx_qnext.engine.loading import plan_load
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.kernels.dispatch import Kernels
from tests.support import forward
from tests.support.published import (
    CHECKPOINTS,
    folders,
    inventory,
    parse_config,
    rows,
    settings_of,
    write_hollow,
)

FLASH_NEXT = "Qwen--Qwen3.8-Flash-Next"
FOUR_BITS = {"quantization": {"bits": 4, "group_size": 64}, "quantization_config": None}


@pytest.mark.parametrize("name", folders("config*.json"))
def test_every_config_builds_a_graph(name, monkeypatch):
    for step in ("read", "finish"):  # Nothing is evaluated, so the weights take no memory.
        monkeypatch.setattr(Builder, step, lambda *_: None)
    settings = settings_of(name) | FOUR_BITS
    text = settings.get("text_config", settings)
    checkpoint = open_checkpoint(settings, random_tensors(settings))
    builder = checkpoint.builder(Kernels(None), mx.bfloat16)
    builder.open_table = lambda _, name: lambda rows: mx.zeros((*rows.shape, 160), mx.bfloat16)
    model = checkpoint.architecture.build(builder)
    hidden_states, cache = forward(model, [1, 2], model.new_cache())
    assert model.logits(hidden_states).shape == (1, 2, text["vocab_size"])
    recurrent = [name for name in cache.fixed if name.endswith("ssm_state")]
    attending = [name for name in cache.appended if name.endswith(".kv")]
    assert len(recurrent) == 3 * len(attending) == text["num_hidden_layers"] * 3 // 4
    assert (model.config.rope.pairs, model.context_length) == (32, 262144)


@pytest.mark.parametrize("name", [x for x in folders("tensors.tsv") if x != FLASH_NEXT])
@pytest.mark.thinned(3)
def test_every_published_tensor_has_its_place_and_shape(name):
    assert_every_tensor_is_placed(name, settings_of(name))


@pytest.mark.parametrize("suffix", ["", pytest.param("-FP8", marks=pytest.mark.lengthy)])
def test_so_has_every_tensor_of_flash_next(suffix):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}  # Its config is not at hand.
    settings = settings_of(FLASH_NEXT) | ({"quantization_config": fp8} if suffix else {})
    assert_every_tensor_is_placed(FLASH_NEXT + suffix, settings)


def assert_every_tensor_is_placed(name, settings):
    tensors = inventory(name, parse_config(settings))
    values = {key: tensor.size for key, tensor in tensors.items() if "_scale" not in key}
    checkpoint = open_checkpoint(settings, tensors)
    mtp = Weights(checkpoint.parts.mtp, checkpoint.architecture.mtp_tensors(checkpoint.config))
    placed = [x.whole().dense() for weights in (checkpoint.weights, mtp) for x in weights.values()]
    placed += [x.array for x in checkpoint.parts.vision.values()]
    placed += [x.parts[0] for table in checkpoint.weights.on_disk.values() for x in table.shards]
    assert sum(x.size for x in placed) == sum(values.values())
    assert checkpoint.parts.original


@pytest.mark.parametrize("name", folders("tensors.partial.tsv"))
def test_we_name_and_shape_tensors_as_published_mlx_conversions_do(name):
    source = name.replace("mlx-community", "Qwen").removesuffix("-4bit")
    settings = settings_of(source) | FOUR_BITS
    ours = random_tensors(settings)
    if source in folders("tensors.tsv"):
        listed = inventory(source, parse_config(settings))
        parts = sort_tensors({key: held(tensor) for key, tensor in listed.items()})
        architecture_of(settings).normalize(parts, settings)
        ours |= {f"vision_tower.{key}": tensor for key, tensor in parts.vision.items()}
    for row in rows(name):
        assert list(ours[row["pattern"].format(L=0)].shape) == json.loads(row["shape"])
    assert architecture_of(settings).stored_name("norm.weight") in ours


@pytest.mark.parametrize(
    ("shape", "name", "gigabytes"),
    [
        ("0.8B", "Qwen--Qwen3.5-0.8B", 0.4),
        ("27B", "Qwen--Qwen3.5-27B", 15.1),
        ("35B-A3B", "Qwen--Qwen3.5-35B-A3B", 19.5),
        ("Next-80B-A3B", "Qwen--Qwen3-Next-80B-A3B-Instruct", 44.8),
    ],
)
def test_the_benchmark_shapes_are_the_published_ones(shape, name, gigabytes):
    assert parse_config(SHAPES[shape]) == parse_config(settings_of(name))
    needs = estimate(open_checkpoint(SHAPES[shape], random_tensors(SHAPES[shape])))
    assert needs.weights / 1e9 == pytest.approx(gigabytes, abs=0.06)


def test_the_flash_next_shape_is_the_published_one_with_a_smaller_table():
    whole = SHAPES["Flash-Next"] | {"ngram_vocab_size_base": 20_000_000}
    assert parse_config(whole) == parse_config(settings_of(FLASH_NEXT))


def test_flash_next_fits_48_gb_with_32768_tokens_by_reading_experts_from_disk(tmp_path):
    settings = settings_of("mlx-community--Qwen3.8-Flash-Next-4bit")
    write_hollow(tmp_path, settings, random_tensors(settings))
    plan = plan_load(tmp_path, LoadOptions(memory="48GB"))
    (table,), (files, kept) = plan.checkpoint.weights.on_disk.values(), plan.offload
    table_bytes = sum(x.nbytes for shard in table.shards for x in shard.parts)
    assert (table_bytes, files.nbytes) == approx((32e9, 75.5e9), rel=1e-3)
    assert kept / files.nbytes == approx(0.5, abs=0.02)
    needs = plan.memory.footprint
    assert needs.kv_per_token == 24576 + 768 and needs.fixed_state / 1e6 == approx(115.7, abs=0.1)
    assert plan.memory.chunk_for(32768) == plan.memory.chunk
    assert plan.memory.expected_peak(32768) <= 48e9


def test_the_27b_fits_a_32_gb_mac_and_not_a_16_gb_one():
    needs = estimate(open_checkpoint(SHAPES["27B"], random_tensors(SHAPES["27B"])))
    assert needs.kv_per_token == 16 * 2 * 4 * 256 * 2
    assert MemoryPlan(needs, 11.4e9).longest_context == 0
    assert MemoryPlan(needs, 22.9e9).longest_context > 32768


def test_defaults_come_from_the_checkpoint():
    name = "Qwen--Qwen3.5-35B-A3B"
    defaults = read_defaults(CHECKPOINTS / name, settings_of(name))
    assert defaults.stop_tokens == {248044, 248046}
    assert defaults.sampling == {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
