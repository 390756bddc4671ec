"""Which model `chat` opens when none is named."""

import sys

import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint import hub
from mlx_qnext.cli import choose
from tests.support.hub import files_of, refusal
from tests.support.terminal import Terminal


@pytest.mark.parametrize(("gigabytes", "size"), [(5.7, "4B"), (11.4, "9B"), (38, "35B")])
def test_the_suggestion_fits_the_machine(gigabytes, size):
    assert f"-{size}-" in choose.suggestion(gigabytes * 1e9)


def test_chat_prefers_the_last_qwen_and_then_a_cached_one(hub_cache, tiny_folder, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text('{"model_type": "llama"}')
    hub_cache("Some/Llama", tmp_path / "other")
    assert choose.choose_model() == "demo"
    hub_cache("Some/Qwen", tiny_folder("dense"))
    assert choose.choose_model() == "Some/Qwen"
    mine = qn.convert(tiny_folder("dense"), tmp_path / "mine")
    for used in (mine, "demo", tmp_path / "other"):
        choose.remember(str(used))
    assert choose.choose_model() == str(mine)
    mine.rename(tmp_path / "moved")
    assert choose.choose_model() == "Some/Qwen"


@pytest.mark.parametrize(("answer", "delivered"), [("n", True), ("y", False), ("y", True)])
def test_chat_asks_before_a_download_and_falls_back_to_demo(
    mock_hub, tiny_folder, monkeypatch, capsys, answer, delivered
):
    monkeypatch.setattr(choose, "suggestion", lambda budget: "Some/Qwen")
    mock_hub.publish("Some/Qwen", files_of(tiny_folder("dense")))
    if not delivered:
        mock_hub.fail("safetensors", refusal(403, "The owner says no."))
    monkeypatch.setattr(hub, "download_size", lambda name: 3_100_000_000)
    monkeypatch.setattr(sys, "stdin", Terminal(f"{answer}\n"))
    chosen, said = choose.choose_model(), capsys.readouterr().err
    assert "3.1 GB" in said and bool(mock_hub.requests) == (answer == "y")
    assert chosen == ("Some/Qwen" if answer == "y" and delivered else "demo")
    assert ("Opening demo" in said) == (chosen == "demo")
    assert ("The owner says no" in said) == (not delivered)
