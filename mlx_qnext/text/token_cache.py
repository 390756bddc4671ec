"""Remembers the tokens of recent prompts, so that a new turn tokenizes only its new text.

A tokenizer first splits its input at the added tokens, and encodes what lies between them
independently. A prompt is therefore cut before control tokens, and its segments are cached.
"""

import re
import sys
import threading
from array import array
from collections.abc import Iterable

from cachetools import LRUCache

from mlx_qnext.text.tokenizer import Tokenizer

MAX_BYTES = 32 << 20  # About three million tokens of English, with their text.
_ENTRY_BYTES = 400  # What the cache spends on an entry, beside its text and tokens.

_Segment = tuple[str, ...]  # The text, split at its marks, which differ from request to request.


class TokenCache:
    """Thread-safe. The least recently used segments go first."""

    def __init__(
        self, tokenizer: Tokenizer, separators: Iterable[str], max_bytes: int = MAX_BYTES
    ) -> None:
        """`separators` are the control tokens before which a prompt may be cut."""
        self._tokenizer = tokenizer
        usable = filter(tokenizer.always_splits, separators)
        self._separator = re.compile("|".join(map(re.escape, usable)) or "(?!)")
        self._entries: LRUCache = LRUCache(max_bytes, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def encode(self, text: str, mark: str, limit: int | None = None) -> list[int]:
        """The same tokens as `Tokenizer.encode_marked`. New text far over `limit` is refused."""
        cuts = [found.start() for found in self._separator.finditer(text)]
        spans = zip([0, *cuts], [*cuts, len(text)], strict=True)
        segments = [tuple(text[start:stop].split(mark)) for start, stop in spans]
        with self._lock:
            known = {s: entry[0] for s in segments if (entry := self._entries.get(s))}
        new = [segment for segment in segments if segment not in known]
        self._tokenizer.check_length("".join(map("".join, new)), limit)
        new = list(dict.fromkeys(new))
        encoded = self._tokenizer.encode_marked([mark.join(segment) for segment in new], mark)
        for segment, tokens in zip(new, encoded, strict=True):
            known[segment] = array("I", tokens).tobytes()
            self._remember(segment, known[segment])
        return array("I", b"".join(map(known.__getitem__, segments))).tolist()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _remember(self, segment: _Segment, packed: bytes) -> None:
        size = _ENTRY_BYTES + sum(map(sys.getsizeof, segment)) + len(packed)
        if size <= self._entries.maxsize:
            with self._lock:
                self._entries[segment] = packed, size
