"""The snapshots that are saved beside a session's messages, so that those need no prefill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.engine.migrations import upgrade
from mlx_qnext.engine.multimodal import MultimodalProcessor
from mlx_qnext.engine.options import PathLike
from mlx_qnext.engine.prefix_cache import PrefixCache, Snapshot, pack, unpack
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.engine.sessions import (
    FORMAT_KEY,
    Session,
    require_replaceable,
    session_files,
    write_session,
)
from mlx_qnext.engine.state_file import read_tree, write_tree
from mlx_qnext.model.cache import Backlog
from mlx_qnext.model.model import Model
from mlx_qnext.text.messages import Json

STATE_FORMAT = 2


class UnusableState(Exception):
    """Its text completes "The saved state ..."."""


@dataclass(frozen=True)
class StateStore:
    """Saves and reads one model's state. `identity` is a hash of its weights and settings."""

    identity: Callable[[], str] = str
    multimodal: MultimodalProcessor | None = None
    format_1_identity: Callable[[], str | None] | None = None  # If that was a different one.

    def write(
        self, path: PathLike, session: Session, runner: ModelRunner, kept: Sequence[Snapshot]
    ) -> None:
        """`kept` lie along one sequence, shortest first. One from `forward` has no tokens."""
        file, state_file = session_files(path)
        require_replaceable(file)
        write_session(file, session)
        tokens = unpack(kept[-1].prefix) if kept else []
        text = np.frombuffer(session.to_json().encode(), np.uint8)
        tree = {
            FORMAT_KEY: STATE_FORMAT,
            "identity": self._identity(tokens),
            "drafter": runner.draft_model and runner.draft_model.identity(),
            "session": mx.array(text),  # Photos would overflow the header.
            "tokens": mx.array(tokens, mx.int32),
            "caches": runner.model.export_caches([each.cache for each in kept]) if kept else None,
            "hidden_state": kept[-1].hidden_state if kept else None,
        }
        write_tree(state_file, tree)

    def read(
        self, path: PathLike, runner: ModelRunner, prefix_cache: PrefixCache, room: float
    ) -> list[Snapshot]:
        """What `write` kept. The prefix cache makes way, so that both fit in `room` bytes."""
        _, file = session_files(path)
        try:
            if (size := file.stat().st_size) > room:
                raise UnusableState("does not fit in the memory for it")
            tree = read_tree(file)
        except FileNotFoundError:
            raise UnusableState("is missing") from None
        except OSError as error:
            raise UnusableState(f"cannot be read ({error.strerror})") from None
        except (ValueError, KeyError, RuntimeError):
            raise UnusableState("is damaged") from None
        if (version := tree.get(FORMAT_KEY)) not in (1, STATE_FORMAT):
            raise UnusableState("is from a newer mlx-qnext")
        tokens, older = tree["tokens"].tolist(), self.format_1_identity if version == 1 else None
        if tree["identity"] != (older() if older else self._identity(tokens)):
            raise UnusableState("is from another model, adapter, quantization, dtype or kv_bits")
        prefix_cache.evict(room - size)
        tree = upgrade(tree, runner) if version == 1 else tree
        caches: Any = runner.model.import_caches(tree["caches"]) if tree["caches"] else []
        if tree["drafter"] != (runner.draft_model and runner.draft_model.identity()):
            caches = [_without_drafter(cache, runner.model) for cache in caches]
        kept = [Snapshot(pack(tokens[: x.lengths[0]]), runner.adopt(x)) for x in caches]
        if kept:
            kept[-1].hidden_state = tree["hidden_state"]
        mx.eval([(snapshot.cache.arrays(), snapshot.hidden_state) for snapshot in kept])
        return kept

    def _identity(self, tokens: Sequence[int]) -> str:
        vision = self.multimodal if min(tokens, default=0) < 0 else None
        return self.identity() + (vision.tower.identity() if vision else "")


def worth_saving(
    turns: list[Json], encode: Callable[[list[Json]], list[int]], prefix_cache: PrefixCache
) -> list[Snapshot]:
    """The snapshots for the next request, and for asking the last question again or editing it."""
    question = {"role": "user", "content": "?"}
    if turns and isinstance(turns[-1], dict) and turns[-1].get("role") in ("user", "tool"):
        whole = encode(turns)  # The reply is still to come, so the prompt is known to its end.
        prompts = [whole, whole[:-1], encode([*turns[:-1], question])]
    else:
        prompts = [encode([*turns[:end], question]) for end in (None, -2)]
    packed = [*map(pack, prompts)]
    kept = {snapshot for prompt in packed if (snapshot := prefix_cache.longest(prompt))}
    along = (snapshot for snapshot in kept if packed[0].startswith(snapshot.prefix))
    return sorted(along, key=lambda snapshot: snapshot.length)


def _without_drafter(cache: Any, model: Any) -> Any:
    """Another drafter's entries are useless. Starting empty costs ours only some acceptance."""
    assert isinstance(model, Model)
    fixed, appended = (
        {name: value for name, value in entries.items() if name in model.stack.layout}
        for entries in (cache.fixed, cache.appended)
    )
    return replace(cache, fixed=fixed, appended=appended, backlogs=(Backlog(),))
