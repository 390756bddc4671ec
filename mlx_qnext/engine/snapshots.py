"""The states that the engine keeps, each under the tokens that led to it, and which go first."""

from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import mlx.core as mx

from mlx_qnext.model.interface import State

MOST_SPARES = 16
_MOST_SNAPSHOTS = 256
SPARE_SHARE = 0.25


class Kind(IntEnum):
    """In the order in which one conversation's snapshots are given up."""

    SPARE = 0  # Inside a long prompt, or at an earlier turn.
    TAIL = 1  # Past the last turn boundary, where a template may rewrite the tokens.
    KEY = 2  # Where the next request is likely to start.


@dataclass(eq=False)
class Snapshot:
    prefix: bytes  # The tokens, packed.
    state: State
    kind: Kind
    features: mx.array | None = None  # Of the last token, so that the same prompt needs no pass.
    used: int = 0  # The last request whose prompt began with `prefix`.

    @property
    def length(self) -> int:
        return self.state.lengths[0]


def pack(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


class Snapshots:
    def __init__(self) -> None:
        self._held: dict[bytes, Snapshot] = {}
        self._requests = 0

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(list(self._held.values()))

    @property
    def nbytes(self) -> int:
        return _bytes_of(self)

    def clear(self) -> None:
        self._held.clear()

    def longest(self, prompt: bytes) -> Snapshot | None:
        """The furthest snapshot from which the prompt's logits can be reached."""
        usable = (s for s in self._along(prompt) if s.prefix != prompt or s.features is not None)
        return max(usable, key=lambda snapshot: snapshot.length, default=None)

    def begin(self, prompt: bytes, keys: Collection[int]) -> Snapshot | None:
        """Note a request whose key positions are `keys`, and find where it can start."""
        self._requests += 1
        for snapshot in self._along(prompt):
            snapshot.used = self._requests
            if snapshot.length in keys:
                snapshot.kind = Kind.KEY
            elif snapshot.prefix != prompt:
                snapshot.kind = Kind.SPARE
        return self.longest(prompt)

    def clear_above(self, state: State, room: float) -> None:
        """Going on from below a snapshot copies the keys and values, which may not be worth it.

        Drop those further along, unless they are more than a tail and fit in `room`.
        """
        above = self._above(state)
        if all(s.kind == Kind.TAIL for s in above) or _bytes_of(above) > room:
            for snapshot in above:
                del self._held[snapshot.prefix]

    def move(self, old: State, new: State) -> None:
        """Those that led to `old` follow it to its copy, so that the old buffer can be let go."""
        for snapshot in self:
            if snapshot.used == self._requests:
                snapshot.state = snapshot.state.moved(old, new)

    def add(
        self, prefix: bytes, state: State, kind: Kind, features: mx.array | None = None
    ) -> Snapshot:
        self._held[prefix] = Snapshot(prefix, state.fork(), kind, features, self._requests)
        return self._held[prefix]

    def restore(self, kept: Sequence[Snapshot]) -> None:
        """They lie along one conversation, which becomes the latest."""
        for snapshot in kept[-1:]:
            self.begin(snapshot.prefix, ())
        for snapshot in kept:
            self.add(snapshot.prefix, snapshot.state, Kind.KEY, snapshot.features)

    def shrink(self, limit: float, spare: float, running: State | None = None) -> None:
        """Evict down to `limit` bytes, with at most `spare` beyond what `running` holds anyway."""
        while self._held:
            spares = [snapshot for snapshot in self if snapshot.kind == Kind.SPARE]
            total, shared = self.nbytes, running and not self._above(running)
            extra = _bytes_of(self, but=running.holdings()) if running and shared else total
            in_spares = total - _bytes_of(s for s in self if s.kind != Kind.SPARE)
            if len(spares) > MOST_SPARES or in_spares > limit * SPARE_SHARE:
                victim = self._least_missed(spares)
            elif total > limit or extra > spare or len(self._held) > _MOST_SNAPSHOTS:
                first = min((snapshot.used, snapshot.kind) for snapshot in self)
                victim = self._least_missed([s for s in self if (s.used, s.kind) == first])
            else:
                return
            del self._held[victim.prefix]

    def _along(self, prompt: bytes) -> Iterator[Snapshot]:
        return (snapshot for snapshot in self if prompt.startswith(snapshot.prefix))

    def _above(self, state: State) -> list[Snapshot]:
        """Those further along the same KV buffer."""
        mine = state.holdings().keys()
        return [s for s in self if s.length > state.lengths[0] and mine & s.state.holdings().keys()]

    def _least_missed(self, candidates: list[Snapshot]) -> Snapshot:
        """The earliest; but of spares the nearest to the one below, so that they stay spread."""

        def worth(snapshot: Snapshot) -> float:
            if snapshot.kind != Kind.SPARE:
                return snapshot.length
            line = [s for s in self if s.used == snapshot.used]
            gap = snapshot.length - max(
                (s.length for s in line if s.length < snapshot.length), default=0
            )
            # A change is likeliest at the end: the question after a document.
            is_last = all(s.kind != Kind.SPARE or s.length <= snapshot.length for s in line)
            return gap * (MOST_SPARES if is_last else 1) / (1 + self._requests - snapshot.used)

        return min(candidates, key=worth)


def _bytes_of(snapshots: Iterable[Snapshot], but: Collection[int] = ()) -> int:
    held: dict[int, int] = {}
    for snapshot in snapshots:
        own = len(snapshot.prefix) + (0 if snapshot.features is None else snapshot.features.nbytes)
        held |= snapshot.state.holdings() | {id(snapshot): own}
    return sum(size for owner, size in held.items() if owner not in but)
