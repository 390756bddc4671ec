"""Speculative decoding: which drafters there are, and what each sequence drafts in a step.

A draft is accepted only if it is the very token that the model samples there, so the reply is that
of plain decoding whatever the drafter and the draft length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_qnext.engine.draft_policy import DraftPlan, DraftPolicy
from mlx_qnext.engine.drafters import Drafter, LookupDrafter, ModelDrafter, MtpDrafter
from mlx_qnext.engine.sampler import Sampler, Sampling
from mlx_qnext.kernels.compiled import Compiled
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.draft_model import DraftModel
from mlx_qnext.model.interface import LanguageModel
from mlx_qnext.model.mtp import MtpHead

MAX_STEP_ROWS = 64  # Tokens of all sequences in one verify pass. More would be a prefill's work.


@dataclass(frozen=True)
class Drafting:
    """One sequence in one step. `peek` gives its next token, which may mean waiting for the GPU."""

    drafters: Sequence[Drafter]
    most: int
    peek: Callable[[], int]
    sampling: Sampling

    def drafter(self, name: str) -> Drafter:
        return next(drafter for drafter in self.drafters if drafter.name == name)


class Speculator:
    """One engine's drafters. `no_head` says why a model that could have an MTP head has none."""

    def __init__(
        self,
        model: LanguageModel,
        policy: DraftPolicy,
        draft_model: DraftModel | None = None,
        no_head: str | None = None,
    ) -> None:
        self.model, self.policy = model, policy
        self.draft_model, self.no_head = draft_model, no_head
        self.uses_lookup = True  # Without it, the counts of drafts are the draft model's alone.
        self._agreed = Compiled(model.kernels, _agreed)

    @property
    def mtp(self) -> MtpHead | None:
        return self.draft_model if isinstance(self.draft_model, MtpHead) else None

    def drafters(self, prompt: Sequence[int]) -> list[Drafter]:
        """A sequence's drafters, the cheapest first."""
        drafters: list[Drafter] = [LookupDrafter(prompt)] if self.uses_lookup else []
        if self.mtp and self.mtp.shortlist:
            drafters.append(MtpDrafter(self.mtp, prompt))
        elif self.draft_model:
            drafters.append(ModelDrafter(self.draft_model))
        return drafters

    def agreed(self, tokens: mx.array, sampled: mx.array, lengths: Sequence[int]) -> mx.array:
        """For each row of a verify pass [B, T]: one, plus its drafts up to the first wrong one."""
        return self._agreed(None, tokens, sampled, mx.array(list(lengths)))

    def plan(self, rows: Sequence[Drafting], cache: ModelCache, is_ready: bool) -> DraftPlan | None:
        """Unless the next tokens are ready, waiting for them idles the GPU, so that comes last."""
        if (longest := MAX_STEP_ROWS // len(rows) - 1) < 1:
            return None
        offers = [
            {
                drafter.name: length
                for drafter in (row.drafters if row.most > 0 else ())
                if (length := drafter.offer(own, min(row.most, longest)))
                and (not is_ready or drafter.follows(row.peek))
            }
            for row, own in zip(rows, self._own(cache).rows(), strict=True)
        ]
        while plan := self.policy.choose(offers, max(cache.lengths)):
            chosen = ((n, choice[0]) for n, choice in enumerate(plan.choices) if choice)
            missed = [
                (n, name) for n, name in chosen if not rows[n].drafter(name).follows(rows[n].peek)
            ]
            if not missed:
                break
            for n, name in missed:
                self.policy.missed(name)
                del offers[n][name]
        return plan

    def draft(
        self, plan: DraftPlan, rows: Sequence[Drafting], cache: ModelCache, sampler: Sampler
    ) -> tuple[mx.array, ModelCache]:
        """Each row's next token and then its drafts [B, T], and the cache to verify them from.

        A short row is padded with its first token. Padding comes last, and is never committed.
        """
        width = 1 + max(choice[1] for choice in plan.choices if choice)
        known = [[row.peek()] * width for row in rows]
        waiting: dict[str, tuple[DraftModel, list[int]]] = {}
        for n, choice in enumerate(plan.choices):
            found = rows[n].drafter(choice[0]).draft(choice[1]) if choice else []
            if isinstance(found, list):
                known[n][1 : 1 + len(found)] = found
            else:
                waiting.setdefault(found.name, (found, []))[1].append(n)
        tokens = mx.array(known, mx.int32)
        for model, numbers in waiting.values():
            length = max(choice[1] for n in numbers if (choice := plan.choices[n]))
            firsts = mx.array([known[n][0] for n in numbers], mx.int32)
            perturb = sampler.perturb([rows[n].sampling for n in numbers], firsts, length)
            if len(numbers) == len(rows):
                drafts, own = model.draft(firsts, self._own(cache), length, perturb)
                tokens = mx.concatenate([firsts[:, None], drafts], axis=1)
            else:
                each = self._own(cache).rows()
                own = ModelCache.join([each[n] for n in numbers])
                drafts, own = model.draft(firsts, own, length, perturb)
                tokens[mx.array(numbers), 1 : 1 + length] = drafts
                drafted = dict(enumerate(each)) | dict(zip(numbers, own.rows(), strict=True))
                own = ModelCache.join(list(drafted.values()))
            cache = cache.with_part(own)
        mx.async_eval(tokens)
        return tokens, cache

    def adopt(self, cache: ModelCache, capacity: int = 0) -> ModelCache:
        """The cache with empty entries for the drafter, if it lacks them."""
        model = self.draft_model
        if model is None or model.layout.keys() <= {*cache.fixed, *cache.appended}:
            return cache
        return cache.with_part(ModelCache.empty(model.layout, capacity))

    def observe(
        self,
        cache: ModelCache,
        tokens: mx.array,
        hidden_states: mx.array,
        counts: Sequence[int] = (),
    ) -> ModelCache:
        """Show the drafter a pass's tokens [B, T], or only the first `counts` of each row."""
        if (model := self.draft_model) is None:
            return cache
        own = self._own(cache)
        if not counts:
            return cache.with_part(model.observe(own, tokens, hidden_states))
        rows = own.rows()
        each = [
            model.observe(row, tokens[n : n + 1, :count], hidden_states[n : n + 1, :count])
            for n, (row, count) in enumerate(zip(rows, counts, strict=True))
        ]
        joined = ModelCache.join(each)
        if all(after.fixed is row.fixed for after, row in zip(each, rows, strict=True)):
            joined = replace(joined, fixed=own.fixed)  # Joining would copy every drafter's window.
        return cache.with_part(joined)

    def continued(self, cache: ModelCache, earlier: ModelCache) -> ModelCache:
        """`cache`, with the drafter's entries as they are in `earlier`."""
        return cache.with_part(self._own(earlier))

    def _own(self, cache: ModelCache) -> ModelCache:
        return cache.part(self.draft_model.layout if self.draft_model else {})


def _agreed(tokens: mx.array, sampled: mx.array, lengths: mx.array) -> mx.array:
    places = mx.arange(tokens.shape[1] - 1)
    ends = mx.where(tokens[:, 1:] == sampled[:, :-1], lengths[:, None], places)
    return 1 + mx.minimum(ends.min(axis=1), lengths)
