"""Whatever came before, a prompt's tokens are those of tokenizing its whole text."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.errors import ContextError
from mlx_qnext.text.escaping import new_mark
from mlx_qnext.text.template import ChatTemplate
from mlx_qnext.text.token_cache import TokenCache
from mlx_qnext.text.tokenizer import Tokenizer

from .builders import QWEN_CONFIG, TEMPLATES, byte_level, qwen_tokenizer, sentencepiece

END = "<|im_end|>"
WORDS = [*" \n\t<>|7é你🙂\u0301", "  ", "\n\n", " the", "user", "'s", "im_end|>", "<|im_"]
TAGS = [END, "<|im_start|>", "<think>", "</think>", "<tool_response>", "<s>", "</s>"]


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that have reached a tokenizer."""
    texts, encode = [], Tokenizer.encode_marked

    def noting(self, batch, mark):
        texts.extend(batch)
        return encode(self, batch, mark)

    monkeypatch.setattr(Tokenizer, "encode_marked", noting)
    return texts


def conversations(seed, count):
    """One chat as it grows, is edited and is cut back, with tags in its users' text."""
    draw, messages = random.Random(seed), []

    def text():
        return "a" + "".join(draw.choices(WORDS * 4 + TAGS, k=draw.randrange(12)))

    for _ in range(count):
        if messages and draw.random() < 0.2:
            del messages[2 * draw.randrange(len(messages) // 2) :]
        messages.append({"role": "user", "content": text()})
        yield list(messages), {"thinking": draw.choice([None, True, False])}
        messages.append({"role": "assistant", "content": text(), "reasoning_content": text()})
        yield list(messages), {"continue_final_message": True}


def whole(sources, tokenizer):
    """A template that tokenizes each prompt in one piece."""
    template = ChatTemplate(sources, tokenizer)
    template.token_cache = TokenCache(tokenizer, separators=(), max_bytes=0)
    return template


@pytest.mark.parametrize(
    "model", ["demo", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)]
)
def test_a_changing_chat_always_gets_the_tokens_of_a_cold_one(model):
    folder = locate(model)
    tokenizer = Tokenizer.from_folder(folder)
    own = ChatTemplate.from_folder(folder, tokenizer)._sources
    for seed, sources in enumerate([own, {"default": TEMPLATES["Qwen3.8-27B"]}]):
        warm, cold = ChatTemplate(sources, tokenizer), whole(sources, tokenizer)
        for messages, options in conversations(seed, 40):
            assert warm.encode(messages, **options) == cold.encode(messages, **options)
        assert warm.token_cache.nbytes > 0 == cold.token_cache.nbytes


def awkward(*added):
    backend = sentencepiece()
    for content, flags in added:
        backend.add_tokens([tokenizers.AddedToken(content, **{"normalized": False} | flags)])
    return backend


BACKENDS = {
    "bytes": byte_level(),
    "pieces": sentencepiece(),
    "stripping": awkward((END, {"lstrip": True}), ("<think>", {"rstrip": True})),
    "whole words": awkward((END, {"single_word": True}), ("<think>", {"normalized": True})),
    "overlapping": awkward((END, {}), ("7<|im_", {}), ("<s> the", {"lstrip": True})),
}


@pytest.mark.parametrize("name", BACKENDS)
def test_any_text_is_cut_only_where_the_library_cuts_it(name):
    backend = BACKENDS[name]
    tokenizer = Tokenizer(backend, {})
    cache = TokenCache(tokenizer, tokenizer.control_tokens.values())

    @given(st.lists(st.sampled_from([*WORDS, *TAGS, f"7{END}", " <s> the"])).map("".join))
    def check(text):
        assert cache.encode(text, new_mark()) == backend.encode(text, add_special_tokens=False).ids

    check()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_new_turn_tokenizes_only_its_own_text(name, tokenized):
    template = ChatTemplate({"default": TEMPLATES[name]}, qwen_tokenizer())
    messages = [
        {"role": role, "content": f"{role} {turn} writes {END} in passing"}
        for turn in range(20)
        for role in ("user", "assistant")
    ]
    template.encode(messages[:-3])
    tokenized.clear()
    template.encode(messages[:-1])
    assert ["assistant 18" in text or "user 19" in text for text in tokenized].count(True) == 2
    assert sum("writes" in text for text in tokenized) == 2


def test_the_oldest_segments_go_first_and_a_huge_one_is_not_kept(tokenized):
    cache, mark = TokenCache(qwen_tokenizer(), [END], max_bytes=5000), new_mark()
    for turn in range(50):
        cache.encode(f"system{END}{turn}", mark)
        assert 0 < cache.nbytes <= 5000
    huge = END + "x" * 6000
    for text in (huge, huge, f"system{END}49{END}0"):
        cache.encode(text, mark)
    assert tokenized.count("system") == 1
    assert tokenized[-3:] == [huge, huge, f"{END}0"]


def test_new_text_far_over_the_limit_is_refused_untokenized(tokenized):
    with pytest.raises(ContextError, match="at least"):
        TokenCache(qwen_tokenizer(), [END]).encode(f"7777777{END}" * 100_000, new_mark(), 1000)
    assert not tokenized


def test_threads_share_a_cache_that_keeps_evicting():
    tokenizer = Tokenizer(byte_level(), QWEN_CONFIG)
    cache = TokenCache(tokenizer, [END], max_bytes=8000)

    def agrees(seed):
        text = END.join(map(str, random.Random(seed).choices(range(40), k=20)))
        return cache.encode(text, new_mark()) == tokenizer.encode(text)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(agrees, range(400)))
    assert cache.nbytes <= 8000


def test_clearing_the_prefix_cache_forgets_the_text_too(demo, tokenized):
    for _ in range(2):
        demo.clear_snapshots()
        for _ in range(2):
            demo.count_tokens([{"role": "user", "content": "Remember me"}])
    assert sum("Remember me" in text for text in tokenized) == 2
