"""Helpers for tests of the engine: solo replies, scripted drafters, and memory."""

import gc
from dataclasses import replace

import mlx.core as mx
import numpy as np

from tests.support import tiny

PROMPT = tiny.TOKENS[:6]
NO_STOP = {"logit_bias": {257: -100}}  # Bans the tiny tokenizer's <|im_end|>.
SAMPLED = {
    "seed": 3,
    "temperature": 0.8,
    "top_p": 0.9,
    "presence_penalty": 1,
    "frequency_penalty": 0.3,
}


def solo(engine, prompt, **options):
    engine.clear_snapshots()
    return engine.generate(prompt, **options)


def values(logprobs):
    return np.array([entry.logprob for entry in logprobs])


def set_budget(engine, budget):
    engine.scheduler.plan = replace(engine.memory, budget=budget)


def active_bytes():
    """What MLX has allocated, once garbage and unfinished work are out of the way."""
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


class Knowing:
    """Drafts up to `most` tokens of the true reply, with a wrong one after `right` right ones."""

    name = "knowing"

    def __init__(self, reply, right=99, most=99):
        self.reply, self.right, self.most, self.said = [*reply, *[0] * 20], right, most, 0

    def offer(self, cache, most):
        return min(most, self.most)

    def follows(self, peek):
        return True

    def draft(self, length):
        true = self.reply[self.said + 1 : self.said + 1 + length]
        return [t ^ (n == self.right) for n, t in enumerate(true)]

    def note(self, token):
        self.said += 1


def knowing(engine, reply, right=99):
    engine.speculator.drafters = lambda prompt: [Knowing(reply, right)]
    engine.clear_snapshots()
    return engine
