"""Where a reply ends and how it is split, with a model that says what the test tells it to."""

from dataclasses import dataclass

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.engine.defaults import Defaults
from mlx_qnext.engine.loading import LoadedModel
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import ModelOptions
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.interface import ForwardOutput
from mlx_qnext.text.template import ChatTemplate
from mlx_qnext.text.tokenizer import Tokenizer
from tests.support import (
    tiny,
)

HI = [{"role": "user", "content": "Hi"}]


@dataclass
class Heard:
    tokens: tuple = ()

    def arrays(self):
        return []

    @property
    def lengths(self):
        return (len(self.tokens),)

    def reserve(self, *_):
        return self

    fork = compact = moved = reserve

    def holdings(self):
        return {}


class Scripted:
    """`speak` maps the reply's tokens so far to the next one. The runner-up is always token 0."""

    vocab_size = tiny.VOCAB
    recurrent = separate_lm_head = immutable_cache = True
    batches = reads_tokens = False

    def __init__(self, speak):
        self.speak, self.prompt_length, self.kernels = speak, 0, Kernels(None)

    def new_cache(self, capacity=0):
        return Heard()

    def forward(self, batch, cache):
        heard = (*cache.tokens, *batch.tokens[0].tolist())
        if batch.tokens.size > 1 or not cache.tokens:
            self.prompt_length = len(heard)
        logits = mx.zeros((1, 1, tiny.VOCAB))
        logits[..., 0], logits[..., self.speak(heard[self.prompt_length :])] = 49, 50
        return ForwardOutput(logits, Heard(heard))

    def logits(self, hidden_states):
        return hidden_states


@pytest.fixture
def tokenizer(tiny_folder):
    return Tokenizer.from_folder(tiny_folder("dense"))


@pytest.fixture
def saying(tiny_folder, tokenizer):
    def engine(script, context_length=400):
        tokens = tokenizer.encode(f"{script}<|im_end|>never!") if isinstance(script, str) else None
        model = Scripted((lambda said: tokens[len(said)]) if tokens else script)
        model.context_length = context_length
        template = ChatTemplate.from_folder(tiny_folder("dense"), tokenizer)
        settings = Defaults(frozenset(), {"temperature": 0}), MemoryPlan(), ModelOptions()
        return qn.DirectEngine(
            LoadedModel(ModelRunner(model), tokenizer, template, *settings, qn.Session([]), None)
        )

    return engine


def test_thinking_is_apart_and_the_stop_token_is_left_out(saying, tokenizer):
    reply = saying("Hmm.\n</think>\n\nYes.").chat(HI)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hmm.", "Yes.", "stop")
    assert reply.tokens == tokenizer.encode("Hmm.\n</think>\n\nYes.")
    assert reply.usage.completion_tokens == len(reply.tokens)


def test_streaming_never_splits_a_character(saying):
    pieces = list(saying("né 你好 🙂").stream(HI, thinking=False))
    assert "".join(piece.text for piece in pieces) == "né 你好 🙂"
    assert [piece.finish_reason for piece in pieces] == [None] * 15 + ["stop"]
    assert qn.Reply.join(pieces) == saying("né 你好 🙂").chat(HI, thinking=False)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": ["cd", "x"]}, "ab", "stop"),
        ({"stop": "efg"}, "abcdef", "stop"),
        ({"stop": "cde", "max_tokens": 4}, "abcd", "length"),
        ({"stop": "cd", "max_tokens": 4}, "ab", "stop"),
        ({"max_tokens": 1}, "a", "length"),
        ({"max_tokens": 0}, "", "length"),
    ],
)
def test_stop_strings_and_limits(saying, options, text, reason):
    reply = saying("abcdef").generate("go", **options)
    assert (reply.text, reply.finish_reason) == (text, reason)


def test_a_reply_ends_with_the_context(saying):
    reply = saying(lambda said: 7).generate([1] * 395)
    assert (reply.tokens, reply.finish_reason) == ([7] * 5, "length")


def test_penalties_count_the_reply_and_not_the_prompt(saying):
    reply = saying(lambda said: 7).generate([7, 7], max_tokens=3, presence_penalty=2)
    assert reply.tokens == [7, 0, 7]


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_the_budget_ends_endless_thinking_and_an_answer_follows(saying, tokenizer, budget):
    close, answer = tokenizer.token_id("</think>"), tokenizer.encode("\n\nOK<|im_end|>!")

    def speak(said):
        return (
            answer[len(said) - said.index(close) - 1] if close in said else tokenizer.token_id("m")
        )

    reply = saying(speak).chat(HI, thinking_budget=budget)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("m" * budget, "OK", "stop")


@pytest.mark.parametrize("budget", range(3, 9))
def test_a_budget_near_the_natural_end_closes_the_thinking_once(saying, budget):
    reply = saying("abc\n</think>\n\nOK, then.").chat(HI, thinking_budget=budget)
    assert reply.reasoning == "abc" and "think" not in reply.text


def test_a_tool_call_is_the_finish_reason_unless_it_was_cut_off(saying):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {}}}]
    engine = saying("<tool_call>\n<function=now>\n</function>\n</tool_call>", None)
    reply = engine.chat(HI, tools=tools, thinking=False)
    assert ([call.name for call in reply.tool_calls], reply.finish_reason) == (
        ["now"],
        "tool_calls",
    )
    engine.clear_snapshots()
    cut = engine.chat(HI, tools=tools, thinking=False, max_tokens=20)
    assert (cut.tool_calls, cut.finish_reason) == ([], "length")


def test_a_seed_repeats_a_sampled_reply_and_its_sign_counts(tiny_folder):
    engine = qn.load(tiny_folder("dense"))
    seeds = (1, 2, 0, -1, -2)
    first, again = (
        [engine.generate("Hi", max_tokens=6, seed=n).tokens for n in seeds] for _ in "12"
    )
    assert first == again and len({*map(tuple, first)}) == len(seeds)


def test_bad_input_raises_before_the_first_piece(saying):
    for messages in ([], [{"role": "user", "content": ""}], "", {"role": "user", "content": "Hi"}):
        with pytest.raises(qn.QNextError):
            saying("x").stream(messages)
