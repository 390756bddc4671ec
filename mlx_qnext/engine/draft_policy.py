"""Picks the drafters and the draft length that have been giving the most tokens per second.

A step's cost is kept as a multiple of a plain step's, apart for each drafter, length, size of batch
and size of context. Costs depend on the machine and the model, so the autotuner stores them.
Acceptance depends on the text, so it is only a running estimate.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mlx_qnext.kernels.autotune import Autotuner

Choice = tuple[str, int]  # A drafter's name, and a draft length.
Offers = Sequence[Mapping[str, int]]  # For each sequence, what its drafters could give now.

_LENGTHS = (1, 2, 3, 5, 7, 11, 15)  # Each is traced and timed apart, so there are few.
_SAMPLES, _ENOUGH_SAMPLES = 7, 3
_SLOW_AT_FIRST = 2  # Steps of a new shape that are not timed: one is uncompiled, and one traces.
# In plain steps, for each draft past the lengths that are timed. It is low, so that they get tried.
_GUESSED_COST = 0.04
_MARGIN = 1.05  # Drafting must be this much faster than plain decoding.
_FADING = 0.95  # The weight that earlier acceptance keeps after each step.
_PATIENCE = (8, 512)  # The least and most steps before an unused drafter is tried again.
_LONGEST_TRY = 4  # Steps in such a retry. A single one is slower than usual, and would mislead.
_RETIME_EVERY = 1024  # Steps, since costs move with the chip's temperature.
_WORTH_STORING = 0.15  # The share by which a cost must have moved from the stored one.


@dataclass(frozen=True)
class DraftPlan:
    """One step's drafts. Its cost is charged to `lead`: the dearest drafter, and the length."""

    lead: Choice
    choices: Sequence[Choice | None]  # For each sequence.


@dataclass
class _DrafterStats:
    """Running estimate of one drafter's acceptance rate, and when to try it again.

    The prior is optimistic and weak, so that a new drafter gets tried.
    """

    accepted: float = 1.4
    tried: float = 2.0
    idle: int = 0
    patience: int = _PATIENCE[0]
    savings: list[float] = field(default_factory=list)  # Of each step in the present retry.

    def tokens(self, length: int) -> float:
        rate = min(self.accepted / self.tried, 0.999)
        return (1 - rate ** (length + 1)) / (1 - rate)

    def learn(self, accepted: int, tried: int, saved: float) -> None:
        """`saved` is how many plain steps' time this step has saved."""
        self.accepted = self.accepted * _FADING + accepted
        self.tried = self.tried * _FADING + tried
        if self.idle > self.patience:  # This step was a retry, and was not chosen on merit.
            self.savings.append(saved)
            if accepted and len(self.savings) < _LONGEST_TRY:
                return
            growth = 2 if accepted or len(self.savings) > 1 else 4
            patience = self.patience // 2 if sum(self.savings) > 0 else self.patience * growth
            self.patience = min(max(patience, _PATIENCE[0]), _PATIENCE[1])
        self.idle, self.savings = 0, []


