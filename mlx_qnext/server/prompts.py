"""Builds the engine's requests from translated messages. It runs off the event loop."""

import json
import threading
from collections import Counter
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect

from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.options import TEMPLATE_OPTIONS
from mlx_qnext.engine.sequence import Sequence
from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.media.clip import Clip
from mlx_qnext.media.documents import read_document
from mlx_qnext.media.sources import open_data_url
from mlx_qnext.server.body import pick, present
from mlx_qnext.server.content import in_call_order, text_part
from mlx_qnext.server.items import RecentItems
from mlx_qnext.text.messages import Json
from mlx_qnext.util.numbers import checked_number

# Text with more characters than this for each token of context is refused by its length alone.
MAX_CHARACTERS_PER_TOKEN = 16
# Stop strings are looked for on the engine's thread, where every other reply would wait.
MAX_STOP_CHARACTERS = 4096


@dataclass(frozen=True)
class Served:
    """A model, with the options that apply where a request has none."""

    name: str
    defaults: Json
    items: RecentItems


class RequestBuilder:
    """Serves one HTTP request. Media are decoded on `decoders`, until `cancelled` is set."""

    def __init__(
        self, served: Served, engine: DirectEngine, decoders: Executor, cancelled: threading.Event
    ) -> None:
        self.served, self.engine = served, engine
        self.left_out = 0  # The parts that were replaced by a notice to the model.
        self._decoders, self._cancelled = decoders, cancelled
        self._limit = self.engine.context_limit
        self._used: Counter[str] = Counter()

    def chat_request(self, messages: list[Json], options: Json, is_new: bool = True) -> Sequence:
        """`is_new` is false if earlier messages were merged into the last one."""
        messages, options = self._prepare(messages, options, is_new)
        return self.engine.chat_request(messages, **options)

    def count_tokens(self, messages: list[Json], options: Json, is_new: bool) -> int:
        """Clients count a prompt that is too long before they compact it, so allow for more."""
        self._limit *= 2
        messages, options = self._prepare(messages, options, is_new)
        return self.engine.count_tokens(messages, **pick(options, *TEMPLATE_OPTIONS))

    def text_request(self, prompt: str | list[int], options: Json) -> Sequence:
        self._check(len(prompt))
        # 16 is this API's own default, and a base model would not stop by itself.
        options = {"max_tokens": 16} | pick(self.served.defaults, *options) | present(options)
        return self.engine.text_request(prompt, **_checked_stop(options))

    def _prepare(
        self, messages: list[Json], options: Json, is_new: bool
    ) -> tuple[list[Json], Json]:
        defaults = present(self.served.defaults)
        if options.get("reasoning_effort") is not None:
            defaults.pop("thinking", None)  # It would overrule the request's effort.
        if options.get("tools"):
            # Dropping a tool loop's thinking at the next message would change the cached prefix.
            defaults.setdefault("preserve_thinking", True)
        options = _checked_stop(defaults | present(options))
        # Only the user's latest message is refused for its parts, since it can still be corrected.
        # Agents put tools' attachments in such a message, so with tools nothing is refused.
        *before, last = [message.get("role") for message in messages[-2:]] or [None]
        is_new &= last == "user" and before != ["tool"] and not options.get("tools")
        messages = [
            self._message(message, options, strict=is_new and message is messages[-1])
            for message in in_call_order(messages)
        ]
        options.pop("add_vision_id", None)
        self._check(len(json.dumps([messages, options], ensure_ascii=False, default=lambda _: 0)))
        return messages, options

    def _message(self, message: Json, options: Json, strict: bool) -> Json:
        parts = []
        for part in message["content"]:
            try:
                parts += self._read(part, message.get("role"), options)
            except QNextError as error:
                if strict or isinstance(error, ContextError):
                    raise
                cause = str(error).partition(". ")[0]
                notice = f"\n[Something here cannot be shown to you. {cause}.]\n"
                parts.append(text_part(part.get("instead", notice)))
                self.left_out += "instead" not in part
        return message | {"content": parts}

    def _read(self, part: Json, role: Any, options: Json) -> list[Json]:
        match kind := part["type"]:
            case "text":
                return [part]
            case "error":
                raise part["error"]
            case "file":
                pages = []
                for page in read_document(open_data_url(part["url"]).read()):
                    self._used["characters"] += len(page)
                    self._check(self._used["characters"])
                    pages.append(f"\n\n{page}")
                return [text_part("".join(pages) + "\n\n")]
        if role not in ("user", "tool"):
            raise QNextError(f"Only a user's or a tool's message can hold this {kind}. Move it.")
        if (pixels := options.get("max_pixels")) is not None:
            pixels = checked_number("max_pixels", pixels, True, 1, float("inf"))
        clip = self._decoders.submit(self._decode, kind, part["url"], pixels).result()
        self._used.update({kind: 1, "tokens": clip.tokens})
        if self._used["tokens"] > self._limit:
            raise ContextError(
                f"The images and videos take more than the context's {self._limit:,} tokens. "
                "Send fewer, or lower max_pixels."
            )
        label = f"{'Picture' if kind == 'image' else 'Video'} {self._used[kind]}: "
        return [text_part(label if options.get("add_vision_id") else ""), {kind: clip}]

    def _decode(self, kind: str, url: str, max_pixels: int | None) -> Clip:
        self._check()
        return self.engine.read_media(kind, url, max_pixels, self._check)

    def _check(self, characters: int = 0) -> None:
        if self._cancelled.is_set():
            raise ClientDisconnect
        if characters > MAX_CHARACTERS_PER_TOKEN * self._limit:
            raise ContextError(
                f"It has {characters:,} characters, and the context holds "
                f"{self.engine.context_limit:,} tokens. Shorten it."
            )


def _checked_stop(options: Json) -> Json:
    stop = options.get("stop", "")
    if sum(map(len, map(str, stop if isinstance(stop, list) else [stop]))) > MAX_STOP_CHARACTERS:
        raise QNextError(f"The stop strings exceed {MAX_STOP_CHARACTERS} characters. Send fewer.")
    return options
