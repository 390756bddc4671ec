"""Folders as people have them, and the errors for those that cannot work."""

import json
import shutil
import subprocess
import sys

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.hub_cache import cached_names
from mlx_qnext.engine.defaults import read_defaults
from tests.support import assert_close, run, tiny


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("moe"), tmp_path / "my model")


def edit_tensors(folder, change):
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), change(tensors))


def edit_config(folder, text=(), **top):
    config = json.loads((folder / "config.json").read_text()) | top
    config.get("text_config", config).update(text)
    (folder / "config.json").write_text(json.dumps(config))


def without(fragment):
    return lambda tensors: {name: x for name, x in tensors.items() if fragment not in name}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


def experts_one_by_one(tensors):
    result = without(".experts.")(tensors)
    for name in tensors.keys() - result.keys():
        stem, kind = name.rsplit(".", 1)
        names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, expert in enumerate(tensors[name]):
            for part, matrix in zip(names, mx.split(expert, len(names)), strict=True):
                result[f"{stem}.{number}.{part}.weight"] = matrix
    return result


def shard(folder, names=("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")):
    tensors, index = list(mx.load(str(folder / "model.safetensors")).items()), {}
    for number, name in enumerate(names):
        mx.save_safetensors(str(folder / name), part := dict(tensors[number :: len(names)]))
        index |= dict.fromkeys(part, name)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder / names[-1]


def assert_right(model):
    assert_close(run(qn.load(model).model)[0], tiny.reference("moe")["prefill"])


@pytest.mark.parametrize(
    "change",
    [
        without("mtp."),
        without("visual."),
        renamed("model.visual.", "vision_tower."),
        renamed("model.language_model.", "model."),
        renamed("model.language_model.", "language_model.model."),
        experts_one_by_one,
    ],
)
def test_every_packaging_gives_the_same_logits(folder, change):
    edit_tensors(folder, change)
    assert_right(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_that_has_been_around(folder, encoding):
    shard(folder)
    (folder / "._model-00001-of-00002.safetensors").write_bytes(b"\0\5\26\7")
    stale = {"weight_map": {"lm_head.weight": "../elsewhere/model-00009-of-00009.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    config = json.dumps(tiny.CONFIGS["moe"], indent=1).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(config.encode(encoding))
    assert_right(str(folder))


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def as_gguf(folder):
    (folder / "model.safetensors").rename(folder / "model.gguf")


def drop_one_expert(folder):
    edit_tensors(folder, lambda x: without("layers.1.mlp.experts.4.up")(experts_one_by_one(x)))


FAULTS = {
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "not valid JSON": lambda f: (f / "config.json").write_text('{"model_type": '),
    "no model_type": lambda f: (f / "config.json").write_text("{}"),
    "truncated": truncate,
    "damaged": lambda f: (f / "model.safetensors").write_bytes(b""),
    "LFS pointer": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.x"),
    "model.gguf": as_gguf,
    "00002-of-00002.safetensors is missing": lambda f: shard(f).unlink(),
    "in two files": lambda f: shutil.copy(f / "model.safetensors", f / "model2.safetensors"),
    "lacks the tensor layers.2.linear_attn.dt_bias": lambda f: edit_tensors(
        f, without("2.linear_attn.dt")
    ),
    "experts.4.up_proj": drop_one_expert,
    "such as layers.4": lambda f: edit_config(f, {"num_hidden_layers": 4}),
    "has shape": lambda f: edit_config(f, {"hidden_size": 128}),
    "head_dim must be": lambda f: edit_config(f, {"head_dim": "32"}),
    "has no vocab_size": lambda f: edit_config(f, {"vocab_size": None}),
    "hidden_act": lambda f: edit_config(f, {"hidden_act": "gelu"}),
    "'longrope'": lambda f: edit_config(f, {"rope_parameters": {"rope_type": "longrope"}}),
    "outside text_config": lambda f: edit_config(
        f, {"rope_parameters": {}}, rope_scaling={"type": "yarn"}
    ),
    "'hqq'": lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}),
    "Upgrade": lambda f: edit_config(f, mlx_qnext={"format": 2}),
    "'resnet' model": lambda f: edit_config(f, model_type="resnet"),
    "never runs": lambda f: edit_config(f, model_type="llama", model_file="model.py"),
    "tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(folder, words):
    FAULTS[words](folder)
    with pytest.raises(qn.QNextError, match=words):
        qn.load(folder)


def test_damaged_weights_are_an_error_and_not_nonsense(folder):
    name = "model.language_model.layers.1.linear_attn.dt_bias"
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name] * mx.nan})
    engine = qn.load(folder)
    for call in (engine.generate, engine.forward, engine.score):
        with pytest.raises(qn.QNextError, match="not a number"):
            call([1, 2])


@pytest.mark.parametrize(
    "name", ["", "nowhere", "/no/such/folder", "./a/b", "~nobody7/x", "x" * 300, None]
)
def test_a_name_that_is_nothing_is_refused(name):
    with pytest.raises(qn.QNextError, match="demo"):
        qn.load(name)


@pytest.mark.parametrize("option", [{"dtype": "int8"}, {"kernels": "cuda"}, {"prefill_chunk": 0}])
def test_a_bad_load_option_is_refused(option):
    with pytest.raises(qn.QNextError, match=next(iter(option))):
        qn.load("demo", **option)


def test_a_cached_name_loads_offline_and_half_a_download_does_not(folder, hub_cache):
    last_shard = shard(folder)
    snapshot = hub_cache("Some/Model", folder)
    assert_right("Some/Model")
    assert cached_names() == ["Some/Model"]
    (snapshot / last_shard.name).unlink()
    assert hub.cached_folder("Some/Model") is None
    with pytest.raises(qn.QNextError, match=r"is missing|did not deliver"):
        qn.load("Some/Model")


def test_running_and_converting_import_neither_transformers_nor_torch(tiny_folder, tmp_path):
    program = (
        "import sys, mlx_qnext as qn, mlx_qnext.cli.main\n"
        "for n, model in enumerate(sys.argv[2:]):\n"
        "    engine = qn.load(qn.convert(model, sys.argv[1] + str(n)))\n"
        "    engine.chat([{'role': 'user', 'content': 'Hi'}], max_tokens=1)\n"
        "print({'transformers', 'torch', 'mlx_lm'} & sys.modules.keys())"
    )
    models = ["demo", tiny_folder("llama"), tiny_folder("qwen3")]
    command = [sys.executable, "-c", program, tmp_path / "out", *models]
    assert subprocess.check_output(command, text=True) == "set()\n"


def test_more_shards_than_the_limit_on_open_files(folder):
    shard(folder, [f"model-{n + 1:05}-of-00060.safetensors" for n in range(60)])
    script = 'ulimit -Sn 40; "$0" -c "import sys, mlx_qnext; mlx_qnext.load(sys.argv[1])" "$1"'
    assert subprocess.run(["sh", "-c", script, sys.executable, folder]).returncode == 0


@pytest.mark.parametrize(
    ("generation", "temperature"),
    [({}, 1.0), ({"top_k": 5}, 1.0), ({"do_sample": False}, 0.0), ({"temperature": 0.6}, 0.6)],
)
def test_a_hybrid_is_greedy_only_if_its_checkpoint_says_so(folder, generation, temperature):
    (folder / "generation_config.json").write_text(json.dumps(generation))
    assert read_defaults(folder, tiny.CONFIGS["moe"]).sampling["temperature"] == temperature
