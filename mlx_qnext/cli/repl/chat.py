"""A conversation with an engine: asks it, shows the reply, and keeps the chat on disk."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from mlx_qnext.cli.files import content_parts
from mlx_qnext.cli.precision import Reload
from mlx_qnext.cli.repl import photos
from mlx_qnext.cli.repl.conversation import Conversation, picture_of, summary, text_of
from mlx_qnext.cli.repl.saved_chats import Journal
from mlx_qnext.cli.terminal import is_styled, note, show_reply, status_line
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.options import checked_dtype
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.prefill_ahead import PrefillAhead
from mlx_qnext.engine.sequence import Progress
from mlx_qnext.engine.sessions import Session, read_session
from mlx_qnext.errors import ContextError, NotANumberError, QNextError
from mlx_qnext.media.sources import is_data_url, local_path
from mlx_qnext.text.messages import Json, take_media

_WAY_ON = "/trim forgets the oldest turns, and then /retry asks again; /clear starts afresh."
_DROP_IT = "/edit changes the message, and /undo drops it with its files."
_OVERFLOWED = "float16 overflowed, so the model is loaded again in bfloat16 and starts over."
_RECAP_CHARACTERS = 300

Load = Callable[[], tuple[DirectEngine, Reload | None]]


class Chat:
    def __init__(
        self,
        engine: DirectEngine,
        keeps_journal: bool,
        reload: Reload | None = None,
        find_model: Callable[[str], Load] | None = None,
    ) -> None:
        """With `reload`, the chat may change the model's type, and with `find_model` the model."""
        self._engine, self._reload, self._find_model = engine, reload, find_model
        self._dtype: str | None = engine.session([], {}).loading.get("dtype")
        self._pending: Load | None = None  # The engine is closed, and this loads the next one.
        self.confirm: Callable[[str, bool], bool] | None = None  # Takes a question and a default.
        self.conversation = Conversation()
        self.show_thinking = True
        self.draft = ""  # The text that the line editor starts with next time.
        self.editing = False  # The next message replaces the last.
        self.own_copies: set[Path] = set()  # Sessions that this conversation may overwrite.
        self._journal = Journal() if keeps_journal else None
        self._unsaved = False

    @property
    def engine(self) -> DirectEngine:
        """A load that fails or is interrupted is tried again at the next use."""
        if self._pending:
            self._load(self._pending)
        return self._engine

    @property
    def session(self) -> Session:
        session = self._engine.session(self.conversation.messages, self.conversation.options)
        loading = {key: x for key, x in (session.loading | {"dtype": self._dtype}).items() if x}
        return replace(session, loading=loading)

    def ask(self, messages: list[Json]) -> None:
        """If the reply is stopped, the answer so far is kept. If there is none, nothing changes."""
        self.conversation.unanswered = messages
        seen: list[Reply] = []
        try:
            self._reply(self.visible(messages, note), seen)
        except ContextError as error:
            raise ContextError(f"{error} {_WAY_ON if len(messages) > 2 else _DROP_IT}") from None
        except KeyboardInterrupt:
            if any(piece.text for piece in seen):
                self._keep(messages, Reply.join(seen))
            raise
        self._keep(messages, reply := Reply.join(seen))
        usage, limit = reply.usage, self.engine.context_limit
        note(status_line(reply, limit), dim=True)
        if usage.prompt_tokens + usage.completion_tokens >= limit:
            note(f"The context is full. {_WAY_ON}")

    @contextmanager
    def prefilling(self, ahead: PrefillAhead, progress: Progress) -> Iterator[None]:
        """Prefill what the next message will follow, until the block ends."""
        talk = self.conversation
        if not (self._pending or self.editing or talk.unanswered):
            waiting: Json = {"role": "user", "content": content_parts(talk.attachments)}
            *messages, waiting = self.visible([*talk.messages, waiting], warn=lambda _: None)
            ahead.start(self.engine, messages, waiting["content"], dict(talk.options), progress)
        try:
            yield
        finally:
            ahead.stop()

    def visible(self, messages: list[Json], warn: Callable[[str], None]) -> list[Json]:
        """The messages to send, with a notice in place of each picture that cannot be seen."""
        can_see = self.engine.has_vision_tower

        def seen(part: Json) -> Json:
            kind, source = picture_of(part)
            if not source or (can_see and (is_data_url(source) or _is_file(source))):
                return part
            if can_see:
                warn(f"Warning: {source} is gone. The model cannot see it until you put it back.")
            return {"type": "text", "text": f"[This {kind} is no longer available.]\n"}

        return [
            message | {"content": [*map(seen, message["content"])]}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def change_model(self, name: str) -> None:
        """The conversation is kept. If the new model fails to load, the old one comes back."""
        if (find := self._find_model) is None:
            raise QNextError("This chat cannot change its model. Start another chat.")
        load, before = find(name), self.session.model
        self._pending = lambda: find(before)()
        self._engine.close()  # First, because the two models may not fit together.
        self._load(load)
        self._warn_if_blind()
        self.changed()

    def check(self, options: Json, system: str = "") -> None:
        """Raise if the options are bad. `stream` checks them at once, and runs only when read."""
        opening = [{"role": "system", "content": system}] if system else []
        if "progress" in options or "messages" in options:
            raise QNextError("progress and messages are not settings. Remove them.")
        self.engine.stream([*opening, {"role": "user", "content": "Hi"}], **options)

    def changed(self) -> None:
        """Write the messages now, so that a crash loses none."""
        if self._journal and (self.conversation.turns or self._journal.file):
            self._unsaved = True
            try:
                self._journal.write(self.session)
            except QNextError as error:
                note(f"Warning: this chat is not being saved. {error}")

    def save(self, file: Path) -> None:
        self.engine.save_session(file, self.conversation.messages, **self.conversation.options)

    def switch(self, conversation: Conversation, resumed: Path | None = None) -> None:
        self.close()
        if self.conversation.attachments and conversation is not self.conversation:
            note("The files that were not yet sent are dropped.", dim=True)
        self.conversation, self.own_copies = conversation, {resumed} if resumed else set()
        self._journal = self._journal and Journal(resumed)

    def load(self, file: Path) -> None:
        saved, notice = read_session(file)
        if saved.model == self.session.model:
            self._change_type(saved.loading.get("dtype"))  # Or its state would be of no use.
        session = self.engine.load_session(file)
        conversation = Conversation(photos.restored(session.messages, file), dict(session.options))
        try:
            self.check(conversation.options)
        except QNextError as error:
            note(f"Warning: the session's settings are left out. {error}")
            conversation.options = {}
        # A damaged file may hold the user's edits, so it is never written over.
        self.switch(conversation, None if notice else file)
        self._warn_if_blind()
        note(f"Opened {file.stem}. Turns so far: {conversation.turns}.", dim=True)
        for message in conversation.messages[-2:] if conversation.turns else ():
            text = f"> {summary(message)}" if message["role"] == "user" else text_of(message)
            note(text[:_RECAP_CHARACTERS] + "…" * (len(text) > _RECAP_CHARACTERS), dim=True)

    def close(self) -> None:
        """Save the cache beside the messages, so that resuming needs no prefill."""
        if self._journal and self._unsaved and not self._pending:
            try:
                self.save(file := self._journal.write(self.session))
                photos.delete(file)
            except QNextError as error:
                note(f"Warning: {error}")
            finally:
                self._journal.written()
            self._unsaved = False

    def _load(self, load: Load) -> None:
        (self._engine, self._reload), self._pending = load(), None
        self._dtype = self._engine.session([], {}).loading.get("dtype")

    def _warn_if_blind(self) -> None:
        everything = self.conversation.asking("")
        if not self.engine.has_vision_tower and take_media(everything)[1]:
            note("Warning: this model has no vision tower, so it cannot see this chat's pictures.")

    def _keep(self, messages: list[Json], reply: Reply) -> None:
        self.conversation.answer(messages, reply)
        self.changed()

    def _change_type(self, dtype: str | None) -> None:
        if (reload := self._reload) and dtype != self._dtype:
            checked_dtype(dtype)
            self.close()
            self._dtype, self._pending = dtype, lambda: (reload(dtype), reload)
            self._engine.close()  # First, because two copies of the model may not fit.

    def _reply(self, messages: list[Json], seen: list[Reply]) -> None:
        try:
            return self._stream(messages, seen)
        except NotANumberError:
            if not (self._reload and self._dtype == "float16"):
                raise
        # Only here has the error let go of the model.
        note(_OVERFLOWED)
        seen.clear()
        self._unsaved = False  # A state in float16 is no longer worth saving.
        self._change_type("bfloat16")
        self.changed()
        self._stream(messages, seen)

    def _stream(self, messages: list[Json], seen: list[Reply]) -> None:
        options = self.conversation.options
        if not (sys.stdin.isatty() and is_styled(sys.stdout)):
            with closing(self.engine.stream(messages, **options)) as pieces:
                show_reply(pieces, seen, self.show_thinking)
            return
        from mlx_qnext.cli.repl.display import reply_view  # Rich is slow to import.

        with (
            reply_view(self.show_thinking) as view,
            closing(self.engine.stream(messages, progress=view.progress, **options)) as pieces,
        ):
            for piece in pieces:
                seen.append(piece)
                view.add(piece)


def _is_file(source: str) -> bool:
    try:
        return os.path.isfile(local_path(source))  # noqa: PTH113 (Path's can raise)
    except QNextError:
        return False
