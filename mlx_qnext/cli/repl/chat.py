"""A conversation with an engine: asks it, shows the reply, and keeps the chat on disk."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mlx_qnext.cli.precision import Reload
from mlx_qnext.cli.repl.attachments import Picture, checked_part, without_lost_files
from mlx_qnext.cli.repl.conversation import Conversation, summary, text_of
from mlx_qnext.cli.repl.library import Journal
from mlx_qnext.cli.terminal import is_styled, note, show_reply, status_line
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.options import checked_dtype
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.sessions import Session, read_session
from mlx_qnext.errors import ContextError, NotANumberError, QNextError
from mlx_qnext.text.messages import Json

_WAY_ON = "/trim forgets the oldest turns, and then /retry asks again; /clear starts afresh."
_DROP_IT = "/edit changes the message, and /undo drops it with its files."
_OVERFLOWED = "float16 overflowed, so the model is loaded again in bfloat16 and starts over."
_RECAP_CHARACTERS = 300


class Chat:
    def __init__(
        self, engine: DirectEngine, keeps_journal: bool, reload: Reload | None = None
    ) -> None:
        """With `reload`, the chat may change the model's type."""
        self._engine, self._reload = engine, reload
        self._dtype: str | None = engine.session([], {}).loading.get("dtype")
        self._is_stale = False  # The engine is closed, and has yet to be loaded in `_dtype`.
        self.conversation = Conversation()
        self.show_thinking = True
        self.draft = ""  # The text that the line editor starts with next time.
        self.editing = False  # The next message replaces the last.
        self.own_copies: set[Path] = set()  # Sessions that this conversation may overwrite.
        self._journal = Journal() if keeps_journal else None
        self._unsaved = False

    @property
    def engine(self) -> DirectEngine:
        """A change of type that fails or is interrupted is tried again at the next use."""
        if self._reload and self._is_stale:
            self._engine, self._is_stale = self._reload(self._dtype), False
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
            self._reply(without_lost_files(messages), seen)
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

    def attach(self, pictures: list[Picture]) -> list[int]:
        """Attach all of them, or none if one cannot be read. Returns each one's token count."""
        waiting, options = self.conversation.attachments, self.conversation.options
        checked = [checked_part(self.engine, options, *picture) for picture in pictures]
        waiting.extend(part for part, _ in checked if part not in waiting)
        return [tokens for _, tokens in checked]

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
        if self._reload and saved.model == self.session.model:
            self._change_type(saved.loading.get("dtype"))  # Or its state would be of no use.
        session = self.engine.load_session(file)
        conversation = Conversation(list(session.messages), dict(session.options))
        try:
            self.check(conversation.options)
        except QNextError as error:
            note(f"Warning: the session's settings are left out. {error}")
            conversation.options = {}
        # A damaged file may hold the user's edits, so it is never written over.
        self.switch(conversation, None if notice else file)
        note(f"Opened {file.stem}. Turns so far: {conversation.turns}.", dim=True)
        for message in conversation.messages[-2:] if conversation.turns else ():
            text = f"> {summary(message)}" if message["role"] == "user" else text_of(message)
            note(text[:_RECAP_CHARACTERS] + "…" * (len(text) > _RECAP_CHARACTERS), dim=True)

    def close(self) -> None:
        """Save the cache beside the messages, so that resuming needs no prefill."""
        if self._journal and self._unsaved and not self._is_stale:
            try:
                self.save(self._journal.write(self.session))
            except QNextError as error:
                note(f"Warning: {error}")
            finally:
                self._journal.written()
            self._unsaved = False

    def _keep(self, messages: list[Json], reply: Reply) -> None:
        self.conversation.answer(messages, reply)
        self.changed()

    def _change_type(self, dtype: str | None) -> None:
        if dtype != self._dtype:
            checked_dtype(dtype)
            self.close()
            self._dtype, self._is_stale = dtype, True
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
