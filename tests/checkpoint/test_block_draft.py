"""Block drafters' checkpoints: the published ones, quantized ones, and those that are refused."""

import csv
import json
import re
from dataclasses import replace

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.bench.draft_shapes import DRAFT_SHAPES, random_drafter
from mlx_qnext.checkpoint.block_draft.folder import open_drafter
from mlx_qnext.checkpoint.block_draft.published import published_drafter
from mlx_qnext.checkpoint.draft_config import parse_draft_config
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.checkpoint.stored import held
from tests.support import drafters, published
from tests.support.paths import DATA

# Each drafter's model, benchmark shape, tapped layers and drafts in a block.
PUBLISHED = {
    "z-lab--Qwen3.8-27B-DFlash2": ("Qwen3.8-27B", "27B-DFlash2", (5, 19, 33, 47, 61), 7),
    "incoai--Qwen3.6-35B-A3B-DFlash2": (
        "Qwen3.6-35B-A3B",
        "35B-A3B-DFlash2",
        (1, 6, 11, 16, 22, 27, 32, 37),
        7,
    ),
    "incoai--Qwen3.8-Flash-Next-DFlash2": (
        "Qwen3.8-Flash-Next",
        "Flash-Next-DFlash2",
        (5, 15, 25, 35, 45),
        7,
    ),
    "z-lab--Qwen3.5-4B-DFlash": ("Qwen3.5-4B", "4B-DFlash", tuple(range(1, 30, 4)), 15),
    "RedHatAI--Qwen3.6-35B-A3B-speculator.dspark": (
        "Qwen3.6-35B-A3B",
        "35B-A3B-DSpark",
        (1, 9, 19, 29, 36),
        8,
    ),
}


def published_source(name):
    folder, tensors = DATA / "drafters" / name, {}
    with (folder / "tensors.derived.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            tensor = held(mx.zeros(json.loads(row["shape"]), mx.bfloat16))
            tensors |= {row["pattern"].format(L=n): tensor for n in range(int(row["count"]))}
    settings = json.loads(next(folder.glob("config*.json")).read_text())
    return Source(name.replace("--", "/"), folder, settings, lambda: tensors)


def open_for(source, model):
    config = published.parse_config(published.settings_of(f"Qwen--{model}"))
    return open_drafter(source, f"Qwen/{model}", config)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_drafter_opens_and_the_benchmark_has_its_shape(name):
    model, shape, taps, drafts = PUBLISHED[name]
    real = open_for(published_source(name), model)
    assert (real.config.taps, real.config.drafts) == (taps, drafts)
    random = open_for(random_drafter(DRAFT_SHAPES[shape]), model)
    assert replace(random.config, body=real.config.body, target_layers=None) == replace(
        real.config, target_layers=None
    )
    assert random.weights.table == real.weights.table
    assert random.loaded_size(mx.bfloat16) == real.loaded_size(mx.bfloat16)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("Qwen3.6-27B", "for qwen3.8-27b, and the model is qwen3.6-27b. Use z-lab/Qwen3.6-27B-DF"),
        ("Qwen3.5-4B", "hidden size of 5120, and Qwen/Qwen3.5-4B has 2560. Use z-lab/Qwen3.5-4B"),
    ],
)
def test_another_models_drafter_is_refused_by_name(model, cause):
    with pytest.raises(qn.QNextError, match=f"z-lab/Qwen3.8-27B-DFlash2.*{cause}"):
        open_for(published_source("z-lab--Qwen3.8-27B-DFlash2"), model)


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("mlx-community/Qwen3.8-27B-4bit", "z-lab/Qwen3.8-27B-DFlash2"),
        ("/models/qwen3.5-35b-a3b-mlx", "z-lab/Qwen3.5-35B-A3B-DFlash"),
        ("/models/qwen3.5-35b-8bit", "z-lab/Qwen3.5-35B-A3B-DFlash"),
        ("Qwen/Qwen3.5-0.8B", None),
        ("/Qwen3.8-27B/other", None),
    ],
)
def test_the_published_drafter_is_found_by_the_models_name(model, drafter):
    assert published_drafter(model) == drafter


def test_a_model_may_be_named_without_its_active_size():
    config = published.parse_config(published.settings_of("Qwen--Qwen3.6-35B-A3B"))
    source = published_source("incoai--Qwen3.6-35B-A3B-DFlash2")
    assert open_drafter(source, "/models/qwen3.6-35b-8bit", config).config.name == "dflash2"


@pytest.mark.parametrize(
    ("kind", "drafts", "is_causal"),
    [("dflash", 7, True), ("dflash2", 7, False), ("dspark", 8, True)],
)
def test_settings_that_speculators_leaves_out_have_its_defaults(kind, drafts, is_causal):
    """As in the config classes of speculators 0.9.0."""
    settings = drafters.CONFIGS["dflash2"]["dflash_config"] | drafters.CONFIGS["speculators"]
    for key in ("block_size", "sample_from_anchor", "sliding_window_non_causal"):
        del settings[key]
    del settings["markov_rank"], settings["draft_vocab_size"]  # DFlash 2 cannot have these.
    config = parse_draft_config(settings | {"speculators_model_type": kind})
    assert (config.drafts, config.sliding_is_causal) == (drafts, is_causal)


def own(**changes):
    return {"dflash_config": drafters.CONFIGS["dflash2"]["dflash_config"] | changes}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (own(spine_depth=3), "dflash_config has spine_depth"),
        (own(output_multiplier=0.5), "output_multiplier = 0.5"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping = 30"),
        (own(markov_head_type="rnn"), "markov_head_type = 'rnn'"),
        (own(projector_type="domino"), "projector_type = 'domino'"),
        ({"speculators_model_type": "eagle3"}, "kind 'eagle3'"),
        ({"model_type": "gemma4"}, "model_type = 'gemma4'"),
        ({"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention", "linear_attention"]}, "layer_types"),
        ({"use_sliding_window": False}, "use_sliding_window"),
        (own(target_layer_ids=[2, 0]), "rising order"),
        (own(target_layer_ids=[0, 4]), "at least 5 layers, and demo has 4"),
        (own(target_layer_ids=[0, 1, 2]), "fc.weight has shape"),
        (own(mask_token_id=1024), "mask_token_id must be"),
        (own(conv_group_size=48), "conv_group_size must divide"),
        ({"num_target_layers": 8}, "with 8 layers, and demo has 4"),
        ({"vocab_size": 2048}, "vocabulary of 2048"),
        ({"architectures": ["DFlashDraftModel"]}, "tensors that its config does not call for"),
    ],
)
def test_a_setting_that_is_unknown_or_wrong_is_refused_by_name(demo, tmp_path, changes, cause):
    folder = drafters.write(tmp_path / "mine", "dflash2", changes)
    with pytest.raises(qn.QNextError, match=f"mine.*{re.escape(cause)}"):
        open_drafter(folder, "demo", demo.model.config)


@pytest.mark.parametrize("name", drafters.CONFIGS)
def test_no_damaged_setting_gives_anything_but_a_clear_error(name):
    def damaged(settings):
        for key, value in settings.items():
            bad = [None, "x", -1, 2.5, True, [], [[]], {"x": 1}]
            for other in [*bad, *(damaged(value) if isinstance(value, dict) else ())]:
                yield settings | {key: other}

    refused = 0
    for settings in damaged(drafters.CONFIGS[name]):
        try:
            parse_draft_config(settings)
        except qn.QNextError:
            refused += 1
    assert refused > 100
