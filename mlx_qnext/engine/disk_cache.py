"""The prefix cache's tier on disk: finding a prompt's snapshot there, and choosing what to save.

A snapshot is a state file and a chain of segments, each of which names the one before. Snapshots
along one prompt share their segments, so a turn adds only its own keys and values. A file's name
is MODEL-LENGTH-KEY, where the key is a hash of the first LENGTH tokens, which are not stored.

Everything here is for the thread that holds the scheduler's lock.
"""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from mlx_qnext.engine import disk_format
from mlx_qnext.engine.disk_format import BlankSnapshot, Segment
from mlx_qnext.engine.disk_store import DiskStore, Header, UnreadableFile
from mlx_qnext.engine.disk_writer import DiskWriter
from mlx_qnext.engine.loading import LoadedModel
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.engine.prefix_cache import TOKEN_BYTES, Kind, PrefixCache, Snapshot
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.version import __version__

STATE_SPACING = 2048  # Tokens between the states that are kept inside a long prompt.
_STATE_BYTES_PER_TOKEN = 1e6  # A state is worth writing if it saves a token for each megabyte.
_READ_SPEEDUP = 64  # Tokens that can be read from disk in the time that one is prefilled.
SEGMENT_BYTES, _QUEUED_BYTES = 64e6, 192e6
_MAX_UNSAVED = 64
_READERS = 8

_log = logging.getLogger(__name__)

Chain = dict[str, Segment]  # By name, from the prompt's start.


@dataclass(frozen=True)
class _Request:
    """A request that has ended. `tokens` are packed, and include its reply."""

    tokens: bytes
    turns: Collection[int]
    shared: int  # A later request that begins with this many of its tokens continues it.


def open_disk_cache(loaded: LoadedModel) -> "DiskCache | None":
    """None if the options name no folder or, with a warning, if it cannot be used."""
    options, runner, multimodal = loaded.options, loaded.runner, loaded.multimodal
    if not isinstance(options, LoadOptions) or (folder := options.prompt_folder) is None:
        return None
    if not isinstance(empty := runner.new_cache(0), ModelCache):
        _log.warning("Prompts are not kept on disk for a model that runs through mlx-lm.")
        return None
    try:
        store = DiskStore(folder, options.size("prompt_cache_size") or 0)
    except OSError as error:
        _log.warning(
            "Prompts are not kept on disk, as %s is unusable (%s).", folder, error.strerror
        )
        return None
    drafter = runner.draft_model and runner.draft_model.identity()
    # With the version, so that a correction to a model's graph leaves no wrong state in use.
    model = [__version__, loaded.identity(), drafter, disk_format.describe_layout(empty)]
    tower = cache(lambda: multimodal.tower.identity() if multimodal else "")
    return DiskCache(store, _hash(model), tower)


