"""The folder of the prefix cache on disk: checksummed files, within a size and an age.

A file appears whole, by a rename, and is never changed afterwards. Any reader copes with one that
has vanished. So processes share the folder without a lock, and one that is killed harms nothing.
"""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_128

from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import PARTIAL_PREFIX, cache_folder, write_private

FORMAT = 1
MAX_AGE_SECONDS = 7 * 24 * 3600
MAX_FILES = 10_000  # Every request lists them.

_SUBFOLDER = "prefixes-"  # The format's number follows it.
_PARTIAL_SECONDS = 600  # The writer of an unfinished file that is this old has been killed.
_OUR_NAME = re.compile(
    r"[0-9a-f]{16}-[1-9][0-9]*-[0-9a-f-]+\.(kv|state)|" + re.escape(PARTIAL_PREFIX) + r"\w+"
)
_TRIMMED_SHARE = 0.9  # Trimming goes below the limit, so that the next file needs none.
_FREE_SHARE, _FREE_BYTES = 0.01, 2e9  # The lesser of these is left free on the disk.
_SIZE_BYTES, _CHECKSUM_BYTES, _MAX_HEADER_BYTES = 4, 16, 2**22

Header = dict[str, Any]


class UnreadableFile(Exception):
    """A file is missing or damaged, which only means that its tokens must be prefilled."""


def default_folder() -> Path:
    return cache_folder() / "prompts"


def folder_size(folder: Path) -> int:
    """The bytes of the cache's files in `folder`, whatever their format."""
    try:
        return sum(status.st_size for _, status in _every_file(folder))
    except OSError as error:
        raise QNextError(f"Cannot read {folder}: {error.strerror}. Check its owner.") from None


def empty_folder(folder: Path) -> int:
    """Delete the cache's files in `folder`, and nothing else. Returns the bytes freed."""
    try:
        files = list(_every_file(folder))
        for path, _ in files:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise QNextError(f"Cannot empty {folder}: {error.strerror}. Check its owner.") from None
    return sum(status.st_size for _, status in files)


class DiskStore:
    """A file is its header's size, the JSON header, a checksum, the payload and another checksum.

    Both checksums include the file's name, so a file is valid only where it was written.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        """Raises OSError if the folder cannot be made, or cannot be made private."""
        self.folder, self.limit = folder, limit
        self._files = folder / f"{_SUBFOLDER}{FORMAT}"
        self._size = self._count = 0  # As of the last trim, with this process's files since.
        self._make_private()
        self.trim()

    def names(self, start: str) -> set[str]:
        """The files whose names begin with `start`."""
        try:
            names = os.listdir(self._files)  # noqa: PTH208
        except OSError:  # The next write makes the folder again, or warns.
            return set()
        return {name for name in names if name.startswith(start) and _OUR_NAME.fullmatch(name)}

    def header(self, name: str) -> Header:
        try:
            with (self._files / name).open("rb") as file:
                return json.loads(self._read_header(file, name))
        except OSError:
            raise UnreadableFile(name) from None

    def read(self, name: str, header: Header, parts: Iterable[memoryview]) -> None:
        """Fill `parts` with the payload of the file that had this `header`. It is thread-safe."""
        try:
            with (self._files / name).open("rb") as file:
                if json.loads(text := self._read_header(file, name)) != header:
                    raise UnreadableFile(name)  # Another process has replaced it.
                checksum = xxh3_128(name.encode() + text)
                for part in parts:
                    file.readinto(part)
                    checksum.update(part)
                self._require(file.read(_CHECKSUM_BYTES + 1) == checksum.digest(), name)
        except OSError:
            raise UnreadableFile(name) from None

    def write(
        self, name: str, header: Header, parts: Sequence[memoryview], needs: Sequence[str]
    ) -> None:
        """A file is useless without those that it `needs`, so it is skipped if the last is gone."""
        if needs and not (self._files / needs[-1]).exists():
            return
        self._make_private()
        text = json.dumps(header).encode()
        size = _SIZE_BYTES + len(text) + sum(map(len, parts)) + 2 * _CHECKSUM_BYTES
        if self._size + size > self.limit or self._count >= MAX_FILES:
            self.trim(size, needs)
        if self._size + size > self.limit:
            return
        disk = shutil.disk_usage(self._files)
        if disk.free - size < min(disk.total * _FREE_SHARE, _FREE_BYTES):
            raise OSError(errno.ENOSPC, "The disk is nearly full")

        def contents() -> Iterator[bytes | memoryview]:
            checksum = xxh3_128(name.encode() + text)
            yield len(text).to_bytes(_SIZE_BYTES, "little") + text + checksum.digest()
            for part in parts:
                checksum.update(part)
                yield part
            yield checksum.digest()

        write_private(self._files / name, contents())
        self._size, self._count = self._size + size, self._count + 1

    def touch(self, names: Iterable[str]) -> None:
        """Mark them as just used. They will be evicted in this order."""
        for order, name in enumerate(names, time.time_ns() // 1000):
            with suppress(FileNotFoundError):
                os.utime(self._files / name, ns=(order * 1000,) * 2)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._files / name).unlink(missing_ok=True)

    def trim(self, incoming: int = 0, keep: Collection[str] = ()) -> None:
        """Delete what has expired, and the least recently used until `incoming` bytes fit."""
        files = sorted(_files_in(self._files), key=lambda file: file[1].st_mtime_ns)
        size, count, now = sum(status.st_size for _, status in files), len(files), time.time()
        share = _TRIMMED_SHARE if size + incoming > self.limit or count >= MAX_FILES else 1
        kept = set(keep)
        for path, status in files:
            if path.name.startswith(PARTIAL_PREFIX):
                goes = now - status.st_mtime > _PARTIAL_SECONDS
            else:
                is_over = size + incoming > self.limit * share or count > MAX_FILES * share
                goes = is_over or now - status.st_mtime > MAX_AGE_SECONDS
            if goes and path.name not in kept:
                path.unlink(missing_ok=True)
                size, count = size - status.st_size, count - 1
        self._size, self._count = size, count

    def _make_private(self) -> None:
        """The folder that the user named keeps its mode, as it may hold other things."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._files.mkdir(mode=0o700, exist_ok=True)
        if self._files.is_symlink() or (status := self._files.stat()).st_uid != os.getuid():
            raise OSError(errno.EPERM, f"{self._files.name} in it is a link, or another user's")
        if status.st_mode & 0o077:
            self._files.chmod(0o700)

    def _read_header(self, file: BinaryIO, name: str) -> bytes:
        size = int.from_bytes(file.read(_SIZE_BYTES), "little")
        text = file.read(min(size, _MAX_HEADER_BYTES))
        self._require(file.read(_CHECKSUM_BYTES) == xxh3_128(name.encode() + text).digest(), name)
        return text

    def _require(self, is_sound: bool, name: str) -> None:
        """A damaged file is deleted, so that it will be written again."""
        if not is_sound:
            self.remove([name])
            raise UnreadableFile(name)


def _every_file(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for subfolder in folder.glob(f"{_SUBFOLDER}[0-9]*"):
        if subfolder.is_dir() and not subfolder.is_symlink():
            yield from _files_in(subfolder)


def _files_in(subfolder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(FileNotFoundError):
        for path in subfolder.iterdir():
            if _OUR_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    yield path, path.lstat()
