"""The chat shows every word of an answer, whatever Markdown surrounds it."""

import os
import random
import re
import sys

import pexpect
import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from mlx_qnext.cli.repl.markdown import render_markdown

# Each @ becomes a word of its own.
OPENINGS = ["", "", "- ", "* ", "3. ", "42) ", "> ", "  ", "    ", "\t", "# ", "| ", "```", "~~~ "]
OPENINGS += ["- " * 12, "> " * 70, "[@]: "]
PIECES = ["@", "@", "**@**", "_@", "~~@~~", "`@ | @`", "`", " | ", "[@](@)", '![@](@ "@")', "<@>"]
PIECES += ["<http://@>", "<!-- @ -->", "&@;", "\\@", "[bold]@", "[/@]", "漢字@", "$@$", "*", "["]
LINES = ["", "", "| @ | @ |\n|---|--:|", "|@" * 30 + "|\n" + "|-" * 30 + "|", "---", "===", "```"]


def answer(pick):
    """A text from `pick(choices)`, in which each word is one character, so it cannot be wrapped."""

    def line():
        openings = "".join(pick(OPENINGS) for _ in range(pick([0, 1, 1, 2])))
        return openings + " ".join(pick(PIECES) for _ in range(pick(range(5))))

    text = "\n".join(pick(LINES) if pick([0, 0, 1]) else line() for _ in range(pick(range(1, 9))))
    words = [chr(0x5000 + n) for n in range(text.count("@"))]
    return text.replace("@", "{}").format(*words), words


def shown(text, width=60):
    lines = render_markdown(Console(width=width), text)
    return ["".join(part.text for part in line).rstrip() for line in lines]


@given(st.data(), st.integers(8, 100))
def test_every_word_is_shown_once(data, width):
    text, words = answer(lambda choices: data.draw(st.sampled_from(choices)))
    assert sorted(re.findall("[\u5000-\u5aff]", "".join(shown(text, width)))) == words


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("3. three\n42. more", [" 3. three", " 42. more"]),
        ('![chart](a.png "Sales")', ["!chart (a.png Sales)"]),
        ("[é](http://a/é) <http://b/%41> &lt;", ["é (http://a/é) http://b/%41 &lt;"]),
        ("```py title=a\nx = 1\n```", ["py title=a", "x = 1"]),
        ("| a |\n| - |\n| 1 | ✓ |", ["| a |", "| - |", "| 1 | ✓ |"]),
        ("> one\n>\n> - two", ["▌ one", "▌", "▌  • two"]),
    ],
)
def test_what_a_parser_would_change_or_drop(text, rows):
    assert shown(text) == rows


def test_a_pipe_in_backticks_stays_in_its_cell():
    header, _, row = shown("| name | type | note |\n|-|-|-|\n| x | `int | None` | last |")
    assert row.split() == ["x", "int", "|", "None", "last"]
    assert row.index("last") == header.index("note")


def test_a_deep_list_is_still_a_list():
    text = "".join(f"{'  ' * n}- level{n}\n" for n in range(12)) + "\nThe end."
    assert shown(text) == [*(f"{'   ' * n} • level{n}" for n in range(12)), "", "The end."]


PLAYER = """
import pathlib, sys
from mlx_qnext import Reply, Usage
from mlx_qnext.cli.repl.display import reply_view

for text in pathlib.Path(sys.argv[1]).read_text().split("\\0"):
    with reply_view(True) as view:
        for start in range(0, len(text), 23):
            view._next_frame = 0
            view.add(Reply(text[start : start + 23], "", [], [], None, Usage(1)))
    print("END")
"""


def test_a_real_terminal_is_left_with_every_word_once(tmp_path):
    answers = [answer(random.Random(seed).choice) for seed in range(16)]
    (file := tmp_path / "answers").write_text("\0".join(text for text, _ in answers))
    settings = os.environ | {"TERM": "xterm", "LINES": "8", "COLUMNS": "40"}
    command = [sys.executable, ["-c", PLAYER, str(file)]]
    child = pexpect.spawn(*command, env=settings, timeout=120, encoding="utf-8", dimensions=(8, 40))
    screen = pyte.HistoryScreen(40, 8, history=100_000)
    pyte.Stream(screen).feed(child.read())
    assert child.wait() == 0
    rows = [*screen.history.top, *(screen.buffer[y] for y in range(8))]
    left = "".join(row[x].data for row in rows for x in range(40)).split("END")[:-1]
    found = [sorted(re.findall("[\u5000-\u5aff]", each)) for each in left]
    assert found == [words for _, words in answers]
