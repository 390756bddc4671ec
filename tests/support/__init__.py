import sys
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.interface import MAX_STEP_TOKENS, ForwardBatch
from mlx_qnext.offload.ngram_table import open_table
from tests.support import tiny


def as_numpy(values):
    return np.array(values.astype(mx.float32) if isinstance(values, mx.array) else values)


def relative_error(actual, expected):
    actual, expected = as_numpy(actual), as_numpy(expected)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def assert_close(actual, expected, tolerance=1e-4):
    assert relative_error(actual, expected) < tolerance


@contextmanager
def following_lines(trace):
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def open_tensors(folder):
    return {name: tensor.array for name, tensor in open_stored(folder).items()}


def build(folder, runner=None, dtype=mx.float32, compiles=False, kv_bits=None):
    """The bare model, whose kernels go to `runner`."""
    checkpoint = open_checkpoint(read_config(folder), open_stored(folder))
    builder = checkpoint.builder(Kernels(runner, compiles), dtype, kv_bits)
    builder.open_table = open_table
    return checkpoint.architecture.build(builder)


def forward(model, tokens, cache):
    """One row of tokens -> its hidden states [1, T, hidden], and the next cache."""
    output = model.forward(ForwardBatch(mx.array([tokens])), cache)
    return output.hidden_states, output.cache


def run(model, pieces=(tiny.TOKENS,)):
    """The logits at every position, and the final cache."""
    cache, logits = model.new_cache(), []
    for piece in pieces:
        hidden_states, cache = forward(model, piece, cache)
        logits.append(model.logits(hidden_states)[0])
    return mx.concatenate(logits), cache


def prefill_then_steps(tokens=tiny.TOKENS, first=5):
    return [tokens[:first], *([token] for token in tokens[first:])]


def every_kind_of_pass(tokens=tiny.TOKENS):
    """A prefill that is too long to be stepwise, a block of five tokens, and then single steps."""
    long = MAX_STEP_TOKENS + 1
    return [tokens[:long], *prefill_then_steps(tokens[long:])]


class Spy:
    """Mixed into a model, it notes the tokens of each pass and the first logits since `reset`."""

    def reset(self):
        self.passes, self.first_logits, self.prefilled = [], None, 0

    def forward(self, batch, cache):
        self.passes.append(batch.tokens.shape[1])
        return super().forward(batch, cache)

    def logits(self, hidden_states):
        logits = super().logits(hidden_states)
        if self.first_logits is None:
            self.first_logits, self.prefilled = logits.reshape(-1), sum(self.passes)
        return logits


def spied(folder, **options):
    engine = qn.load(folder, dtype="float32", **options)
    engine.model.__class__ = type("Spied", (Spy, type(engine.model)), {})
    engine.model.reset()
    return engine


def submit(engine, request):
    """-> the list that its pieces, or its error, will go into."""
    request.open((items := []).append)
    engine.scheduler.submit(request)
    return items


def steps(engine, count=10**6):
    """Run the scheduler for up to `count` steps. -> how many there were."""
    with engine.scheduler.lock():
        return sum(1 for _ in zip(range(count), iter(engine.scheduler.step, False), strict=False))


def chat_like_cold(engine, cold, messages, max_tokens=3, **options):
    """The reply, after checking it against a cold run, and its usage against the passes."""
    cold.clear_snapshots()
    replies = []
    for each in (engine, cold):
        each.model.reset()
        replies.append(each.chat(messages, temperature=0, max_tokens=max_tokens, **options))
    usage = replies[0].usage
    assert engine.model.prefilled == usage.prompt_tokens - usage.cached_tokens
    assert cold.model.prefilled == usage.prompt_tokens
    assert_close(engine.model.first_logits, cold.model.first_logits)
    assert replies[0].tokens == replies[1].tokens
    return replies[0]


def user(text):
    return {"role": "user", "content": text}


def answer(reply):
    return {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning}