class DraftPolicy:
    """One engine has one policy. With a `tuner`, its costs are stored under the name `job`."""

    def __init__(self, tuner: Autotuner | None = None, job: str = "") -> None:
        self._tuner, self._job = tuner, job
        self._stats: dict[str, _DrafterStats] = defaultdict(_DrafterStats)
        self._plain: dict[int, deque[float]] = defaultdict(_samples)  # Seconds, by batch size.
        self._costs: dict[str, deque[float]] = defaultdict(_samples)
        self._runs: Counter[tuple[int, Choice]] = Counter()
        self._steps = self._context = 0
        # The results of `_best`, which hold until a cost or an acceptance rate changes.
        self._found: dict[Hashable, tuple[float, DraftPlan | None]] = {}
        stored = tuner.recall(job) if tuner else None
        costs = stored.items() if isinstance(stored, dict) else ()
        self._stored = {key: cost for key, cost in costs if isinstance(cost, float) and cost > 0}
        for key, cost in self._stored.items():
            self._costs[key].extend([cost] * _ENOUGH_SAMPLES)

    def choose(self, offers: Offers, context: int) -> DraftPlan | None:
        """Each sequence's offers come cheapest first."""
        context = max(context, 2048).bit_length() // 2  # One timing serves a factor of four.
        if context != self._context:
            self._context = context
            self._plain.clear()
        if self._steps >= _RETIME_EVERY:
            self._retime()
        if len(self._plain[len(offers)]) < _ENOUGH_SAMPLES:
            return None
        best, best_gain, retry = None, _MARGIN, None
        for name in dict.fromkeys(name for row in offers for name in row):
            stats = self._stats[name]
            if stats.tokens(_LENGTHS[-1]) > _MARGIN:  # Or it would not pay even if it were free.
                if (key := (name, context, *(tuple(x.items()) for x in offers))) not in self._found:
                    self._found[key] = self._best(offers, name)
                gain, plan = self._found[key]
                if gain > best_gain:
                    best, best_gain = plan, gain
            stats.idle += 1
            if stats.idle > stats.patience:
                retry = name
        if retry:
            most = max(row.get(retry, 0) for row in offers)
            length = min(best.lead[1], most) if best else 1
            return _plan(offers, retry, length, lambda name, length: name == retry)
        return best

    def stepped(self, seconds: float, rows: int = 1) -> None:
        self._plain[rows].append(seconds)
        self._steps += 1

    def missed(self, name: str) -> None:
        """A drafter was chosen, and then had nothing for the token that came."""
        self._stats[name].learn(accepted=0, tried=1, saved=0)
        self._found.clear()

    def verified(self, plan: DraftPlan, accepted: Sequence[int], seconds: float) -> None:
        rows = len(accepted)
        cost = seconds / _lower_quartile(self._plain[rows])
        right: Counter[str] = Counter()
        tried: Counter[str] = Counter()
        for choice, count in zip(plan.choices, accepted, strict=True):
            if choice:
                right[choice[0]] += count
                tried[choice[0]] += min(count + 1, choice[1])
        for name in tried:
            self._stats[name].learn(right[name], tried[name], 1 + sum(accepted) / rows - cost)
        self._runs[rows, plan.lead] += 1
        if self._runs[rows, plan.lead] > _SLOW_AT_FIRST:
            self._costs[self._key(rows, *plan.lead)].append(cost)
        self._found.clear()
        self._steps += 1

    def save(self) -> None:
        """Store the costs if one is new or has moved. It writes a file, so call between replies."""
        timed = {key: cost for key in self._costs if (cost := self._timed_cost(key))}
        has_news = any(
            not math.isclose(cost, self._stored.get(key, 0), rel_tol=_WORTH_STORING)
            for key, cost in timed.items()
        )
        if self._tuner and has_news:
            self._stored = self._stored | timed
            self._tuner.remember(self._job, self._stored)

    def _best(self, offers: Offers, lead: str) -> tuple[float, DraftPlan | None]:
        """The most that `lead` may gain over plain decoding, and the plan to run for that.

        The plan goes no further than the first length that is not timed, so that a bad guess costs
        little. The gain may be a longer one's, or a dear first draft would hide a block that pays.
        """
        most, cost, shorter = max(row.get(lead, 0) for row in offers), 1.0, 0
        best, best_gain, first_untimed = None, 0.0, None
        for length in (length for length in _LENGTHS if length <= most):
            plan = _plan(offers, lead, length, self._tokens)
            timed = self._timed_cost(self._key(len(offers), lead, length))
            if timed is None:
                first_untimed = first_untimed or plan
            cost, shorter = timed or cost + (length - shorter) * _GUESSED_COST, length
            tokens = sum(self._tokens(*choice) if choice else 1 for choice in plan.choices)
            if (gain := tokens / len(offers) / cost) > best_gain:
                best, best_gain = first_untimed or plan, gain
        return best_gain, best

    def _timed_cost(self, key: str) -> float | None:
        samples = self._costs.get(key, ())
        return _lower_quartile(samples) if len(samples) >= _ENOUGH_SAMPLES else None

    def _tokens(self, name: str, length: int) -> float:
        return self._stats[name].tokens(length)

    def _key(self, rows: int, name: str, length: int) -> str:
        return f"{name}, {length} drafts, batch {(rows - 1).bit_length()}, context {self._context}"

    def _retime(self) -> None:
        """Each cost loses its worst samples, so that one more step with it must confirm it."""
        self._plain.clear()
        for key, samples in self._costs.items():
            self._costs[key] = _samples(sorted(samples)[: _ENOUGH_SAMPLES - 1])
        self._found.clear()
        self._steps = 0


class FixedLength(DraftPolicy):
    """Each sequence uses the first drafter that has an offer."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def choose(self, offers: Offers, context: int) -> DraftPlan | None:
        firsts = [next(iter(row.items()), None) for row in offers]
        choices = [first and (first[0], min(first[1], self._length)) for first in firsts]
        lead = max(filter(None, choices), key=lambda choice: choice[1], default=None)
        return lead and DraftPlan(lead, choices)

    def verified(self, plan: DraftPlan, accepted: Sequence[int], seconds: float) -> None:
        pass


def _plan(offers: Offers, lead: str, length: int, merit: Callable[[str, int], float]) -> DraftPlan:
    """Each sequence takes the best of `lead` and the drafters that are cheaper than it."""
    orders = ([*row] for row in offers if lead in row)
    allowed = {name for order in orders for name in order[: order.index(lead) + 1]}
    choices = []
    for row in offers:
        options = [(name, min(most, length)) for name, most in row.items() if name in allowed]
        choices.append(max(options, key=lambda option: merit(*option), default=None))
    return DraftPlan((lead, length), choices)


def _samples(values: Iterable[float] = ()) -> deque[float]:
    return deque(values, maxlen=_SAMPLES)


def _lower_quartile(times: Iterable[float]) -> float:
    """Not the median: early steps are often slow, and a slow length is seldom timed again."""
    ordered = sorted(times)
    return ordered[len(ordered) // 4]
