import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.text.tokenizer import Tokenizer

from .builders import QWEN_CONFIG, byte_level, qwen_tokenizer, save, sentencepiece

seeded = settings(derandomize=True, deadline=None, database=None)
BYTE_LEVEL, SENTENCEPIECE = byte_level(), sentencepiece()


def test_control_tokens_are_recognised_and_nothing_is_added():
    tokenizer = qwen_tokenizer()
    expected = [tokenizer.token_id("<think>"), tokenizer.token_id("<|im_end|>")]
    assert tokenizer.encode("<think><|im_end|>") == expected
    assert tokenizer.encode_prompt("<think><|im_end|>") == expected
    assert tokenizer.token_id("<absent>") is None
    assert tokenizer.size == BYTE_LEVEL.get_vocab_size()


def test_a_raw_prompt_gets_one_bos_and_no_eos():
    tokenizer = Tokenizer(SENTENCEPIECE, {})
    assert tokenizer.encode_prompt("the") == [1, *tokenizer.encode("the")]
    assert tokenizer.encode_prompt("<s>the") == tokenizer.encode("<s>the")
    assert tokenizer.encode_prompt("") == [1]


def test_stop_tokens():
    tokenizer = qwen_tokenizer()
    assert tokenizer.stop_tokens == set(tokenizer.encode("<|im_end|><|endoftext|>"))
    assert Tokenizer(SENTENCEPIECE, {"eos_token": {"content": "</s>"}}).stop_tokens == {2}
    assert Tokenizer(SENTENCEPIECE, {}).stop_tokens == set()


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    assert len(Tokenizer.from_folder(save(tmp_path, backend)).encode("1234567")) == 7


def test_the_configs_split_wins(tmp_path):
    pattern = QWEN_CONFIG["pretokenize_regex"]
    resaved = byte_level(pattern.replace(r"\p{M}", ""))
    tokenizer = Tokenizer.from_folder(save(tmp_path, resaved, pretokenize_regex=pattern))
    assert tokenizer.encode("नमस्ते") == BYTE_LEVEL.encode("नमस्ते").ids != resaved.encode("नमस्ते").ids


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_next"])
def test_the_model_type_corrects_the_split_if_the_config_has_none(tmp_path, model_type):
    resaved = byte_level(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    (save(tmp_path, resaved) / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    right = resaved if model_type == "qwen3_next" else BYTE_LEVEL
    assert Tokenizer.from_folder(tmp_path).encode("नमस्ते") == right.encode("नमस्ते").ids
    assert resaved.encode("नमस्ते").ids != BYTE_LEVEL.encode("नमस्ते").ids


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", "{}"),
        ("tokenizer.json", '{"model": '),
        ("tokenizer_config.json", "["),
        ("tokenizer_config.json", '{"pretokenize_regex": "("}'),
    ],
)
def test_missing_and_damaged_files(tmp_path, name, content):
    path = save(tmp_path, BYTE_LEVEL) / name
    path.unlink()
    if content is not None:
        path.write_text(content)
    with pytest.raises(QNextError, match=name):
        Tokenizer.from_folder(tmp_path)


def test_a_text_far_over_the_limit_is_refused_from_its_start():
    # The lone surrogate would be another error, if the end were tokenized.
    with pytest.raises(ContextError, match="at least 65,520 tokens"):
        qwen_tokenizer().check_length("7" * 3_000_000 + "\udcff", 1000)
    text = "<|endoftext|>" * 20_000
    qwen_tokenizer().check_length(text, 20_000)


def test_a_lone_surrogate_is_refused():
    with pytest.raises(QNextError, match="not valid Unicode"):
        qwen_tokenizer().encode("a\udcff")


def test_ids_beyond_the_vocabulary_decode_to_nothing():
    tokenizer = qwen_tokenizer()
    first, *rest = tokenizer.encode("🙂")
    assert tokenizer.decode([first, tokenizer.size, 2**40, -1, *rest]) == "🙂"


@seeded
@given(st.lists(st.integers(0, BYTE_LEVEL.get_vocab_size() + 5), max_size=30))
def test_any_byte_level_tokens_decode_as_in_the_library(ids):
    assert qwen_tokenizer().decode(ids) == BYTE_LEVEL.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("backend", [BYTE_LEVEL, SENTENCEPIECE], ids=["bytes", "pieces"])
@seeded
@given(
    st.lists(
        st.sampled_from([*" a\né你🙂\ufffd", " the", "</s>"]) | st.integers(0, 0xD7FF).map(chr)
    )
)
def test_streaming_never_splits_a_character(backend, parts):
    ids = backend.encode("".join(parts), add_special_tokens=False).ids
    decoder = Tokenizer(backend, {}).decoder()
    assert "".join(map(decoder.feed, ids)) == backend.decode(ids, skip_special_tokens=False)
    assert decoder.finish() == ""


def test_invalid_bytes_are_not_held_back():
    decoder = Tokenizer(SENTENCEPIECE, {}).decoder()
    lead = SENTENCEPIECE.token_to_id("<0xE4>")
    assert [decoder.feed(lead) for _ in range(3)] == ["", "\ufffd", "\ufffd"]
    assert decoder.finish() == "\ufffd"


def test_a_marked_token_stays_text_even_if_the_vocabulary_holds_it():
    tokenizer = Tokenizer(SENTENCEPIECE, {})
    (tokens,) = tokenizer.encode_marked(["a <#/s> b</s>"], "#")
    assert tokens.count(2) == 1
    assert tokenizer.decode(tokens) == "a </s> b</s>"


def test_nothing_heavy_is_imported():
    code = (
        "import sys, mlx_qnext.text.parsing.reply, mlx_qnext.text.template;"
        "assert not {'jinja2', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("build", [byte_level, sentencepiece])
def test_token_bytes_spell_the_text(build):
    tokenizer = Tokenizer(build(), {})
    data = b"".join(map(tokenizer.token_bytes, tokenizer.encode(" the 🙂 é<think>")))
    assert data == " the 🙂 é<think>".encode()
    assert tokenizer.token_bytes(tokenizer.size) == tokenizer.token_bytes(-1) == b""
