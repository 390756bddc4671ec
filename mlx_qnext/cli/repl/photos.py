"""A running chat's photos, in a folder beside its session, so that no turn writes them again.

The session names them by their paths, and so is an ordinary one. When the chat ends it is saved
whole, and the folder is deleted.
"""

import base64
import re
import shutil
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from mlx_qnext.media.sources import encode_data_url, is_data_url
from mlx_qnext.text.messages import Json, Medium, with_sources
from mlx_qnext.util.files import write_private

_SMALL = 2**16  # Characters of a data URL that is not worth a file.
_OPENING = re.compile(r"data:image/([a-z]{1,16});base64,")


class PhotoFiles:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # By data URL, so that each is hashed once.

    def stored(self, messages: list[Json], session: Path) -> list[Json]:
        """The messages with a path in place of each large image. Those not on disk are written."""
        known, self._names = self._names, {}

        def as_path(medium: Medium) -> object:
            url = medium[1]
            if not (isinstance(url, str) and len(url) > _SMALL and (match := _OPENING.match(url))):
                return url
            name = known.get(url) or f"{xxh3_128_hexdigest(url.encode())}.{match[1]}"
            if not (file := _folder(session) / name).exists():
                try:
                    write_private(file, [base64.b64decode(url[match.end() :], validate=True)])
                except ValueError:  # It would not come back as it was.
                    return url
            self._names[url] = name
            return str(file)

        return with_sources(messages, as_path)


def restored(messages: list[Json], session: Path) -> list[Json]:
    """The inverse of `stored`, for a chat that crashed. A missing photo stays a path."""
    folder = _folder(session)

    def as_url(medium: Medium) -> object:
        source = str(medium[1])
        if not is_data_url(source) and Path(source).parent.name == folder.name:
            file = folder / Path(source).name
            with suppress(OSError, ValueError):
                return encode_data_url(file.suffix[1:], file.read_bytes())
        return medium[1]

    return with_sources(messages, as_url)


def delete(session: Path) -> None:
    """For a session that now holds its photos itself."""
    shutil.rmtree(_folder(session), ignore_errors=True)


def _folder(session: Path) -> Path:
    return session.absolute().with_suffix(".photos")
