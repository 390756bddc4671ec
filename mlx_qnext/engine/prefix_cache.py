"""The prefix cache: snapshots of a model's cache, each under the tokens that led to it.

A recurrent state cannot be trimmed, so a prompt resumes only from a point where a snapshot was
taken. The snapshots of one conversation share its keys and values.
"""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import count

import mlx.core as mx

from mlx_qnext.engine.memory import KEPT_SNAPSHOTS, MAX_SPARES, SPARE_SHARE, MemoryPlan
from mlx_qnext.model.interface import Cache
from mlx_qnext.model.kv_cache import MAX_GROWTH, round_up

TOKEN_BYTES = array("i").itemsize  # Once packed.
_MAX_SNAPSHOTS = 256


class Kind(IntEnum):
    """In the order in which one conversation's snapshots are evicted."""

    SPARE = 0  # Inside a long prompt, or at an earlier turn.
    TAIL = 1  # Past the last turn boundary, where a template may rewrite the tokens.
    KEY = 2  # Where the next request is likely to start.


@dataclass(eq=False)
class Snapshot:
    prefix: bytes  # The tokens, packed.
    cache: Cache
    kind: Kind = Kind.KEY
    hidden_state: mx.array | None = None  # The last token's, so that the same prompt needs no pass.
    stamp: int = 0  # Of the latest request that made or used it.
    holdings: dict[int, int] = field(default_factory=dict)  # As counted in the running totals.

    @property
    def length(self) -> int:
        return self.cache.lengths[0]


@dataclass(frozen=True)
class Room:
    """The plan, and the bytes that it has left for snapshots beside the running sequences."""

    memory: MemoryPlan
    spare: float


