"""Files, folders and pictures as the content parts of a message, with their cost in tokens."""

import io
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from mlx_qnext.cli.terminal import harmless
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.media.documents import is_pdf, pdf_pages, render_page
from mlx_qnext.media.folders import files_at, is_glob
from mlx_qnext.media.sources import encode_data_url
from mlx_qnext.text.messages import Json
from mlx_qnext.util.files import decode_text

Part = str | Json  # Text, or the content part of an image or a video.

PHOTO_PIXELS = 2**21  # 2,048 tokens.
LARGEST_TEXT = 32_000_000  # Bytes: several times the longest context.
LARGEST_COPY = 32_000_000  # Bytes of an image that a chat keeps its own copy of.
IMAGES = "jpe?g|jfif|png|hei[cf]|hif|webp|avif|gif|tiff?|bmp"
VIDEOS = "mp4|m4v|mov|webm|mkv|avi|mpe?g|wmv|flv|3gp|ogv|m2ts"
_BLOCK = 2**16  # Characters that are tokenized at a time, and bytes that are checked for text.
_NAMED = 5  # A remark names this many of the files that are left out.


@dataclass
class Attachment:
    name: str
    parts: list[Part] = field(default_factory=list)
    tokens: int = 0
    files: int = 1
    remarks: list[str] = field(default_factory=list)  # What was scaled or left out.

    def __str__(self) -> str:
        return f"{self.name} ({f'{self.files:,} files, ' * (self.files > 1)}{self.tokens:,} tokens)"


@dataclass(frozen=True)
class _Scan:
    """A page that is drawn only once the rest is known to fit."""

    file: Path
    index: int
    name: str


