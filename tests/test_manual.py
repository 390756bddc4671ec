"""The manual's whole programs run, and print what it leads a reader to expect."""

import re

import pytest

from tests.support.paths import ROOT

PRINTED = {
    ("python.md", 0): r"68.*Ada",
    ("python.md", 1): r"31.*42.*the red cat",
    ("tools.md", 0): r"(?i)sunny",
    ("tools.md", 1): r"mood='(happy|sad)' is_question=(True|False)",
}


def programs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return [block for block in blocks if 'with qn.load("demo")' in block]


def test_no_program_is_left_out():
    pages = {page for page, _ in PRINTED}
    assert {(page, n) for page in pages for n in range(len(programs(page)))} == {*PRINTED}


@pytest.mark.thinned(4)
@pytest.mark.parametrize(("page", "index"), PRINTED)
def test_a_program(page, index, capsys):
    exec(programs(page)[index], {"__name__": "__main__"})
    assert re.search(PRINTED[page, index], capsys.readouterr().out, re.DOTALL)
