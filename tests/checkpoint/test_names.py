"""Short names, and the names of conversions in the library."""

import shutil

import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint import library
from mlx_qnext.checkpoint.hub import DEMO_FOLDER, locate
from mlx_qnext.checkpoint.names import library_folder
from mlx_qnext.checkpoint.source import Source
from tests.support.hub import files_of

REPOSITORY = "mlx-community/Qwen3.6-35B-A3B-4bit"


def test_a_short_name_loads_its_repository_and_a_session_records_that(mock_hub, tiny_folder):
    mock_hub.publish(REPOSITORY, files_of(tiny_folder("dense")))
    with qn.load("qwen3.6-35b") as engine:
        assert engine.session([], {}).model == REPOSITORY
    for spelling in ("Qwen3.6-35B", "qwen3.6-35b-a3b", "qwen3.6:35b"):
        assert locate(spelling) == locate(REPOSITORY)
    assert mock_hub.downloads() == ["model.safetensors"]
    assert library.model_names() == ["qwen3.6-35b"]


def test_a_folder_wins_over_a_conversion_and_that_over_a_short_name(
    hub_cache, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    downloaded = hub_cache(REPOSITORY, DEMO_FOLDER)
    assert locate("qwen3.6-35b") == downloaded
    converted = shutil.copytree(DEMO_FOLDER, library_folder() / "qwen3.6-35b")
    assert Source.find("qwen3.6-35b").name == str(converted)
    assert library.model_names() == [REPOSITORY, "qwen3.6-35b"]
    here = shutil.copytree(DEMO_FOLDER, tmp_path / "qwen3.6-35b")
    assert Source.find("qwen3.6-35b").name == str(here)
    assert [locate(name) for name in library.model_names()] == [converted, downloaded]


def test_a_mistyped_name_gets_a_suggestion(hub_cache):
    with pytest.raises(qn.QNextError, match=r"Did you mean qwen3\.8-27b"):
        qn.load("qwen38-27b")