class FileReader:
    """Reads the files for one message, which share the context. It stops when they overflow it."""

    def __init__(self, engine: DirectEngine, options: Json) -> None:
        self._engine, self._options = engine, options
        self._used = 0

    def read(self, kind: str, path: Path) -> Attachment:
        """`kind` is "image", "video", or "file" for whatever its name or content says."""
        if kind == "file" and os.path.isfile(path):  # noqa: PTH113 (Path's can raise)
            kind = kind_by_suffix(path)
        attachment = self._documents(path) if kind == "file" else self._picture(kind, path)
        self._used += attachment.tokens
        return attachment

    def _picture(self, kind: str, path: Path) -> Attachment:
        """An image is copied in, as its file may go away."""
        part = by_path = {"type": kind, kind: str(path.absolute()), "name": path.name}
        with suppress(OSError):  # The engine will say why.
            if kind == "image" and path.is_file() and path.stat().st_size <= LARGEST_COPY:
                suffix = re.sub("[^a-z]", "", path.suffix.lower()).replace("jpg", "jpeg")
                part = by_path | {kind: encode_data_url(suffix or "unknown", path.read_bytes())}
        attachment = Attachment(path.name, [part])
        try:
            tokens = self._picture_tokens(part)
        except QNextError:
            self._picture_tokens(by_path)  # This error names the file.
            raise
        self._charge(attachment, tokens, "Scale it down with a lower max_pixels.")
        pixels = self._options.get("max_pixels")
        if (
            kind == "image"
            and (clip := self._engine.read_media(kind, part[kind], pixels, lambda: None)).is_reduced
        ):
            height, width = clip.frames.shape[2:4]
            attachment.remarks.append(
                f"It is scaled down to {width} x {height} pixels; a higher max_pixels keeps more."
            )
        return attachment

    def _documents(self, path: Path) -> Attachment:
        attachment = Attachment(path.name or str(path.absolute()))
        if is_many(path):
            pieces = self._folder(attachment, path)
        else:
            pieces = self._document(attachment, path, path.name)
        scans = sum(isinstance(piece, _Scan) for piece in pieces)
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                attachment.parts.append("".join(map(str, run)))
                continue
            for scan in run:
                assert isinstance(scan, _Scan)
                attachment.parts.append(part := self._drawn(scan))
                tokens, scans = self._picture_tokens(part), scans - 1
                # Every page is drawn with the same area, so the first tells whether all will fit.
                remedy = "Attach fewer scanned pages, or lower max_pixels."
                self._charge(attachment, tokens, remedy, to_come=int(0.9 * tokens * scans))
        return attachment

    def _folder(self, attachment: Attachment, path: Path) -> list[str | _Scan]:
        folder, files = files_at(path)
        pieces, left_out = [], []
        for file in files:
            try:
                pieces += self._document(attachment, file, str(file.relative_to(folder.parent)))
            except ContextError:
                raise
            except QNextError:
                left_out.append(str(file.relative_to(folder)))
        if not pieces:
            raise QNextError(f"No file of {path} has readable text. Name one to see why.")
        attachment.files = len(files) - len(left_out)
        if left_out:
            more = f" and {len(left_out) - _NAMED:,} more" * (len(left_out) > _NAMED)
            names = ", ".join(left_out[:_NAMED])
            attachment.remarks.append(f"Left out, with no readable text: {names}{more}.")
        return pieces

    def _document(self, attachment: Attachment, path: Path, name: str) -> list[str | _Scan]:
        text, name = _read_text(path), harmless(name).replace("\n", " ")
        if text is None:
            return self._pdf(attachment, path, name)
        if not text.strip():
            raise QNextError(f"{path} is empty. Name a file with text in it.")
        return [self._counted(attachment, f"{name}:\n{fenced(text)}\n\n")]

    def _pdf(self, attachment: Attachment, path: Path, name: str) -> list[str | _Scan]:
        pieces: list[str | _Scan] = []
        can_see, has_content, unseen = self._engine.has_vision_tower, False, 0
        for page in pdf_pages(path):
            heading = f"{name}, page {page.index + 1} of {page.count}"
            if page.is_scanned and can_see:
                pieces += [
                    self._counted(attachment, f"{heading}:\n"),
                    _Scan(path, page.index, heading),
                ]
            else:
                body = fenced(page.text) if page.text else "[This page has no text.]"
                pieces.append(self._counted(attachment, f"{heading}:\n{body}\n\n"))
                unseen += page.is_scanned
            has_content |= bool(page.text) or (page.is_scanned and can_see)
        if unseen and not has_content:
            raise QNextError(
                f"{path} is a scan, and this model has no vision tower to read it. Use a model "
                "that has one, or add the text with OCR."
            )
        if not has_content:
            raise QNextError(f"{path} is empty. Name a file with text in it.")
        if unseen:
            attachment.remarks.append(
                f"This model has no vision tower, so it cannot see the scanned pages of {name}: "
                f"{unseen:,} of {len(pieces):,}."
            )
        return pieces

    def _drawn(self, scan: _Scan) -> Json:
        pixels = min(self._options.get("max_pixels") or PHOTO_PIXELS, 8 * PHOTO_PIXELS)
        render_page(scan.file, scan.index, pixels).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        url = encode_data_url("jpeg", jpeg.getvalue())
        return {"type": "image", "image": url, "name": scan.name}

    def _counted(self, attachment: Attachment, text: str) -> str:
        """In blocks, because tokenizing takes over a hundred times a text's size in memory."""
        for start in range(0, len(text), _BLOCK):
            tokens = len(self._engine.tokenizer.encode(text[start : start + _BLOCK]))
            self._charge(attachment, tokens, "Attach a part of it.")
        return text

    def _picture_tokens(self, part: Json) -> int:
        def tokens(*parts: Json) -> int:
            message = {"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}
            return self._engine.count_tokens([message], **self._options)

        return tokens(part) - tokens()

    def _charge(self, attachment: Attachment, tokens: int, remedy: str, to_come: int = 0) -> None:
        attachment.tokens += tokens
        least, limit = attachment.tokens + to_come, self._engine.context_limit
        if self._used + least >= limit:
            others = f" beside the other files' {self._used:,}" * bool(self._used)
            raise ContextError(
                f"{attachment.name} takes at least {least:,} tokens{others}, and the context "
                f"holds {limit:,}. {remedy}"
            )


def kind_by_suffix(path: Path) -> str:
    kinds = {"image": IMAGES, "video": VIDEOS}
    return next((k for k, x in kinds.items() if re.fullmatch(x, path.suffix[1:].lower())), "file")


def is_many(path: Path) -> bool:
    """Whether it is a folder or a glob."""
    return os.path.isdir(path) or (not os.path.lexists(path) and is_glob(str(path)))  # noqa: PTH112


def require_files(path: Path) -> None:
    """Raise if there is nothing to read there. This needs no model."""
    if is_many(path):
        files_at(path)
    elif not os.path.lexists(path):
        _read_text(path)


def content_parts(parts: list[Part]) -> list[Json]:
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return f"{fence}\n{text.removesuffix(chr(10))}\n{fence}"


def limited_text(data: bytes, origin: str) -> str:
    """Decode `data`, unless it is too long. Callers read one byte past LARGEST_TEXT to tell."""
    if len(data) > LARGEST_TEXT:
        raise ContextError(f"{origin} is over {LARGEST_TEXT // 10**6} MB. Give a part of it.")
    return decode_text(data, origin)


def _read_text(path: Path) -> str | None:
    """The file's text, or None for a PDF."""
    try:
        if path.exists() and not path.is_file():
            raise QNextError(f"{path} is a pipe or a device. Name a file.")
        with path.open("rb") as file:
            start = file.read(_BLOCK)
            file.seek(max(file.seek(0, os.SEEK_END) - 1024, 0))
            if is_pdf(start, file.read(1024)):
                return None
            if b"\0\0\0" in start:  # Not even UTF-16 has three, so the rest need not be read.
                raise QNextError(
                    f"{path} is neither text nor a PDF. Export it as one of those, or as an image."
                )
            file.seek(0)
            return limited_text(file.read(LARGEST_TEXT + 1), str(path))
    except OSError as error:
        raise QNextError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
