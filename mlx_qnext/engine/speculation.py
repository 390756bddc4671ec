"""Drafts a few tokens, and checks them all in one pass.

A draft is accepted if it is the very token that the model draws there. So the reply is the one that
plain decoding gives, whatever the drafter and the depth.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.engine.depth import Choice, DepthPolicy
from mlx_qnext.engine.drafters import Drafter, HeadDrafter, LookupDrafter
from mlx_qnext.engine.sampling import Sampler
from mlx_qnext.model.hybrid import HybridModel
from mlx_qnext.model.rewind import Rewind
from mlx_qnext.model.state import HybridState


@dataclass(frozen=True)
class Block:
    """A pass over the next token and its drafts, `tokens` [T], with `logits` [T, vocab]."""

    choice: Choice
    started: float
    tokens: mx.array
    drafts: list[mx.array]
    logits: mx.array
    rewind: Rewind


class Speculator:
    def __init__(self, model: HybridModel, policy: DepthPolicy, no_head: str | None = None) -> None:
        """`no_head` says why the model has no MTP head, if it has none."""
        self.model, self.policy, self.no_head = model, policy, no_head

    def drafters(self, prompt: Sequence[int]) -> list[Drafter]:
        return [LookupDrafter(prompt), *([HeadDrafter(self.model)] if self.model.mtp else [])]

    def agreed(self, drafts: Sequence[int], drawn: Sequence[int]) -> int:
        """How many drafts are accepted."""
        return next((n for n, draft in enumerate(drafts) if draft != drawn[n]), len(drafts))


class Drafting:
    """Speculation through one reply, at depths up to `most`."""

    def __init__(self, speculator: Speculator, prompt: Sequence[int], most: int) -> None:
        self.drafted = self.accepted = 0
        self._speculator, self._most = speculator, most
        self._drafters = {drafter.name: drafter for drafter in speculator.drafters(prompt)}

    def choose(
        self, peek: Callable[[], int], is_ready: bool, context: int, room: float
    ) -> Choice | None:
        """`peek` gives the next token. Unless that `is_ready`, it leaves the GPU without work."""
        if (most := int(min(self._most, room))) < 1:
            return None
        policy, drafters = self._speculator.policy, self._drafters
        offers = {
            name: depth
            for name, drafter in drafters.items()
            if (depth := drafter.offer(most)) and (not is_ready or drafter.follows(peek))
        }
        while (choice := policy.choose(offers, context)) and not drafters[choice[0]].follows(peek):
            policy.missed(choice[0])
            del offers[choice[0]]
        return choice

    def note(self, token: int) -> None:
        for drafter in self._drafters.values():
            drafter.note(token)

    def stepped(self, seconds: float) -> None:
        self._speculator.policy.stepped(seconds)

    def verify(
        self, choice: Choice, token: mx.array, state: HybridState, sampler: Sampler
    ) -> Block:
        started, model, (name, depth) = time.perf_counter(), self._speculator.model, choice
        drafts, state = self._drafters[name].draft(token, state, sampler, depth)
        tokens = mx.stack([token, *drafts])
        features, rewind = model.verify(tokens[None], state)
        self.drafted += depth
        return Block(choice, started, tokens, drafts, model.logits(features)[0], rewind)

    def judge(self, block: Block, drafts: Sequence[int], drawn: Sequence[int]) -> int:
        """How many drafts are accepted."""
        count = self._speculator.agreed(drafts, drawn)
        self._speculator.policy.verified(block.choice, count, time.perf_counter() - block.started)
        return count
