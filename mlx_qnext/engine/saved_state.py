"""The state that is saved beside a session's messages, so that they need no prefill."""

import os
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_qnext.engine.sessions import (
    FORMAT_KEY,
    FORMAT_VERSION,
    Session,
    require_replaceable,
    session_files,
    write_session,
)
from mlx_qnext.engine.snapshots import Kind, Snapshot, Snapshots, pack, unpack
from mlx_qnext.engine.state_file import read_tree, write_tree
from mlx_qnext.model.interface import LanguageModel
from mlx_qnext.text.messages import Json

# From a state's tokens to what marks it as one model's.
Identify = Callable[[Sequence[int]], str]


def save(
    path: str | os.PathLike[str],
    session: Session,
    identity: Identify,
    model: LanguageModel,
    kept: Sequence[Snapshot],
) -> None:
    """`kept` lie along one sequence, shortest first. One from `forward` has no tokens."""
    file, state_file = session_files(path)
    require_replaceable(file)
    write_session(file, session)
    tokens = unpack(kept[-1].prefix) if kept else []
    tree = {
        FORMAT_KEY: FORMAT_VERSION,
        "identity": identity(tokens),
        "session": session.to_json(),
        "tokens": mx.array(tokens, mx.int32),
        "states": model.export_states([snapshot.state for snapshot in kept]) if kept else None,
        "features": kept[-1].features if kept else None,
    }
    write_tree(state_file, tree)


class UnusableState(Exception):
    """Its text completes "The saved state ..."."""


def read_state(
    path: str | os.PathLike[str],
    identity: Identify,
    model: LanguageModel,
    snapshots: Snapshots,
    room: float,
) -> list[Snapshot]:
    """What `save` kept. `snapshots` give way, so that with these they take at most `room` bytes."""
    _, file = session_files(path)
    try:
        size, tree = file.stat().st_size, read_tree(file)
    except FileNotFoundError:
        raise UnusableState("is missing") from None
    except OSError as error:
        raise UnusableState(f"cannot be read ({error.strerror})") from None
    except (ValueError, KeyError, RuntimeError):
        raise UnusableState("is damaged") from None
    if tree.get(FORMAT_KEY) != FORMAT_VERSION:
        raise UnusableState("is from a newer mlx-qnext")
    if tree["identity"] != identity(tokens := tree["tokens"].tolist()):
        raise UnusableState("is from another model, adapter, quantization, dtype or kv_bits")
    if size > room:
        raise UnusableState("does not fit in the memory for it")
    snapshots.shrink(room - size, room - size)
    states = model.import_states(tree["states"]) if tree["states"] else []
    kept = [Snapshot(pack(tokens[: state.lengths[0]]), state, Kind.KEY) for state in states]
    if kept:
        kept[-1].features = tree.get("features")
    mx.eval([(snapshot.state.arrays(), snapshot.features) for snapshot in kept])
    return kept


def worth_saving(
    turns: list[Json], encode: Callable[[list[Json]], list[int]], snapshots: Snapshots
) -> list[Snapshot]:
    """Those for the next request, and for asking the last question again, changed or not."""
    question = {"role": "user", "content": "?"}
    if turns and isinstance(turns[-1], dict) and turns[-1].get("role") in ("user", "tool"):
        whole = encode(turns)  # The reply is still to come, so the prompt is known to its end.
        prompts = [whole, whole[:-1], encode([*turns[:-1], question])]
    else:
        prompts = [encode([*turns[:end], question]) for end in (None, -2)]
    packed = [*map(pack, prompts)]
    kept = {snapshot for prompt in packed if (snapshot := snapshots.longest(prompt))}
    along = (snapshot for snapshot in kept if packed[0].startswith(snapshot.prefix))
    return sorted(along, key=lambda snapshot: snapshot.length)
