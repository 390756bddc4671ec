"""Running the commands, as processes and in process."""

import io
import subprocess
import sys

import pexpect
import pytest

from mlx_qnext.cli.main import main
from mlx_qnext.cli.repl.commands import obey
from mlx_qnext.cli.repl.conversation import text_of

COMMAND = [sys.executable, "-m", "mlx_qnext"]
READING = "\x1b[?2004h"  # The editor turns bracketed paste on.


def cli(*arguments, piped=b"", command=COMMAND):
    done = subprocess.run([*command, *map(str, arguments)], input=piped, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def say(chat, *lines):
    for line in lines:
        obey(chat, line)
    return [text_of(message) for message in chat.conversation.messages]


def in_process(capsys, *arguments):
    """Like `cli`, without the cost of a new process."""
    with pytest.raises(SystemExit) as ended:
        main([*map(str, arguments)])
    return ended.value.code, *capsys.readouterr()


def type_in(child, keys):
    child.send(keys)
    child.expect_exact(READING)
    return child.before


def leave(child):
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0
