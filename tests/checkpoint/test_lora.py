"""LoRA adapters from mlx-lm and PEFT, against those tools and against merged weights."""

import functools
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.lora import open_adapter
from mlx_qnext.checkpoint.lora_weights import adapted
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.conversion import writer
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.interface import ForwardBatch
from mlx_qnext.model.model import Model
from tests.support import (
    assert_close,
    build,
    open_tensors,
    prefill_then_steps,
    relative_error,
    run,
    tiny,
    tuning,
    user,
)
from tests.support.converted import watch_calibration

MLX_LM, PEFT = tuning.STORED / "mlx_lm", tuning.STORED / "peft"
PEFT_CONFIG = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "peft_version": "0.22.0"}
Q = "base_model.model.model.layers.3.self_attn.q_proj"


def checkpoint_with(folder, adapter):
    checkpoint = open_checkpoint(read_config(folder), open_stored(folder))
    return adapted(checkpoint, adapter and open_adapter(adapter))


def build_model(checkpoint, dtype):
    return checkpoint.architecture.build(checkpoint.builder(Kernels(None), dtype))


def logits(folder, adapter=None, pieces=(tuning.TOKENS,), dtype=mx.float32):
    return run(build_model(checkpoint_with(folder, adapter), dtype), pieces)[0]


@functools.cache
def stored_logits(tool):
    return load_file(tuning.STORED / "logits.safetensors")[tool]


