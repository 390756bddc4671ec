import sys

import pexpect
import pytest

from tests.support.terminal import READING


@pytest.fixture
def terminal(monkeypatch):
    """A function that starts the chat under a real pseudo-terminal."""
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.setenv("TERM", "xterm")
    children = []

    def start(*arguments):
        command = ["-m", "mlx_qnext", "chat", *map(str, arguments), "--temperature", "0"]
        child = pexpect.spawn(
            sys.executable,
            command,
            timeout=60,
            encoding="utf-8",
            dimensions=(24, 100),
        )
        children.append(child)
        child.expect_exact(READING)
        return child

    yield start
    for child in children:
        child.close(force=True)
