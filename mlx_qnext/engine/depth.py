"""How many tokens to draft: whatever has been yielding most per second here, which may be none."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

Choice = tuple[str, int]  # A drafter's name, and a depth.

_SAMPLES, _ENOUGH_SAMPLES = 7, 3
_SLOW_AT_FIRST = 2  # Blocks of a new kind: one checks the kernels, and one is traced.
_GUESSED_COST = 0.15  # Of a plain step, for each token deeper than has been timed.
_MARGIN = 1.05
_FADING = 0.95
_PATIENCE = (8, 256)  # Tokens that a drafter sits out before another try: at first, and at most.
_LONGEST_TRY = 4  # Blocks. One alone is slower than one in a row, and would mislead.
_RETIME_EVERY = 2048  # Tokens, since costs move with the context and the chip's temperature.


@dataclass
class _Record:
    """One drafter's. It starts hopeful, with little weight."""

    accepted: float = 1.4
    tried: float = 2.0
    idle: int = 0
    patience: int = _PATIENCE[0]
    savings: list[float] = field(default_factory=list)  # Of each block in the present try.
    blocks: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    seconds: dict[int, deque[float]] = field(default_factory=dict)

    @property
    def timed(self) -> list[int]:
        """One sample is not trusted: a kernel may have been compiled during it."""
        return [depth for depth, times in self.seconds.items() if len(times) >= _ENOUGH_SAMPLES]

    def cost(self, depth: int, plain: float) -> float:
        timed = max((d for d in self.timed if d <= depth), default=0)
        known = _lower_quartile(self.seconds[timed]) if timed else plain
        return known + (depth - timed) * _GUESSED_COST * plain

    def tokens(self, depth: int) -> float:
        return sum((self.accepted / self.tried) ** n for n in range(depth + 1))

    def learn(self, accepted: int, tried: int, saved: float) -> None:
        """`saved` is the time that plain steps would have taken, less the block's."""
        self.accepted = self.accepted * _FADING + accepted
        self.tried = self.tried * _FADING + tried
        if self.idle > self.patience:  # It was another try, and not chosen on merit.
            self.savings.append(saved)
            if accepted and len(self.savings) < _LONGEST_TRY:
                return
            patience = self.patience // 2 if sum(self.savings) > 0 else self.patience * 2
            self.patience = min(max(patience, _PATIENCE[0]), _PATIENCE[1])
        self.idle, self.savings = 0, []


def _lower_quartile(times: deque[float]) -> float:
    """Most of a kind's early blocks may be slow, and a cost that is too high is seldom retimed."""
    return sorted(times)[len(times) // 4]


class DepthPolicy:
    """It outlives a request, so that what it has learnt about the machine is kept."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = defaultdict(_Record)
        self._plain: deque[float] = deque(maxlen=_SAMPLES)
        self._tokens = self._context = 0

    def choose(self, offers: Mapping[str, int], context: int) -> Choice | None:
        """`offers` is the most that each drafter could give now."""
        if self._tokens >= _RETIME_EVERY or abs(context - self._context) > 4 * _RETIME_EVERY:
            self._forget_times(context)
        if len(self._plain) < _ENOUGH_SAMPLES:
            return None
        plain = _lower_quartile(self._plain)
        best, best_gain, retry = None, 0.0, None
        for name, most in offers.items():
            record = self._records[name]
            # One deeper than has been timed, so that a bad guess costs little.
            for depth in range(1, min(most, max(record.timed, default=0) + 1) + 1):
                if (gain := record.tokens(depth) * plain / record.cost(depth, plain)) > best_gain:
                    best, best_gain = (name, depth), gain
            record.idle += bool(most)
            if most and record.idle > record.patience:
                retry = name
        if retry:
            return retry, min(best[1], offers[retry]) if best else 1
        return best if best_gain > _MARGIN else None

    def stepped(self, seconds: float) -> None:
        self._plain.append(seconds)
        self._tokens += 1

    def missed(self, name: str) -> None:
        """A drafter was chosen, and then had nothing for the token that came."""
        self._records[name].learn(accepted=0, tried=1, saved=0)

    def verified(self, choice: Choice, accepted: int, seconds: float) -> None:
        record, depth = self._records[choice[0]], choice[1]
        saved = (accepted + 1) * median(self._plain or [0]) - seconds
        record.learn(accepted, min(accepted + 1, depth), saved)
        record.blocks[depth] += 1
        if record.blocks[depth] > _SLOW_AT_FIRST:
            record.seconds.setdefault(depth, deque(maxlen=_SAMPLES)).append(seconds)
        self._tokens += accepted + 1

    def _forget_times(self, context: int) -> None:
        self._plain.clear()
        for record in self._records.values():
            record.seconds.clear()
        self._tokens, self._context = 0, context


class FixedDepth(DepthPolicy):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self._depth = depth

    def choose(self, offers: Mapping[str, int], context: int) -> Choice | None:
        return next(((name, min(most, self._depth)) for name, most in offers.items() if most), None)
