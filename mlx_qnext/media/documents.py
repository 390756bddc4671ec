"""What an attached file holds: a PDF's pages, or plain text."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_qnext.errors import QNextError, first_line
from mlx_qnext.util.files import decode_text

if TYPE_CHECKING:
    from PIL.Image import Image

_PDFIUM = threading.Lock()  # PDFium allows one call at a time in the whole process.
_STAMP = 100  # Characters of text that a scanner may add to a page, such as its own name.


@dataclass(frozen=True)
class Page:
    index: int
    count: int
    text: str
    is_scanned: bool  # What it shows is drawn, and is not in its text.

    def __str__(self) -> str:
        heading = f"Page {self.index + 1} of {self.count}"
        return f"[{heading}, text only]\n{self.text}" if self.text else f"[{heading} has no text]"


def is_pdf(start: bytes, end: bytes) -> bool:
    """A PDF may have other bytes before its header, but a text may also mention that header."""
    return start.startswith(b"%PDF-") or (b"%PDF-" in start[:1024] and b"%%EOF" in end[-1024:])


def read_document(data: bytes) -> Iterator[str]:
    """A page at a time, so that the caller can stop early."""
    if is_pdf(data, data):
        yield from map(str, pdf_pages(data))
        return
    try:
        text = decode_text(data, "The file")
    except QNextError:
        raise QNextError("The file is neither a PDF nor UTF-8 text. Send its text.") from None
    yield text


def pdf_pages(source: bytes | Path) -> Iterator[Page]:
    with _opened(source) as (pdf, count):
        for index in range(count):
            with _PDFIUM, closing(pdf[index]) as page, closing(page.get_textpage()) as layer:
                text = layer.get_text_bounded().replace("\r\n", "\n").strip()
                text = text.replace("\x02", "-\n")  # PDFium's mark for a hyphen at a line's end.
                is_scanned = len(text) < _STAMP and _is_drawn(page, text)
            yield Page(index, count, text, is_scanned)


def render_page(file: Path, index: int, pixels: int) -> "Image":
    """The page as an image with an area of about `pixels`."""
    with _opened(file) as (pdf, _), _PDFIUM, closing(pdf[index]) as page:
        scale = math.sqrt(pixels / math.prod(page.get_size()))
        with closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().convert("RGB")


def _is_drawn(page: Any, text: str) -> bool:
    """Whether it has an image or, with no text at all, any drawing."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_PATH

    kinds = [FPDF_PAGEOBJ_IMAGE] if text else [FPDF_PAGEOBJ_IMAGE, FPDF_PAGEOBJ_PATH]
    return any(True for _ in page.get_objects(kinds))


@contextmanager
def _opened(source: bytes | Path) -> Iterator[tuple[Any, int]]:
    import pypdfium2

    try:
        with _PDFIUM:
            pdf = pypdfium2.PdfDocument(source)
            count = len(pdf)
        try:
            yield pdf, count
        finally:
            with _PDFIUM:
                pdf.close()
    except pypdfium2.PdfiumError as error:
        name = source if isinstance(source, Path) else "The PDF"
        raise QNextError(
            f"{name} is damaged or needs a password ({first_line(error)}). Export it again."
        ) from None
