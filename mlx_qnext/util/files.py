"""Reading text and JSON files however they were saved, and writing private ones atomically."""

import codecs
import json
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlx_qnext.errors import QNextError

_LFS_POINTER = b"version https://git-lfs"


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """For files that only save time, and that can be deleted."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mlx-qnext")


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def read_user_text(path: str | os.PathLike[str]) -> str:
    """Read a text file that the user named."""
    try:
        data = user_path(path).read_bytes()
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "that is not a path"
        shown = path if isinstance(path, os.PathLike) else str(path)[:80]  # It may be the text.
        raise QNextError(f"Cannot read {shown}: {reason}. Name a text file.") from None
    return decode_text(data, str(path))


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise QNextError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def decode_text(data: bytes, origin: str, guess: bool = True) -> str:
    """The text, with every line ending as `\\n`. If it has to `guess` the encoding, it warns."""
    is_marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:  # These two come first, because a detector misreads short texts in them.
        text = data.decode("utf-16" if is_marked else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if guess and not is_marked and (text is None or "\0" in text):
        text = _detect_text(data, origin)
    if text is None or "\0" in text:
        raise QNextError(f"{origin} is not UTF-8 text, or holds binary data. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _detect_text(data: bytes, origin: str) -> str | None:
    from charset_normalizer import from_bytes

    # With more candidates than these, short texts come out garbled. Any bytes can pass for UTF-16,
    # so it is a candidate only if they hold one of its spaces or line ends.
    is_wide = any(pair in data for pair in (b"\0 ", b" \0", b"\0\n", b"\n\0"))
    encodings = ["utf_16_le", "utf_16_be"] if is_wide else ["cp1252", "gb18030", "cp932"]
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
    partial = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix=".partial-", dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    except OSError as error:
        raise QNextError(
            f"Cannot write {path}: {error.strerror}. Check the folder and the free space."
        ) from None
    finally:
        if partial:
            Path(partial).unlink(missing_ok=True)