def pack(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack(packed: bytes) -> list[int]:
    return array("i", packed).tolist()


class _Tally:
    """The running total of some snapshots' bytes, with whatever they share counted once."""

    def __init__(self) -> None:
        self.total = 0
        self.sizes: dict[int, int] = {}
        self._users: Counter[int] = Counter()

    def add(self, holdings: dict[int, int]) -> None:
        self._users.update(holdings.keys())
        self.resize(holdings)

    def resize(self, holdings: dict[int, int]) -> None:
        for owner in holdings.keys() & self._users.keys():
            self.total += holdings[owner] - self.sizes.get(owner, 0)
            self.sizes[owner] = holdings[owner]

    def remove(self, owners: Iterable[int]) -> None:
        for owner in owners:
            self._users[owner] -= 1
            if not self._users[owner]:
                del self._users[owner]
                self.total -= self.sizes.pop(owner)


class PrefixCache:
    def __init__(self) -> None:
        self._stamps = count(1)
        self.clear()

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(list(self._snapshots.values()))

    @property
    def nbytes(self) -> int:
        return self._all.total

    def clear(self) -> None:
        self._snapshots: dict[bytes, Snapshot] = {}
        self._spares: dict[bytes, Snapshot] = {}
        self._all, self._not_spare = _Tally(), _Tally()

    def get(self, prefix: bytes) -> Snapshot | None:
        return self._snapshots.get(prefix)

    def along(self, prompt: bytes) -> list[Snapshot]:
        return [snapshot for snapshot in self if prompt.startswith(snapshot.prefix)]

    def longest(self, prompt: bytes) -> Snapshot | None:
        """The longest snapshot from which the prompt's logits can be reached."""
        along = self.along(prompt)
        usable = (s for s in along if s.prefix != prompt or s.hidden_state is not None)
        return max(usable, key=lambda snapshot: snapshot.length, default=None)

    def touch(self, prompt: bytes, turns: Collection[int] = ()) -> int:
        """Note a request with these turn boundaries. Returns the stamp for its own snapshots."""
        stamp = next(self._stamps)
        for snapshot in self.along(prompt):
            snapshot.stamp = stamp
            if snapshot.length in turns:
                self._set_kind(snapshot, Kind.KEY)
            elif snapshot.prefix != prompt:
                self._set_kind(snapshot, Kind.SPARE)
        return stamp

    def resume(self, found: Snapshot, total: int, room: Room) -> Cache:
        """A cache that goes on from `found`, with space for `total` tokens."""
        cache, memory, needs = found.cache.fork(), room.memory, room.memory.footprint
        size = needs.fixed_state + round_up(total) * needs.kv_per_token
        kept = KEPT_SNAPSHOTS * needs.fixed_state
        growth = memory.spare(total, 1) - memory.free(total, 1)
        fits = min(memory.prefix_limit(size) - size - kept, room.spare - growth)
        self._drop_above(cache, fits)
        self.make_room(room, cache)
        # A short chat must not inherit the large buffers of a long one.
        largest = size + round_up(MAX_GROWTH + 1) * needs.kv_per_token
        reserved = cache.reserve(total, copy=sum(cache.holdings().values()) > largest)
        for snapshot in self.along(found.prefix):  # They follow it, so the old buffer can go.
            self._remove(snapshot)
            snapshot.cache = snapshot.cache.moved(cache, reserved)
            self._add(snapshot)
        return reserved

    def insert(self, snapshot: Snapshot) -> None:
        if replaced := self._snapshots.get(snapshot.prefix):
            self._remove(replaced)
            snapshot.stamp = max(snapshot.stamp, replaced.stamp)  # A later request uses it too.
        snapshot.cache = snapshot.cache.fork()
        self._add(snapshot)

    def restore(self, saved: Sequence[Snapshot]) -> None:
        """Insert one conversation's snapshots, shortest first, as the most recently used."""
        stamp = self.touch(saved[-1].prefix) if saved else 0
        for snapshot in saved:
            if snapshot.prefix:
                self.insert(replace(snapshot, stamp=stamp))

    def demote(self, prefix: bytes, stamp: int) -> None:
        """Make a request's snapshot a spare, now that its prefill has gone further."""
        if (snapshot := self._snapshots.get(prefix)) and snapshot.stamp == stamp:
            self._set_kind(snapshot, Kind.SPARE)

    def recount(self, running: Cache) -> dict[int, int]:
        """Count the growth of buffers that snapshots share with `running`. Returns its holdings."""
        holdings = running.holdings()
        self._all.resize(holdings)
        self._not_spare.resize(holdings)
        return holdings

    def rebuild_totals(self) -> None:
        """Count everything again, after an interrupt that may have cut an update short."""
        snapshots = list(self)
        self.clear()
        for snapshot in snapshots:
            self._add(snapshot)

    def make_room(self, room: Room, running: Cache) -> None:
        holdings = self.recount(running)

        def shared() -> int:
            """What `running` holds anyway, unless a longer snapshot will make it copy."""
            is_branch = self._above(running)
            return 0 if is_branch else sum(self._all.sizes.get(owner, 0) for owner in holdings)

        self.evict(room.memory.prefix_limit(sum(holdings.values())), room.spare, shared)

    def evict(
        self, limit: float, spare: float = math.inf, shared: Callable[[], int] = lambda: 0
    ) -> None:
        """Evict down to `limit` bytes, and to `spare` bytes beyond those that are `shared`."""
        while self._snapshots:
            total, in_spares = self.nbytes, self.nbytes - self._not_spare.total
            is_over = total > limit or (total > spare and total - shared() > spare)
            if self._spares and (len(self._spares) > MAX_SPARES or in_spares > limit * SPARE_SHARE):
                candidates = list(self._spares.values())
            elif is_over or len(self._snapshots) > _MAX_SNAPSHOTS:
                oldest = min((snapshot.stamp, snapshot.kind) for snapshot in self)
                candidates = [s for s in self if (s.stamp, s.kind) == oldest]
            else:
                return
            self._remove(min(candidates, key=self._worth))

    def _add(self, snapshot: Snapshot) -> None:
        hidden = 0 if snapshot.hidden_state is None else snapshot.hidden_state.nbytes
        own = {id(snapshot): len(snapshot.prefix) + hidden}
        snapshot.holdings = snapshot.cache.holdings() | own
        self._snapshots[snapshot.prefix] = snapshot
        self._all.add(snapshot.holdings)
        self._not_spare.resize(snapshot.holdings)
        if snapshot.kind == Kind.SPARE:
            self._spares[snapshot.prefix] = snapshot
        else:
            self._not_spare.add(snapshot.holdings)

    def _remove(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot.prefix]
        self._all.remove(snapshot.holdings)
        if self._spares.pop(snapshot.prefix, None) is None:
            self._not_spare.remove(snapshot.holdings)

    def _set_kind(self, snapshot: Snapshot, kind: Kind) -> None:
        if kind != snapshot.kind:
            self._remove(snapshot)
            snapshot.kind = kind
            self._add(snapshot)

    def _above(self, cache: Cache) -> list[Snapshot]:
        """The longer snapshots that use the same KV buffers."""
        owners, length = cache.holdings().keys(), cache.lengths[0]
        return [s for s in self if s.length > length and not owners.isdisjoint(s.holdings)]

    def _drop_above(self, cache: Cache, fits: float) -> None:
        """Going on from below a snapshot copies the KV buffer, while anything still refers to it.

        That is worth it only if the longer snapshots are more than a tail, and fit in `fits` bytes.
        """
        above, branch = self._above(cache), _Tally()
        for snapshot in above:
            branch.add(snapshot.cache.holdings())
        if branch.total > fits or all(snapshot.kind == Kind.TAIL for snapshot in above):
            for snapshot in above:
                self._remove(snapshot)

    def _worth(self, snapshot: Snapshot) -> float:
        """The tokens that it saves: for a spare, over the snapshot below, so spares stay spread."""
        if snapshot.kind != Kind.SPARE:
            return snapshot.length
        chat = [s for s in self if s.stamp == snapshot.stamp]
        below = max((s.length for s in chat if s.length < snapshot.length), default=0)
        # A prompt is likeliest to change near its end, as when a question follows a document.
        is_last = all(s.kind != Kind.SPARE or s.length <= snapshot.length for s in chat)
        age = 1 + max(s.stamp for s in self) - snapshot.stamp
        return (snapshot.length - below) * (MAX_SPARES if is_last else 1) / age
