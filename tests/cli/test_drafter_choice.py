"""Which block drafter the commands use: the flag's, a saved chat's, or the published one."""

import io
import shutil
import signal
import sys

import pytest

from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.cli.options import LoadFlags
from tests.support.drafters import TRAINED
from tests.support.hub import files_of
from tests.support.terminal import Terminal, in_process

PUBLISHED = "z-lab/Qwen3.8-27B-DFlash2"


@pytest.fixture
def known_model(mock_hub, tmp_path):
    """`demo` under a release's name, with its drafter on the hub."""
    mock_hub.publish(PUBLISHED, files_of(TRAINED))
    return str(shutil.copytree(DEMO_FOLDER, tmp_path / "Qwen3.8-27B-4bit"))


def drafter_of(model, may_ask=False, **flags):
    with LoadFlags(flags).load(model, may_ask) as engine:
        return engine.speculator and engine.speculator.draft_model.name


@pytest.mark.lengthy
def test_chat_offers_the_published_drafter_and_every_command_then_uses_it(
    known_model, mock_hub, monkeypatch, capsys
):
    assert drafter_of(known_model) == "mtp" and not mock_hub.requests
    monkeypatch.setattr(sys, "stdin", Terminal("y\n"))
    assert drafter_of(known_model, may_ask=True) == "dflash2"
    assert f"Fetch {PUBLISHED} (0.6 MB)?" in capsys.readouterr().err
    assert drafter_of(known_model) == "dflash2"
    assert drafter_of(known_model, draft="off") == drafter_of(known_model, mtp="demo") == "mtp"
    assert drafter_of(known_model, speculate=False) is None


def test_a_declined_drafter_is_not_offered_again(known_model, mock_hub, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", Terminal("n\ny\n"))
    assert [drafter_of(known_model, may_ask=True) for _ in range(2)] == ["mtp"] * 2
    assert capsys.readouterr().err.count("Fetch") == 1 and not mock_hub.downloads()


def test_a_drafter_that_would_not_fit_is_not_offered(known_model, monkeypatch, capsys):
    monkeypatch.setattr("mlx_qnext.checkpoint.hub.download_size", lambda name: 4 * 10**9)
    assert drafter_of(known_model, may_ask=True, memory="1GB") == "mtp"
    assert "Fetch" not in capsys.readouterr().err


def test_a_resumed_chat_keeps_its_drafter_while_that_can_run(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(TRAINED, tmp_path / "drafter")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def chat(*flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
        status, _, said = in_process(capsys, "chat", "--max-tokens", 2, "--save", *flags)
        assert not status, said
        return said

    chat("demo", "--draft", folder)
    assert f"Drafting with {folder}" in chat("--resume")
    shutil.rmtree(folder)
    assert f"without the drafter {folder}" in chat("--resume")


def test_a_resumed_chat_says_that_its_drafter_has_left_the_cache(mock_hub, capsys):
    assert LoadFlags().plan("demo", drafter="Some/Drafter").drafter is None
    assert "without the drafter Some/Drafter, which is not downloaded" in capsys.readouterr().err


def test_a_split_refuses_a_drafter(capsys):
    status, _, said = in_process(
        capsys, "generate", "demo", "Hi", "--split", "tensor", "--draft", TRAINED
    )
    assert status == 1 and "Leave out --draft" in said
