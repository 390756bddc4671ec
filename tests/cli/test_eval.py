"""`mlx-qnext eval`, against the same figures worked out in NumPy from whole passes."""

import json
import shutil
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.bench import quality
from mlx_qnext.text.tokenizer import Tokenizer
from tests.support import run, tiny
from tests.support.terminal import in_process

TEXT = "The tide came in at four,\nand the path was gone. 路不见了。 " * 2


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "a text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "a text.txt"


@pytest.fixture
def evaluate(capsys):
    return partial(in_process, capsys, "eval")


def log_probabilities(folder, windows):
    model = qn.load(folder, dtype="float32", speculate=False).model
    logits = mx.concatenate([run(model, [window])[0][:-1] for window in windows])
    logits = np.array(logits).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("name", ["dense", "qwen3", "qwen2"])
def test_figures_equal_numpys(
    name, tiny_folder, llama_folder, qwen2_folder, text_file, evaluate, monkeypatch
):
    monkeypatch.setattr(quality, "_ROWS", 16)
    model = qwen2_folder if name == "qwen2" else tiny_folder(name)
    ids = Tokenizer.from_folder(model).encode(TEXT)[:110]
    windows = [ids[:40], ids[40:80], ids[80:]]
    targets = np.arange(107), np.concatenate([window[1:] for window in windows])
    ours, theirs = log_probabilities(model, windows), log_probabilities(llama_folder, windows)
    flags = ["--context", 40, "--max-tokens", 110, "--dtype", "float32", "--json"]
    code, out, _ = evaluate(model, "--text", text_file, "--against", llama_folder, *flags)
    assert code == 0
    assert json.loads(out) == pytest.approx(
        {
            "tokens": 107,
            "perplexity": np.exp(-ours[targets].mean()),
            "other_perplexity": np.exp(-theirs[targets].mean()),
            "kl": (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean(),
            "top1_agreement": (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean(),
        },
        rel=1e-4,
    )


def test_a_model_agrees_with_itself(llama_folder, text_file, evaluate):
    _, out, _ = evaluate(llama_folder, "--text", text_file, "--against", llama_folder)
    assert "0.00000 nats" in out and "100.00%" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_alone_it_gives_the_perplexity_of_score(llama_folder, text_file, evaluate, encoding):
    text_file.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    scores = qn.load(llama_folder).score(TEXT)
    _, out, _ = evaluate(llama_folder, "--text", text_file)
    tokens, perplexity = (float(line.split()[-1]) for line in out.splitlines())
    assert (tokens, perplexity) == pytest.approx((len(scores), np.exp(-np.mean(scores))), 1e-4)


def test_each_window_starts_with_the_bos_and_a_lone_token_is_left_out(llama_folder):
    from tokenizers import Tokenizer as Backend
    from tokenizers.processors import TemplateProcessing

    backend = Backend.from_file(str(llama_folder / "tokenizer.json"))
    plain = quality.text_windows(Tokenizer(backend, {}), "abcde", 2, 99)
    assert list(map(backend.decode, plain)) == ["ab", "cd"]
    backend.post_processor = TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 256)])
    a, b, c = map(backend.token_to_id, "abc")
    assert quality.text_windows(Tokenizer(backend, {}), "abc", 3, 99) == [[256, a, b], [256, c]]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (None, [], "Cannot read"),
        (b"", [], "is empty"),
        (b" \r\n", [], "is empty"),
        (b"a", [], "too short"),
        (b"ab\0cd", [], "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", [], "not UTF-8"),
        (b"a" * 600, ["--context", 600], "at most 512"),
        (b"words", ["--dtype", "int8"], "dtype must be"),
    ],
)
def test_bad_input_is_refused(content, flags, words, llama_folder, tmp_path, evaluate):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    code, out, err = evaluate(llama_folder, "--text", tmp_path / "text", *flags)
    assert (code, out) == (1, "") and words in err


def test_the_default_context_shrinks_to_the_models(llama_folder, text_file, evaluate):
    text_file.write_text("a" * 600)
    assert json.loads(evaluate(llama_folder, "--text", text_file, "--json")[1])["tokens"] == 598


def test_a_tokenizer_that_only_splits_differently_gives_way_to_the_others(
    llama_folder, text_file, tmp_path, evaluate
):
    resaved = shutil.copytree(llama_folder, tmp_path / "resaved")
    tokenizer = json.loads((resaved / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"]["add_prefix_space"] = True
    (resaved / "tokenizer.json").write_text(json.dumps(tokenizer))
    flags = ["--text", text_file, "--against", llama_folder]
    assert evaluate(resaved, *flags) == evaluate(llama_folder, *flags)


def test_models_that_cannot_be_compared_are_refused(llama_folder, text_file, tmp_path, evaluate):
    def refusal(other):
        code, _, err = evaluate(llama_folder, "--text", text_file, "--against", other)
        assert code == 1
        return err

    assert "different tokenizers" in refusal("demo")

    # Two tokens that the text does not have.
    swapped = shutil.copytree(llama_folder, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["X"], vocabulary["Y"] = vocabulary["Y"], vocabulary["X"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "different tokenizers" in refusal(swapped)

    tensors = tiny.load_file(llama_folder / "model.safetensors")
    tensors = {name: x[:300] if len(x) == tiny.VOCAB else x for name, x in tensors.items()}
    smaller = tiny.write(tmp_path / "smaller", tiny.LLAMA | {"vocab_size": 300}, tensors)
    assert "of 320 and 300 tokens" in refusal(smaller)
