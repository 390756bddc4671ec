"""What speculation gains over plain decoding, with the drafter running and acceptance scripted."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import mlx.core as mx

from mlx_qnext.bench.measure import Figures, Ours, Workload, alternate, random_prompt
from mlx_qnext.bench.serving import engine_steps
from mlx_qnext.engine.draft_policy import DraftPolicy
from mlx_qnext.engine.drafters import Drafter, LookupDrafter
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import LoadedModel
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.engine.speculation import Speculator
from mlx_qnext.model.interface import MAX_STEP_TOKENS

# The chance that each draft of a block is accepted, given that those before it were.
MTP_RATES = (0.7,) * MAX_STEP_TOKENS
USELESS: tuple[float, ...] = ()

_DECK = 10
_UNTIMED_STEPS = 2
_COPIED, _REPEATS = 1, 32  # The token that lookup's prompt ends in, and how many times.


class Scripted(Speculator):
    """Accepts the draft model's drafts at set rates, as with random weights none would be right."""

    def __init__(
        self, loaded: LoadedModel, rates: Sequence[float], policy: DraftPolicy | None = None
    ) -> None:
        super().__init__(loaded.runner.model, policy or DraftPolicy(), loaded.runner.draft_model)
        self._rates, self._random = rates, random.Random(0)
        self._decks: dict[int, list[float]] = defaultdict(list)
        self.accepted = self.tried = 0

    def drafters(self, prompt: Sequence[int]) -> list[Drafter]:
        return [x for x in super().drafters(prompt) if not isinstance(x, LookupDrafter)]

    def agreed(self, tokens: mx.array, sampled: mx.array, lengths: Sequence[int]) -> mx.array:
        """The real comparison still runs, so that its time is counted."""
        counts = [1 + sum(takewhile(bool, map(self.accepts, range(n)))) for n in lengths]
        return mx.depends(mx.array(counts), super().agreed(tokens, sampled, lengths))

    def accepts(self, index: int) -> bool:
        """Deals from shuffled decks of evenly spread numbers, so that a short run is not lucky."""
        if not (deck := self._decks[index]):
            offset = self._random.random()
            deck += [(n + offset) / _DECK for n in self._random.sample(range(_DECK), _DECK)]
        is_accepted = index < len(self._rates) and deck.pop() < self._rates[index]
        self.accepted, self.tried = self.accepted + is_accepted, self.tried + 1
        return is_accepted


@dataclass
class Trial:
    """One way to decode some prompts together. It counts what its runs have done, for each row."""

    engine: DirectEngine
    prompts: list[list[int]]
    count: int  # The tokens of each reply that a run times.
    options: dict[str, Any] | None = None
    tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)  # Passes, by their number of drafts.

    @classmethod
    def of(
        cls, loaded: LoadedModel, speculator: Speculator | None, *rest: Any, **more: Any
    ) -> "Trial":
        runner = ModelRunner(loaded.runner.model, speculator)
        return cls(Ours(replace(loaded, runner=runner)).engine, *rest, **more)

    def warm_up(self, runs: int = 1, like: "Trial | None" = None) -> None:
        """Prefill, or take the snapshots of a trial `like` it, and let the draft policy learn."""
        if like:
            for snapshot in like.engine.scheduler.prefix_cache:
                self.engine.scheduler.prefix_cache.restore([snapshot])
        for _ in range(runs):
            self.speed(self.count if self.engine.speculator else 1)
        self.tokens, self.lengths = 0, Counter()

    def speed(self, count: int | None = None) -> float:
        """Tokens per second in all, over whole steps in which every prompt is decoding."""
        rows, tokens = len(self.prompts), 0
        running = self.engine.scheduler.running
        with closing(engine_steps(self.engine, self.prompts, **self.options or {})) as steps:
            while sum(sequence.is_decoding for sequence in running) < rows:
                next(steps)
            for _ in range(_UNTIMED_STEPS):
                next(steps)
            started, drafted = time.perf_counter(), [x.outputs.draft_tokens for x in running]
            while tokens < rows * (count or self.count):
                tokens += next(steps)
                before, drafted = drafted, [x.outputs.draft_tokens for x in running]
                self.lengths.update(map(int.__sub__, drafted, before))
            elapsed = time.perf_counter() - started
        with self.engine.scheduler.lock():
            mx.synchronize()  # The last step must not run into another trial's time.
        self.tokens += tokens
        return tokens / elapsed

    def figures(self, name: str) -> Figures:
        passes, rounds = self.lengths.total(), self.lengths.total() - self.lengths[0]
        return {
            f"{name}_tokens": self.tokens / passes,
            f"{name}_share": 100 * rounds / passes,
            f"{name}_length": sum(self.lengths.elements()) / max(rounds, 1),
            f"{name}_longest": max(self.lengths),
        }


def gains(name: str, plain: Trial, trials: dict[str, Trial], runs: int) -> Figures:
    """Each trial's speed over that of `plain`, with which it alternates."""
    base, *speeds = alternate([x.speed for x in (plain, *trials.values())], runs)
    figures = {f"{name}_plain": base}
    for (label, trial), speed in zip(trials.items(), speeds, strict=True):
        figures |= {f"{label}_gain": speed / base} | trial.figures(label)
    return figures


def mtp(loaded: LoadedModel, workload: Workload) -> Iterator[Figures]:
    prompt = random_prompt(workload.prompt, loaded.runner.model.vocab_size)
    scripted = Scripted(loaded, MTP_RATES)
    plain, useful, useless = (
        Trial.of(loaded, speculator, [prompt], 2 * workload.generated)
        for speculator in (None, scripted, Scripted(loaded, USELESS))
    )
    plain.warm_up()
    useful.warm_up(2)
    useless.warm_up(like=useful)
    scripted.accepted = scripted.tried = 0
    figures = gains("draft", plain, {"draft": useful, "useless": useless}, workload.runs)
    yield figures | {"draft_acceptance": scripted.accepted / max(scripted.tried, 1)}


def lookup(loaded: LoadedModel, workload: Workload) -> Iterator[Figures]:
    """A bias makes the model go on repeating the prompt's last token, so every draft is right."""
    model, count = loaded.runner.model, 2 * workload.generated
    prompt = (random_prompt(workload.prompt, model.vocab_size) + [_COPIED] * _REPEATS)[_REPEATS:]
    plain, bias = Trial.of(loaded, None, [prompt], count), {"logit_bias": {_COPIED: 100}}
    copying = Trial.of(loaded, Speculator(model, DraftPolicy()), [prompt], 3 * count, bias)
    plain.warm_up()
    copying.warm_up(2, like=plain)
    yield gains("lookup", plain, {"lookup": copying}, workload.runs)
