"""Text however it was saved."""

import random
import warnings

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mlx_qnext import QNextError
from mlx_qnext.util.files import decode_text, read_text


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example("¿Qué?", "utf-8")
@example("\x1b[31mred\x1b[0m", "utf-8")
def test_unicode_is_never_guessed_at(text, encoding):
    with warnings.catch_warnings(action="error"):
        assert decode_text(text.encode(encoding), "It") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Café – “naïve” 5 €", "cp1252"),
        ("café", "cp1252"),
        ("Grüße aus München", "cp1252"),
        ("今日は良い天気ですね。散歩に行きましょう。", "cp932"),
        ("今天天气很好，我们去散步吧。", "gb18030"),
        ("Hello there, how are you?", "utf_16_le"),
        ("Où est le café?", "utf_16_be"),
    ],
)
def test_another_encoding_is_read_with_a_warning(text, encoding, tmp_path):
    data = f"{text}\r\n".encode(encoding)
    with pytest.warns(match=f"read as {encoding}"):
        assert decode_text(data, "It") == f"{text}\n"
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(QNextError, match="UTF-8"):
        read_text(tmp_path / "config.json")


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        bytes(100),
        b"a.txt\0b.txt\0",
        b"\xff\xfe\xff",
        random.Random(0).randbytes(3000),
        "Привет, как дела? Сегодня хорошая погода.".encode("cp1251"),
    ],
    ids=["png", "zeros", "names", "cut-short", "noise", "cyrillic"],
)
def test_what_is_not_known_text_is_refused(data):
    with pytest.raises(QNextError, match="Save it as UTF-8"):
        decode_text(data, "It")
