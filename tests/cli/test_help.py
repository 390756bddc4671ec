"""`--help` and shell completion."""

import re
import shutil

import pytest
import typer.main

from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.names import library_folder
from mlx_qnext.cli.main import app
from tests.support.terminal import in_process


@pytest.mark.parametrize("columns", [60, 80])
def test_help_shows_every_flag_whole_and_no_python_type(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        code, text, _ = in_process(capsys, *name.split(), "--help")
        flags = {flag for x in command.params for flag in (*x.opts, *x.secondary_opts)}
        assert code == 0 and {x for x in flags if x[0] == "-"} <= {*re.findall(r"-[\w-]+", text)}
        assert not re.search(r"<\w.*>|…|\w\.\.\.", text), name
        assert max(map(len, text.splitlines())) <= columns


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pu", "pull"),
        ("serve --idle", "--idle-unload"),
        ("serve demo qwen3.6", "qwen3.6-mine qwen3.6-27b qwen3.6-35b"),
        ("pull qwen3.6", "qwen3.6-27b qwen3.6-35b"),
        ("rm q", "qwen3.6-mine"),
        ("convert ./", ""),
    ],
)
def test_the_shell_completes_commands_flags_and_models(
    hub_cache, capsys, monkeypatch, typed, offered
):
    shutil.copytree(DEMO_FOLDER, library_folder() / "qwen3.6-mine")
    monkeypatch.setenv("_MLX_QNEXT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"mlx-qnext {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert in_process(capsys)[1].split() == offered.split()
