"""Where a picture's bytes come from: a file or a data URL. Nothing is fetched."""

import base64
import hashlib
import io
import os
import re
import stat
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_FILE = {"image": 10**9, "video": 20 * 10**9}  # Bytes.
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(?=/(?!/))", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*)://", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str  # For errors.
    identity: Hashable  # Changes when the content does.
    place: Path | str  # A file, or a data URL.

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            file = (
                self.place.open("rb") if isinstance(self.place, Path) else open_data_url(self.place)
            )
        except OSError as error:
            raise _unreadable(self.name, error) from None
        with file:
            if not file.read(1):
                raise QNextError(f"{self.name} is empty. Copy or export it again.")
            file.seek(0)
            yield file


def find(kind: str, source: str | os.PathLike[str]) -> Source:
    if isinstance(source, str) and is_data_url(source):
        _check_size(kind, name := f"The {kind} in the data URL", len(source) * 3 // 4)
        return Source(name, hashlib.sha256(source.encode(errors="replace")).digest(), source)
    path = local_path(os.fsdecode(source))
    # Base64 without its data: prefix arrives here, and would fill the screen.
    name = str(path) if len(str(path)) <= 1024 else f"{str(path)[:40]}…"
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        raise _unreadable(name, error) from None
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise QNextError(f"{name} is {what}. Name one {kind} file.")
    _check_size(kind, name, status.st_size)
    stamps = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return Source(name, stamps, path)


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def is_url(text: str) -> bool:
    return is_data_url(text) or bool(_FILE_URL.match(text) or _OTHER_URL.match(text))


def local_path(text: str) -> Path:
    """A path, or a file:// URL."""
    if not text.strip():
        raise QNextError("The path is empty. Give a file's path or a data URL.")
    if match := _FILE_URL.match(text):
        return Path(unquote(text[match.end() :], errors="surrogateescape"))
    if match := _OTHER_URL.match(text):
        raise QNextError(
            f"Nothing is fetched from other machines, so this {match[1][:20]}:// URL cannot be "
            "read. Download the file, and give its path or a data URL."
        )
    return user_path(text)


def data_url(image: "Image") -> str:
    """A PNG of the pixels that the model would see, upright and on white."""
    from mlx_qnext.media.images import given_image

    (picture := given_image(image).copy()).info.clear()
    picture.save(png := io.BytesIO(), "PNG", compress_level=1)
    return encode_data_url("png", png.getbuffer())


def encode_data_url(image_type: str, data: bytes | memoryview) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(data).decode()}"


def open_data_url(url: str) -> BinaryIO:
    """urllib's reader needs the padding, and silently drops the URL-safe alphabet's own letters."""
    header, comma, text = url.partition(",")
    try:
        data = unquote_to_bytes(text)
        if comma and not header.lower().rstrip().endswith(";base64"):
            return io.BytesIO(data)
        # Encoders differ: some wrap lines, drop the padding or use the URL-safe alphabet.
        if data := data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"="):
            return io.BytesIO(base64.b64decode(data + b"=" * (-len(data) % 4), validate=True))
    except ValueError:
        pass
    raise QNextError("The data URL holds no valid base64. Write it as data:TYPE;base64,DATA.")


def _check_size(kind: str, name: str, size: int) -> None:
    if size > LARGEST_FILE[kind]:
        raise QNextError(
            f"{name} is over {LARGEST_FILE[kind] // 10**9} GB, the limit for one {kind}. "
            "Export a smaller one."
        )


def _unreadable(name: str, error: Exception) -> QNextError:
    return QNextError(f"Cannot read {name}: {getattr(error, 'strerror', error)}. Check the path.")
