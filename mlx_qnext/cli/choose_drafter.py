"""Chooses the block drafter or MTP head for a command that was given none."""

from contextlib import suppress
from pathlib import Path

from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.block_draft.published import published_drafter
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.mtp import NoMtpHead, published_mtp, separate_mtp, stored_mtp
from mlx_qnext.checkpoint.names import full_name
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.cli.choose import is_qwen
from mlx_qnext.cli.terminal import agrees, note
from mlx_qnext.engine.loading import NativePlan
from mlx_qnext.engine.memory import useful_context
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import state_folder
from mlx_qnext.util.numbers import size_text

# A loaded drafter, with its 4-bit matrices and its cache, takes about this share of its download.
_LOADED_SHARE = 0.45


def missing_mtp(model: str, may_ask: bool) -> str | None:
    """The published MTP head for a model that has none, if it is cached or the user wants it."""
    folder, name = hub.locate(model), published_mtp(full_name(model))
    if name is None or not is_qwen(folder):
        return None
    checkpoint = open_checkpoint(settings := read_config(folder), open_stored(folder))
    with suppress(NoMtpHead):
        stored_mtp(checkpoint.parts, settings, checkpoint)
        return None
    with suppress(OSError, QNextError):  # Whatever goes wrong, the model still runs without.
        if not hub.cached_folder(name):
            if not may_ask or _declined(name).exists():
                return None
            offer = f"Fetch {name} ({size_text(hub.download_size(name))})?"
            if not _wants(name, f"{model} has no MTP head, which can speed it up. {offer}"):
                return None
        separate_mtp(hub.locate(name, "mtp"), checkpoint)
        return name
    return None


def with_chosen_drafter(plan: NativePlan, may_ask: bool, earlier: str | None = None) -> NativePlan:
    """`plan` with the drafter that a chat used `earlier`, or else the published one, if it fits.

    It is downloaded only if the user agrees. Whatever goes wrong, the model still runs without.
    """
    if (name := earlier or published_drafter(plan.source.name)) is None:
        return plan
    try:
        is_here = Path(name).is_absolute() or hub.cached_folder(name)
        if not (is_here or (may_ask and _wants_drafter(plan, name))):
            if earlier:
                note(f"It runs without the drafter {name}, which is not downloaded.", dim=True)
            return plan
        drafting = plan.drafting_with(name)
    except (OSError, QNextError) as error:
        note(f"It runs without the drafter {name}. {error}", dim=True)
        return plan
    if not drafting.has_room:
        note(f"It runs without the drafter {name}, as the memory budget has no room.", dim=True)
        return plan
    note(f"Drafting with {name}.", dim=True)
    return drafting


def _wants_drafter(plan: NativePlan, name: str) -> bool:
    if _declined(name).exists() or not plan.has_room:
        return False
    size = hub.download_size(name)
    context = plan.memory.with_weights(int(size * _LOADED_SHARE)).longest_context
    question = f"A drafter can speed this model up. Fetch {name} ({size_text(size)})?"
    fits = context >= useful_context(plan.checkpoint.config.context_length)
    return fits and _wants(name, question)


def _wants(name: str, question: str) -> bool:
    """Asks about a download. A refusal is recorded, so that the question is not asked again."""
    if not (is_wanted := agrees(question)):
        _declined(name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _declined(name).touch()
    return is_wanted


def _declined(name: str) -> Path:
    return state_folder() / "declined" / Path(name).name
