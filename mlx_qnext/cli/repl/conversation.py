"""The current conversation, which changes only by whole turns."""

from dataclasses import dataclass, field
from pathlib import PurePath

from mlx_qnext.cli.files import Part, content_parts
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.errors import QNextError
from mlx_qnext.media.sources import is_data_url
from mlx_qnext.text.messages import Json, take_media


@dataclass
class Conversation:
    messages: list[Json] = field(default_factory=list)
    options: Json = field(default_factory=dict)
    attachments: list[Part] = field(default_factory=list)  # Files that wait for a question.
    unanswered: list[Json] | None = None  # Messages whose reply failed or was stopped.

    @property
    def system(self) -> str:
        return text_of(self.messages[0]) if self._has_system() else ""

    @system.setter
    def system(self, text: str) -> None:
        opening = [{"role": "system", "content": text}] if text else []
        held = self._has_system()
        self.messages = opening + self.messages[held:]
        self.unanswered = self.unanswered and opening + self.unanswered[held:]

    @property
    def turns(self) -> int:
        return len(_questions(self.messages))

    def attach(self, parts: list[Part]) -> None:
        if any(part not in self.attachments for part in parts):
            self.attachments += parts

    def asking(self, text: str) -> list[Json]:
        """The messages followed by a new question, which takes the attachments."""
        return [*self.messages, _question([*self.attachments, text])]

    def asking_again(self, text: str | None = None) -> list[Json]:
        """The messages up to the last question, whose typed part `text` replaces."""
        messages = self.unanswered or self.messages
        if not (questions := _questions(messages)):
            raise QNextError("There is no message yet. Type one.")
        *before, last = messages[: questions[-1] + 1]
        files = _split(last)[0]
        files += [file for file in self.attachments if file not in files]
        return [*before, last if text is None else _question([*files, text])]

    def last_typed(self) -> str:
        return _split(self.asking_again()[-1])[1]

    def answer(self, asked: list[Json], reply: Reply) -> None:
        self.messages, self.unanswered = [*asked, reply.message], None
        self.attachments = [file for file in self.attachments if file not in _parts(asked[-1])]

    def undo(self) -> None:
        self.messages, self.unanswered = self.asking_again()[:-1], None
        self.attachments = []

    def drop_oldest(self, turns: int) -> None:
        def shorter(messages: list[Json]) -> list[Json]:
            starts = [*_questions(messages), len(messages)]
            return messages[: self._has_system()] + messages[starts[min(turns, len(starts) - 1)] :]

        self.unanswered = self.unanswered and shorter(self.unanswered)
        self.messages = shorter(self.messages)

    def _has_system(self) -> bool:
        return bool(self.messages) and self.messages[0]["role"] in ("system", "developer")


def text_of(message: Json) -> str:
    """A message's text, with a line that names each image or video."""
    return "".join(part if isinstance(part, str) else _label(part) for part in _parts(message))


def summary(message: Json) -> str:
    """The typed part of a message, and the names of its images and videos."""
    labels = [_label(part).rstrip() for part in _parts(message) if not isinstance(part, str)]
    return " ".join([_split(message)[1], *labels]).strip()


def picture_of(part: Json) -> tuple[str, str]:
    """The kind and the source of an image's or a video's part. Both are empty for text."""
    media = take_media([{"content": [part]}])[1]
    return (media[0][0], str(media[0][1])) if media else ("", "")


def _label(part: Json) -> str:
    kind, source = picture_of(part)
    name = part.get("name") or ("" if is_data_url(source) else PurePath(source).name)
    return f"[{kind}: {name}]\n" if name else f"[{kind}]\n"


def _questions(messages: list[Json]) -> list[int]:
    return [n for n, message in enumerate(messages) if message["role"] == "user"]


def _question(parts: list[Part]) -> Json:
    """Attachments stay parts of their own, so that an edit can keep them."""
    return {"role": "user", "content": content_parts(parts) if len(parts) > 1 else parts[0]}


def _split(message: Json) -> tuple[list[Part], str]:
    """The attachments and the last text. A session saved from Python may end on a picture."""
    parts = _parts(message)
    typed = [n for n, part in enumerate(parts) if isinstance(part, str)]
    text = str(parts.pop(typed[-1])) if typed else ""
    return parts, text


def _parts(message: Json) -> list[Part]:
    content = message.get("content") or ""
    if isinstance(content, str):
        return [content]
    return [part if picture_of(part)[0] else part.get("text", "") for part in content]