class DiskCache:
    def __init__(self, store: DiskStore, model: str, tower: Callable[[], str]) -> None:
        """`model` is a hash of all that the entries depend on, except the vision `tower`."""
        self.store, self.writer = store, DiskWriter(store)
        self._model, self._tower = model, tower
        self._names: set[str] = set()  # This model's files, on disk or queued.
        self._segments: dict[str, Segment] = {}  # Those whose headers are known.
        self._unsaved: deque[_Request] = deque(maxlen=_MAX_UNSAVED)
        self._latest: _Request | None = None
        self._steps: deque[Callable[[], bool]] = deque()  # Each runs until it returns True.

    @property
    def folder(self) -> Path:
        return self.store.folder

    def read(
        self, prompt: bytes, cached: int, new_cache: Callable[[], ModelCache]
    ) -> Snapshot | None:
        """The prompt's longest snapshot, if reading it beats going on from `cached` tokens.

        `new_cache` makes room for the snapshot, and gives an empty cache of the wanted capacity.
        """
        self._list_files()
        for length, name in reversed(self._along(prompt, ".state")):
            if (length - cached) * _READ_SPEEDUP <= length:
                break
            prefix = prompt[: length * TOKEN_BYTES]
            with suppress(UnreadableFile):
                header = self.store.header(name)
                if prefix != prompt or header["arrays"]["hidden_state"]:
                    return self._read(name, header, prefix, new_cache)
            self._list_files()  # A damaged file has been deleted.
        return None

    def save_segments(self, snapshot: Snapshot) -> None:
        """Queue a new snapshot's keys and values. If the disk is behind, they wait for later."""
        if not self.writer.is_failing and self._is_worth_saving(snapshot, 0):
            self._extend_chain(snapshot)

    def note_request(self, tokens: bytes, turns: Collection[int], prompt_length: int) -> None:
        """A request has ended, and `save_more` will save its snapshots."""
        for earlier in list(self._unsaved):
            if tokens.startswith(earlier.tokens[: earlier.shared * TOKEN_BYTES]):
                self._unsaved.remove(earlier)
        self._latest = _Request(tokens, turns, max(turns, default=prompt_length))
        self._unsaved.append(self._latest)

    def save_more(self, memory: PrefixCache) -> bool:
        """Queue a few more files, for snapshots that are still in `memory`. False at the end."""
        if self._steps:
            step = self._steps.popleft()  # One that raises is not tried again.
            if not step():
                self._steps.appendleft(step)
        elif self._unsaved:
            self._plan(self._unsaved.popleft(), memory, with_reply=False)
        return bool(self._steps or self._unsaved)

    def flush(self, memory: PrefixCache) -> None:
        """Save all that is left, with the last reply, and wait until it is on disk."""
        self.writer.call_when_idle(None)
        latest, self._latest = self._latest, None
        if latest and latest in self._unsaved:
            self._unsaved.remove(latest)
        self._finish(memory)
        if latest:
            self._plan(latest, memory, with_reply=True)
            self._finish(memory)

    def clear(self) -> None:
        """Delete this model's files."""
        self._unsaved.clear()
        self._steps.clear()
        self._latest = None
        self._list_files()
        self._delete(self._names)

    def discard(self, tokens: bytes) -> None:
        """Delete the files for prefixes of `tokens`."""
        self._list_files()
        self._delete([name for _, name in self._along(tokens, "")])

    def _delete(self, names: Iterable[str]) -> None:
        self.writer.submit(partial(self.store.remove, names))  # After any that are still queued.
        self.writer.wait()
        self._list_files()

    def _finish(self, memory: PrefixCache) -> None:
        self.writer.wait()
        while self._steps or self._unsaved:
            self.save_more(memory)
            self.writer.wait()

    def _read(
        self, name: str, header: Header, prefix: bytes, new_cache: Callable[[], ModelCache]
    ) -> Snapshot:
        chain = self._chain(header["segment"])
        last, empty = chain[header["segment"]], new_cache()
        if last.tower != self._tower_of(prefix):
            raise UnreadableFile(name)
        blank = BlankSnapshot(empty, header)
        ends = [[0] * len(last.lengths), *(segment.lengths for segment in chain.values())]
        files = [(name, header, blank.state_parts())] + [
            (each, asdict(segment), blank.segment_parts(*span))
            for (each, segment), span in zip(chain.items(), pairwise(ends), strict=True)
        ]
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(lambda file: self.store.read(*file), files))
        restored, hidden_state = blank.finish(last.stop, last.lengths)
        self.writer.submit(partial(self.store.touch, [name, *reversed(chain)]))
        return Snapshot(prefix, restored, Kind.KEY, hidden_state)

    def _plan(self, request: _Request, memory: PrefixCache, with_reply: bool) -> None:
        """Keep the states at the request's turn boundaries and its end, and a few between them.

        The others along it are deleted, or one long chat would push all else out of the folder.
        A template may rewrite what follows the last boundary, so that is saved only `with_reply`.
        """
        self._list_files()
        stored = dict(self._along(request.tokens, ".state"))
        held = {x.length: x for x in memory.along(request.tokens)}
        held = {n: x for n, x in held.items() if with_reply or x.kind != Kind.TAIL}
        lengths, kept = sorted(stored.keys() | held.keys()), [0]
        for length in lengths:
            is_likely = length in request.turns or length >= min(request.shared, lengths[-1])
            is_wanted = is_likely or length - kept[-1] >= STATE_SPACING
            if is_wanted and (length in stored or self._is_worth_saving(held[length], kept[-1])):
                kept.append(length)
        # The steps hold tokens and not snapshots, which would keep memory and KV buffers in use.
        prefixes = [held[length].prefix for length in kept if length in held]
        self._steps += [partial(self._save_state, memory, prefix) for prefix in prefixes]
        self._steps.append(partial(self._keep_only, request.tokens, kept))

    def _save_state(self, memory: PrefixCache, prefix: bytes) -> bool:
        """False if only some of its segments could be queued yet."""
        name = self._stem(prefix) + ".state"
        if (snapshot := memory.get(prefix)) is None or not self._is_worth_saving(snapshot, 0):
            return True
        with suppress(UnreadableFile):
            header = self.store.header(name)
            last = self._chain(header["segment"])[header["segment"]]
            is_complete = header["arrays"]["hidden_state"] or snapshot.hidden_state is None
            if is_complete and last.tower == self._tower_of(prefix):
                return True
        if not (chain := self._extend_chain(snapshot)):
            return False
        header, parts = disk_format.state_bytes(_cache_of(snapshot), snapshot.hidden_state)
        self._write(name, header | {"segment": [*chain][-1]}, parts, chain)
        return True

    def _keep_only(self, tokens: bytes, lengths: Collection[int]) -> bool:
        """Mark the states of these lengths as used, and delete the others below the longest."""
        self._list_files()
        states, used = self._along(tokens, ".state"), set()
        for name in (name for length, name in states if length in lengths):
            with suppress(UnreadableFile):
                used |= {name, *self._chain(self.store.header(name)["segment"])}
        longest = max(map(_length, used), default=0)
        stale = [name for length, name in states if length < longest and length not in lengths]
        # A file must be evicted before those that it needs.
        order = sorted(used, key=lambda name: (-_length(name), name.endswith(".kv")))
        self.writer.submit(partial(self.store.remove, stale))
        self.writer.submit(partial(self.store.touch, order))
        self.writer.submit(self.store.trim)
        return True

    def _is_worth_saving(self, snapshot: Snapshot, below: int) -> bool:
        """`below` is the length of the nearest shorter state that is kept."""
        fixed = disk_format.fixed_bytes(_cache_of(snapshot))
        fits = fixed + disk_format.appended_bytes(_cache_of(snapshot)) < self.store.limit
        return fits and fixed <= (snapshot.length - below) * _STATE_BYTES_PER_TOKEN

    def _extend_chain(self, snapshot: Snapshot) -> Chain | None:
        """Queue the segments that the snapshot lacks. Returns its chain, unless the queue fills."""
        source, total, chain = _cache_of(snapshot), snapshot.length, self._longest_chain(snapshot)
        lengths = disk_format.appended_lengths(source)
        most = max(int(SEGMENT_BYTES * total / max(disk_format.appended_bytes(source), 1)), 1)
        parent = next(reversed(chain), None)
        last = chain[parent] if parent else Segment(None, 0, [0] * len(lengths), None)
        room = _QUEUED_BYTES - self.writer.queued_bytes  # It also bounds the time of one call.
        while (last.stop, last.lengths) != (total, lengths):
            if room <= 0:
                return None
            stop = min(last.stop + most, total)
            # In proportion, so that no row depends on a token past `stop`.
            ends = [max(x * stop // total, y) for x, y in zip(lengths, last.lengths, strict=True)]
            prefix = snapshot.prefix[: stop * TOKEN_BYTES]
            rows = disk_format.segment_bytes(source, last.lengths, ends)
            last = Segment(parent, stop, ends, self._tower_of(prefix))
            parent = f"{self._stem(prefix)}-{_hash(asdict(last))}.kv"
            self._write(parent, asdict(last), [rows], chain)
            chain[parent] = self._segments[parent] = last
            room -= len(rows)
        return chain

    def _longest_chain(self, snapshot: Snapshot) -> Chain:
        lengths = disk_format.appended_lengths(_cache_of(snapshot))
        for length, name in reversed(self._along(snapshot.prefix, ".kv")):
            with suppress(UnreadableFile):
                last = (chain := self._chain(name))[name]
                is_within = all(map(int.__le__, last.lengths, lengths))
                tower = self._tower_of(snapshot.prefix[: length * TOKEN_BYTES])
                if is_within and last.tower == tower:
                    return chain
        return {}

    def _chain(self, last: str) -> Chain:
        """Raises UnreadableFile if any segment is missing."""
        name: str | None = last
        segments = []
        while name:
            if name not in self._names:
                raise UnreadableFile(name)
            if name not in self._segments:
                self._segments[name] = Segment(**self.store.header(name))
            segments.append((name, self._segments[name]))
            name = self._segments[name].parent
        return dict(reversed(segments))

    def _write(self, name: str, header: Header, parts: list[memoryview], needs: Chain) -> None:
        write = partial(self.store.write, name, header, parts, [*needs])
        self.writer.submit(write, name, sum(map(len, parts)))
        self._names.add(name)

    def _list_files(self) -> None:
        # The queue comes first, so that a file is not missed on its way from one to the other.
        self._names = self.writer.queued_names() | self.store.names(self._model)
        self._segments = {name: x for name, x in self._segments.items() if name in self._names}

    def _along(self, tokens: bytes, suffix: str) -> list[tuple[int, str]]:
        """The files for prefixes of `tokens`, each with its length, shortest first."""
        files = sorted((_length(name), name) for name in self._names if name.endswith(suffix))
        stems = self._stems(tokens, (n for n, _ in files if n * TOKEN_BYTES <= len(tokens)))
        return [(n, name) for n, name in files if n in stems and name.startswith(stems[n])]

    def _stem(self, prefix: bytes) -> str:
        length = len(prefix) // TOKEN_BYTES
        return self._stems(prefix, [length])[length]

    def _stems(self, tokens: bytes, lengths: Iterable[int]) -> dict[int, str]:
        """How the names of the files for these ascending `lengths` begin."""
        digest, stems = hashlib.sha256(), {}
        for start, stop in pairwise([0, *lengths]):
            digest.update(tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES])
            stems[stop] = f"{self._model}-{stop}-{digest.hexdigest()[:32]}"
        return stems

    def _tower_of(self, prefix: bytes) -> str | None:
        return self._tower() if np.frombuffer(prefix, np.intc).min() < 0 else None


def _cache_of(snapshot: Snapshot) -> ModelCache:
    assert isinstance(snapshot.cache, ModelCache)  # `open_disk_cache` refuses any other.
    return snapshot.cache


def _length(name: str) -> int:
    return int(name.split("-")[1])


def _hash(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
