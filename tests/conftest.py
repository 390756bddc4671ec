import functools
import os
import signal
import time
from collections import Counter

import pytest
from huggingface_hub import constants
from hypothesis import settings
from mlx.utils import tree_flatten

import mlx_qnext as qn
from tests.support import tiny
from tests.support.hub import serving

# Some GPUs would otherwise multiply float32 with ten bits of precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """A job in the background inherits an ignored Ctrl-C, and would pass that on to its own."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if thinned := item.get_closest_marker("thinned"):
            if seen[item.function] % thinned.args[0]:
                item.add_marker("lengthy")
            seen[item.function] += 1


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A function from a name in `tiny.ALL_CONFIGS` to its folder, which tests must not change."""

    @functools.cache
    def folder(name):
        config, tensors = tiny.ALL_CONFIGS[name], tiny.tensors_of(name)
        return tiny.write(tmp_path_factory.mktemp(name), config, tensors)

    return folder


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    from mlx_lm.models import llama

    parameters = tree_flatten(llama.Model(llama.ModelArgs.from_dict(tiny.LLAMA)).parameters())
    tensors = tiny.random_tensors({name: x.shape for name, x in parameters})
    return tiny.write(tmp_path_factory.mktemp("llama"), tiny.LLAMA, tensors)


@pytest.fixture(scope="session")
def shallow_folder(tmp_path_factory):
    """One layer of each kind, for tests that need very many passes."""
    config = tiny.CONFIGS["dense_text"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    shapes = {
        name.replace("layers.3.", "layers.1."): shape
        for name, shape in tiny.inventory("dense_text").items()
        if "layers.1." not in name and "layers.2." not in name
    }
    return tiny.write(tmp_path_factory.mktemp("shallow"), config, tiny.random_tensors(shapes))


@pytest.fixture(scope="session")
def demo():
    return qn.load("demo", dtype="float32")


@pytest.fixture(autouse=True)
def _private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache with the hub out of reach, and a function that puts a folder in it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(name, folder):
        repository, revision = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "a" * 40
        snapshot = repository / "snapshots" / revision
        snapshot.mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(revision)
        for file in folder.iterdir():
            (snapshot / file.name).symlink_to(file)
        return snapshot

    return add


@pytest.fixture
def mock_hub(hub_cache, monkeypatch):
    """A hub on loopback, with an empty cache. Nothing sleeps: `waits` has the seconds instead."""
    with serving() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_mock")
        monkeypatch.setattr(time, "sleep", hub.waits.append)
        yield hub


@pytest.fixture(scope="session")
def qwen2_folder(tmp_path_factory):
    """An architecture that runs through mlx-lm."""
    from mlx_lm.models import qwen2

    config = tiny.LLAMA | {"model_type": "qwen2", "num_key_value_heads": 2}
    parameters = tree_flatten(qwen2.Model(qwen2.ModelArgs.from_dict(config)).parameters())
    tensors = tiny.random_tensors({name: x.shape for name, x in parameters})
    return tiny.write(tmp_path_factory.mktemp("qwen2"), config, tensors)
