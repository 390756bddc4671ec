"""Reading text and JSON files however they were saved, and writing private ones atomically."""

import codecs
import json
import os
import tempfile
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from mlx_qnext.errors import QNextError

PARTIAL_PREFIX = ".partial-"  # Begins the name of a file that `write_private` has not finished.
_LFS_POINTER = b"version https://git-lfs"
_BLOCK = 2**16


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """For files that only save time, and that can be deleted."""
    return _own_folder("XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    """For saved chats, the input history, logs, and the choices that the commands remember."""
    return _own_folder("XDG_STATE_HOME", ".local/state")


def data_folder() -> Path:
    """For what the user has made, and would miss."""
    return _own_folder("XDG_DATA_HOME", ".local/share")


def _own_folder(variable: str, in_home: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / in_home, "mlx-qnext")


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def read_user_text(path: str | os.PathLike[str], most: int | None = None) -> str:
    """Read a text file that the user named, or no more than its first `most` bytes."""
    try:
        with user_path(path).open("rb") as file:
            blocks = iter(partial(file.read, _BLOCK), b"")  # One read would allocate all `most`.
            data = b"".join(islice(blocks, None if most is None else most // _BLOCK + 1))
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "that is not a path"
        shown = path if isinstance(path, os.PathLike) else str(path)[:80]  # It may be the text.
        raise QNextError(f"Cannot read {shown}: {reason}. Name a text file.") from None
    return decode_text(data[:most], str(path), is_cut=most is not None and len(data) > most)


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise QNextError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def decode_text(data: bytes, origin: str, guess: bool = True, is_cut: bool = False) -> str:
    """The text, with every line ending as `\\n`. If it has to `guess` the encoding, it warns.

    If `data` `is_cut` from a longer text, it may end inside a character, which is left out.
    """
    is_marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:  # These two come first, because a detector misreads short texts in them.
        decoder = codecs.getincrementaldecoder("utf-16" if is_marked else "utf-8")()
        text = decoder.decode(data, final=not is_cut).removeprefix("\ufeff")
    except UnicodeDecodeError:
        text = None
    if guess and not is_marked and (text is None or "\0" in text):
        text = _detect_text(data, origin, is_cut)
    if text is None or "\0" in text:
        raise QNextError(f"{origin} is not UTF-8 text, or holds binary data. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _detect_text(data: bytes, origin: str, is_cut: bool) -> str | None:
    from charset_normalizer import from_bytes

    # With more candidates than these, short texts come out garbled. Any bytes can pass for UTF-16,
    # so it is a candidate only if they hold one of its spaces or line ends.
    is_wide = any(pair in data for pair in (b"\0 ", b" \0", b"\0\n", b"\n\0"))
    encodings = ["utf_16_le", "utf_16_be"] if is_wide else ["cp1252", "gb18030", "cp932"]
    if is_cut and (end := max(data.rfind(b"\n"), data.rfind(b" "))) > 0:
        data = data[: end - end % 2 * is_wide]
    match = from_bytes(data, cp_isolation=encodings, enable_fallback=False).best()
    if match is None or "\0" in (text := str(match)):
        return None
    warnings.warn(
        f"{origin} is not UTF-8, and was read as {match.encoding}. "
        "If that is wrong, save it as UTF-8.",
        stacklevel=3,
    )
    return text


def read_text(path: Path) -> str:
    """Read a model's or a session's file. Another encoding than Unicode would mean damage."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise QNextError(
            f"Cannot read {path}: {error.strerror}. Check the folder, or download the model again."
        ) from None
    refuse_lfs_pointer(path, data)
    return decode_text(data, str(path), guess=False)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in `path`; an empty one if the file is `optional` and absent."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise QNextError(
            f"{path} is not valid JSON ({error}). Correct it, or download the model again."
        ) from None
    if not isinstance(value, dict):
        raise QNextError(f"{path} must hold a JSON object. Download the model again.")
    return value


def write_private(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Write a file that only its owner can read, either whole or not at all."""
    temporary = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(prefix=PARTIAL_PREFIX, dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except OSError as error:
        raise QNextError(
            f"Cannot write {path}: {error.strerror}. Check the folder and the free space."
        ) from None
    finally:
        if temporary:
            Path(temporary).unlink(missing_ok=True)