def save(folder, config, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "adapter_model" if "peft_type" in config else "adapters"
    tensors = {key: np.ascontiguousarray(x) for key, x in tensors.items()}
    save_file(tensors, folder / f"{name}.safetensors")
    return folder


def edited(source, folder, config=(), tensors=()):
    """A copy with these changes. A tensor that is None is left out."""
    settings = json.loads((source / "adapter_config.json").read_text()) | dict(config)
    arrays = load_file(next(source.glob("*.safetensors"))) | dict(tensors)
    return save(folder, settings, {name: x for name, x in arrays.items() if x is not None})


@pytest.mark.parametrize("tool", ["mlx_lm", "peft"])
def test_a_trained_adapter_gives_its_tools_logits(tool):
    found = logits(DEMO_FOLDER, tuning.STORED / tool, prefill_then_steps(tuning.TOKENS, 10))
    assert_close(found, stored_logits(tool))
    assert relative_error(logits(DEMO_FOLDER), found) > 0.05


def test_on_a_quantized_base_it_equals_mlx_lm(tmp_path):
    base = qn.convert("demo", tmp_path / "base", 4, dtype="float32")
    assert_close(logits(base, MLX_LM), tuning.mlx_lm_logits(base, MLX_LM))


def test_activations_keep_their_type():
    assert logits(DEMO_FOLDER, PEFT, [[5, 6]], mx.bfloat16).dtype == mx.bfloat16


def random_adapter(name, folder, keep):
    """A PEFT adapter with a module for each expert, and the checkpoint with it added by NumPy."""
    weights, factors = tiny.tensors_of(name), {}
    for key, weight in weights.items():
        module = key.removesuffix(".weight")
        skipped = "visual" in key or "mtp" in key or "embed" in key
        if weight.ndim != 2 or skipped or not keep(module):
            continue
        rank = 1 if module.endswith(("experts.2.up_proj", "v_proj")) else 3
        a = tiny.random_tensor(f"{key} a", (rank, weight.shape[1]))
        b = tiny.random_tensor(f"{key} b", (len(weight), rank)) / 20
        weights[key] = weight + (9 if module.endswith("o_proj") else 6) / rank * b @ a
        factors |= {f"base_model.model.{module}.lora_{n}.weight": x for n, x in zip("AB", (a, b))}  # noqa: B905
    patterns = {"rank_pattern": {"2.up_proj": 1, "v_proj": 1}, "alpha_pattern": {"o_proj": 9}}
    merged = tiny.write(folder / "merged", tiny.ALL_CONFIGS[name], weights)
    return save(folder / "adapter", PEFT_CONFIG | patterns, factors), merged


def some(module):
    return module.endswith(("k_proj", "up_proj", "_ba", "_z", "_gate")) and ".5." not in module


@pytest.mark.parametrize("keep", [bool, some])
@pytest.mark.parametrize("name", ["next", "dense", "llama", "qwen3"])
@pytest.mark.thinned(2)
def test_a_random_adapter_equals_its_merged_model(tiny_folder, tmp_path, name, keep):
    adapter, merged = random_adapter(name, tmp_path, keep)
    pieces = [tiny.TOKENS * 3, [9]]  # Enough for experts to be sorted, and too few.
    expected = run(build(merged), pieces)[0]
    assert_close(logits(tiny_folder(name), adapter, pieces), expected)
    baked = qn.convert(tiny_folder(name), tmp_path / "baked", None, adapter=adapter)
    assert_close(logits(baked, None, [tiny.TOKENS[:6]]), expected[:6])


def test_an_adapter_reaches_the_stream_mixers_the_indexer_and_the_n_grams(tiny_folder, tmp_path):
    adapter, merged = random_adapter("flash_next", tmp_path, bool)
    engine = qn.load(tiny_folder("flash_next"), adapter=adapter)
    assert_close(run(engine.model)[0], run(build(merged))[0])


def test_mlx_lms_adapter_on_interleaved_projections(tiny_folder, tmp_path):
    base = qn.convert(tiny_folder("next"), tmp_path / "base", 4)
    factors = {}
    for name, rows in (("qkvz", 640), ("ba", 8)):
        module = f"model.layers.1.linear_attn.in_proj_{name}"
        factors |= tiny.random_tensors({f"{module}.lora_a": (64, 2), f"{module}.lora_b": (2, rows)})
    parameters = {"rank": 2, "scale": 0.3, "dropout": 0.1}
    adapter = save(tmp_path / "a", {"num_layers": 3, "lora_parameters": parameters}, factors)
    assert_close(logits(base, adapter), tuning.mlx_lm_logits(base, adapter))


def test_an_older_pefts_transposed_experts_are_read(tmp_path):
    tensors, experts, changes = load_file(PEFT / "adapter_model.safetensors"), 4, {}
    for name in (x for x in tensors if x.endswith("experts.lora_A.weight")):
        partner = name.replace("lora_A", "lora_B")  # At rank 1, their layouts are transposes.
        assert len(tensors[name]) == experts
        changes |= {name: tensors[partner].T, partner: tensors[name].T}
    assert len(changes) == 8
    assert_close(
        logits(DEMO_FOLDER, edited(PEFT, tmp_path / "a", (), changes)), stored_logits("peft")
    )


def test_a_table_that_peft_saved_replaces_the_models(tmp_path):
    table = tiny.random_tensor("table", (1024, 128))
    name = "base_model.model.model.language_model.embed_tokens.base_layer.weight"
    checkpoint = checkpoint_with(DEMO_FOLDER, edited(PEFT, tmp_path / "a", (), {name: table}))
    assert checkpoint.weights.dtype == mx.bfloat16
    for tied in ("embed_tokens", "lm_head"):
        assert np.array_equal(checkpoint.weights[f"{tied}.weight"].arrays[0], table)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def pair(module):
    return {f"{module}.lora_A.weight": zeros(2, 128), f"{module}.lora_B.weight": zeros(128, 2)}


@pytest.mark.parametrize(
    ("source", "config", "tensors", "words"),
    [
        (MLX_LM, {"fine_tune_type": "dora"}, {}, 'fine_tune_type: "dora"'),
        (MLX_LM, {"fine_tune_type": "full", "lora_parameters": None}, {}, '"full"'),
        (MLX_LM, {"lora_parameters": {"alpha": 16}}, {}, "lora_parameters.scale"),
        (MLX_LM, {}, pair(Q), "q_proj.lora_A.weight, which is not"),
        (PEFT, {"peft_type": "IA3"}, {}, "IA3"),
        (PEFT, {"use_dora": True}, {}, "use_dora"),
        (PEFT, {"bias": "all"}, {}, "bias"),
        (PEFT, {"lora_bias": True}, {}, "lora_bias"),
        (PEFT, {"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        (PEFT, {"init_lora_weights": "pissa_niter_4"}, {}, "pissa_niter_4"),
        (PEFT, {"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        (PEFT, {"use_a_later_variant": True}, {}, "use_a_later_variant"),
        (PEFT, {"lora_alpha": "6"}, {}, "lora_alpha"),
        (PEFT, {"r": 0}, {}, "a rank"),
        (PEFT, {"r": 8}, {}, "at rank 2, and its config says 8"),
        (PEFT, {"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        (PEFT, {"peft_version": "0.18.0"}, {}, "transposed"),
        (PEFT, {}, pair("base_model.model.model.visual.merger.fc"), r"vision tower \(.*merger"),
        (PEFT, {}, pair(Q.replace(".3.", ".7.")), "no matrix for .*layers.7.self_attn.q_proj"),
        (PEFT, {}, pair("model.language_model.layers.0.linear_attn.out_proj"), "twice"),
        (PEFT, {}, pair("model.layers.0.linear_attn.conv1d"), "convolution"),
        (PEFT, {}, pair("model.layers.0.mlp.experts.4.up_proj"), "no matrix for .*experts.4"),
        (PEFT, {}, {f"{Q}.lora_A.weight": zeros(2, 96)}, r"q_proj.lora_A.weight \(2, 96\)"),
        (PEFT, {}, {f"{Q}.lora_B.weight": zeros(512, 3)}, r"q_proj.*\(512, 3\)"),
        (PEFT, {}, {f"{Q}.lora_B.weight": None}, "q_proj.lora_A.weight without its partner"),
        (PEFT, {}, {f"{Q}.lora_magnitude_vector": zeros(512)}, "lora_magnitude_vector"),
        (PEFT, {}, {"base_model.model.lm_head.weight": zeros(1030, 128)}, "lm_head.weight"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, source, config, tensors, words):
    with pytest.raises(qn.QNextError, match=f"The adapter .*{words}"):
        qn.load("demo", adapter=edited(source, tmp_path / "a", config, tensors))


def test_it_is_found_by_folder_file_or_hub_name(tmp_path, hub_cache, monkeypatch):
    hub_cache("someone/pirate", PEFT)
    assert open_adapter("someone/pirate").name == "someone/pirate"
    monkeypatch.chdir(shutil.copytree(MLX_LM, tmp_path / "a"))
    early = shutil.copy("adapters.safetensors", "0000100_adapters.safetensors")
    for name in (".", "adapters.safetensors", "adapter_config.json"):
        assert open_adapter(name).name == str((tmp_path / "a").resolve())
    assert open_adapter(open_adapter(early).name).file.name == early
    for name, words in (("", "Name"), ("absent", "no adapter"), (DEMO_FOLDER, "no adapter_config")):
        with pytest.raises(qn.QNextError, match=words):
            open_adapter(name)


@pytest.mark.parametrize("adapter", [MLX_LM, PEFT])
def test_the_estimate_counts_the_merged_pairs(adapter):
    def estimated_and_held(adapter):
        before, checkpoint = mx.get_active_memory(), checkpoint_with(DEMO_FOLDER, adapter)
        size = checkpoint.weights.loaded_size(mx.float32)
        model = build_model(checkpoint, mx.float32)
        del checkpoint  # At this size, its identity is as large as the adapter.
        mx.synchronize()
        return np.array([size, mx.get_active_memory() - before]), model

    estimated, held = estimated_and_held(adapter)[0] - estimated_and_held(None)[0]
    assert 0.9 < estimated / held < 1.1


@pytest.fixture(scope="module")
def tuned():
    return qn.load("demo", adapter=MLX_LM, dtype="float32", speculate=False)


def test_saved_state_belongs_to_its_adapter(tuned, tmp_path):
    messages = [user("Hi")]
    tuned.chat(messages, max_tokens=1)
    tuned.save_session(tmp_path / "chat", messages)
    loading = json.loads((tmp_path / "chat.json").read_text())["loading"]
    assert loading["adapter"] == str(MLX_LM.resolve())
    qn.load("demo", **loading).load_session(tmp_path / "chat")
    rescaled = edited(MLX_LM, tmp_path / "a", {"lora_parameters": {"scale": 5}})
    for other in (None, rescaled):
        with pytest.warns(qn.SessionWarning, match="another"):
            qn.load("demo", adapter=other, dtype="float32").load_session(tmp_path / "chat")


def test_speculation_and_batching_stay_exact(tuned):
    options, prompts = {"temperature": 0, "max_tokens": 6}, ["Ahoy, matey!", "The"]
    alone = [tuned.generate(prompt, **options).tokens for prompt in prompts]
    drafting = qn.load("demo", adapter=MLX_LM, dtype="float32", speculate=2)
    reply = drafting.generate(prompts[0], **options)
    assert reply.usage.draft_tokens and reply.tokens == alone[0]
    model = tuned.model
    rows = mx.array([tuning.TOKENS[:3], tuning.TOKENS[3:6]])
    batch = ModelCache.join([model.new_cache(), model.new_cache()])
    together = model.logits(model.forward(ForwardBatch(rows), batch).hidden_states)
    assert_close(together[1], run(model, [tuning.TOKENS[3:6]])[0])


@pytest.mark.parametrize("tool", ["mlx_lm", "peft"])
def test_a_baked_adapter_runs_in_mlx_lm(tmp_path, monkeypatch, tool):
    from mlx_lm.utils import load_model

    monkeypatch.setattr(writer, "BLOCK_ELEMENTS", 11_000)  # Blocks then straddle experts.
    baked = qn.convert("demo", tmp_path / "b", None, dtype="float32", adapter=tuning.STORED / tool)
    assert_close(load_model(baked)[0](mx.array([tuning.TOKENS]))[0], stored_logits(tool))
    card = (baked / "README.md").read_text()
    assert "a LoRA adapter merged in" in card and str(tuning.STORED) not in card


def test_baking_into_the_same_width_changes_only_adapted_matrices(tiny_folder, tmp_path):
    adapter, _ = random_adapter("dense", tmp_path, lambda module: module.endswith("k_proj"))
    base = qn.convert(tiny_folder("dense"), tmp_path / "base", 8)
    with pytest.warns(UserWarning, match="second time"):
        baked = open_tensors(qn.convert(base, tmp_path / "baked", 8, adapter=adapter))
    changed = [name for name, x in open_tensors(base).items() if not mx.array_equal(x, baked[name])]
    assert {name.split(".")[-2] for name in changed} == {"k_proj"}


def test_a_conversion_resumes_only_with_the_same_adapter(tmp_path):
    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    def first_progress(adapter):
        with pytest.raises(KeyboardInterrupt):
            qn.convert("demo", tmp_path / "out", adapter=MLX_LM, progress=stop)
        seen = []
        qn.convert("demo", tmp_path / "out", adapter=adapter, progress=lambda n, _: seen.append(n))
        shutil.rmtree(tmp_path / "out")
        return seen[0]

    assert first_progress(MLX_LM) > 0
    with pytest.warns(UserWarning):
        assert (
            first_progress(edited(MLX_LM, tmp_path / "a", {"lora_parameters": {"scale": 5}})) == 0
        )


@pytest.mark.parametrize("name", ["dense", "llama"])
@pytest.mark.thinned(2)
def test_calibration_sees_the_adapted_model(tiny_folder, tmp_path, name, monkeypatch):
    adapter, merged = random_adapter(name, tmp_path, bool)
    (text := tmp_path / "text").write_text("word " * 14)
    seen = watch_calibration(monkeypatch)
    qn.convert(merged, tmp_path / "expected", 8, calibrate=text)
    expected = dict(seen)
    seen.clear()
    qn.convert(tiny_folder(name), tmp_path / "found", 8, calibrate=text, adapter=adapter)
    assert expected and seen.keys() == expected.keys()
    for key, inputs in seen.items():  # The merges differ in their last bits, which tips roundings.
        assert_close(inputs.importance, expected[key].importance, 0.05)


def test_a_model_that_runs_through_mlx_lm_takes_only_its_adapters(qwen2_folder, tmp_path):
    module = "model.layers.1.mlp.up_proj"
    factors = tiny.random_tensors({f"{module}.lora_a": (64, 2), f"{module}.lora_b": (2, 96)})
    config = {"num_layers": 2, "lora_parameters": {"rank": 2, "scale": 3, "dropout": 0}}
    adapter = save(tmp_path / "a", config, factors)
    expected = tuning.mlx_lm_logits(qwen2_folder, adapter)[-1]
    baked = qn.convert(qwen2_folder, tmp_path / "baked", None, adapter=adapter)
    for engine in (qn.load(qwen2_folder, adapter=adapter), qn.load(baked)):
        assert_close(engine.forward(tuning.TOKENS).logits, expected)
    narrow = edited(adapter, tmp_path / "b", (), {f"{module}.lora_b": zeros(2, 64)})
    for other, words in ((PEFT, "PEFT"), (MLX_LM, "no matrix for"), (narrow, "up_proj.lora_b")):
        with pytest.raises(qn.QNextError, match=words):
            qn.load(qwen2_folder, adapter=other)


def random_mlx_lm_adapter(base, folder):
    """With a pair for every matrix of the layers, the embedding and any LM head."""
    factors, keys = {}, []
    for name, spec in checkpoint_with(base, None).weights.table.items():
        if spec.quantizable:
            module = ("" if "lm_head" in name else "model.") + name.removesuffix(".weight")
            outputs, inputs = spec.shape[::-1] if "embed" in name else spec.shape
            shapes = {f"{module}.lora_a": (inputs, 2), f"{module}.lora_b": (2, outputs)}
            factors, keys = factors | tiny.random_tensors(shapes), [*keys, module]
    parameters = {"rank": 2, "scale": 0.1, "dropout": 0.0, "keys": keys}
    save(folder, {"num_layers": 2, "lora_parameters": parameters}, factors)


@pytest.mark.parametrize(
    ("name", "bits", "make"),
    [
        ("llama", None, random_mlx_lm_adapter),
        ("qwen3", 4, random_mlx_lm_adapter),
        pytest.param(
            "llama", 4, functools.partial(tuning.train_mlx_lm, layers=2), marks=pytest.mark.lengthy
        ),
    ],
)
def test_a_plain_model_agrees_with_mlx_lm_on_its_adapter(tiny_folder, tmp_path, name, bits, make):
    base, adapter = qn.convert(tiny_folder(name), tmp_path / "base", bits), tmp_path / "adapter"
    make(base, adapter)
    expected, engine = tuning.mlx_lm_logits(base, adapter), qn.load(base, adapter=adapter)
    assert isinstance(engine.model, Model)
    assert_close(run(engine.model, prefill_then_steps(tuning.TOKENS, 10))[0], expected)
    assert relative_error(logits(base), expected) > 0.003
    assert_close(logits(qn.convert(base, tmp_path / "baked", None, adapter=adapter)), expected)


def test_a_stored_copy_of_a_tied_lm_head_is_dropped(tiny_folder, tmp_path):
    plain, tensors, adapter = tiny_folder("qwen3"), tiny.tensors_of("qwen3"), tmp_path / "adapter"
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    base = tiny.write(tmp_path / "base", tiny.ALL_CONFIGS["qwen3"], tensors)
    random_mlx_lm_adapter(plain, adapter)
    assert_close(logits(base, adapter), tuning.mlx_lm_logits(base, adapter))
    assert qn.load(base).memory.footprint == qn.load(plain).memory.footprint
    assert "lm_head.weight" not in open_stored(qn.convert(base, tmp_path / "converted"))


def test_a_peft_adapter_that_does_not_fit_a_llama_is_refused_by_name(tiny_folder, tmp_path):
    adapter = save(tmp_path / "a", PEFT_CONFIG, pair(Q))
    with pytest.raises(qn.QNextError, match=r"no matrix for .*layers\.3"):
        qn.load(tiny_folder("llama"), adapter=adapter)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("demo", tuning.PEFT_OPTIONS),
        ("demo", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("demo", {"target_modules": ["lm_head"], "target_parameters": tuning.EXPERTS[1:2]}),
        ("next", {"target_modules": "all-linear"}),
        ("llama_biased", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "use_rslora": True}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("next", tuning.PEFT_OPTIONS),
        (
            "dense",
            {"target_modules": r".*language_model.*proj\w*", "alpha_pattern": {"up_proj": 3}},
        ),
        ("dense_text", {"target_modules": "all-linear", "init_lora_weights": "orthogonal"}),
    ],
)
def test_the_installed_peft_agrees(tiny_folder, tmp_path, name, options):
    folder = DEMO_FOLDER if name == "demo" else tiny_folder(name)
    tuning.train_peft(folder, tmp_path / "a", options, steps=3)
    found = logits(folder, tmp_path / "a")
    assert_close(found, tuning.peft_logits(folder, tmp_path / "a"))
    assert relative_error(logits(folder), found) > 0.003
