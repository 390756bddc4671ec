"""DirectEngine, which is what callers use, and `load`, which makes one."""

import gc
import math
import warnings
from collections.abc import AsyncGenerator, Generator, Hashable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Items
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import mlx.core as mx

from mlx_qnext.engine import process, sessions
from mlx_qnext.engine.disk_cache import open_disk_cache
from mlx_qnext.engine.loading import LoadedModel, build, plan_load, settle_memory
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.engine.options import (
    TEMPLATE_OPTIONS,
    LoadOptions,
    Options,
    PathLike,
    load_options,
    make_options,
    with_keywords_of,
)
from mlx_qnext.engine.output_processor import OutputProcessor
from mlx_qnext.engine.output_stream import stream_outputs
from mlx_qnext.engine.outputs import ForwardResult, Reply
from mlx_qnext.engine.prefill import PrefillCaps, caps_for, plan_prefill, prefill, run_plan
from mlx_qnext.engine.prefix_cache import Snapshot
from mlx_qnext.engine.prompts import InputProcessor, Prompt
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.engine.sampler import chunk_logprobs, not_a_number
from mlx_qnext.engine.saved_state import StateStore, UnusableState, worth_saving
from mlx_qnext.engine.scheduler import Scheduler
from mlx_qnext.engine.sequence import Progress, Sequence
from mlx_qnext.engine.sessions import Session, SessionWarning
from mlx_qnext.engine.speculation import Speculator
from mlx_qnext.errors import QNextError, explaining_watchdog
from mlx_qnext.model.interface import Cache, LanguageModel
from mlx_qnext.text.constraints.mask import GrammarCompiler, allowed_tools
from mlx_qnext.text.messages import as_messages, plain_copy, plain_format, plain_tools
from mlx_qnext.text.parsing.reply import ReplyParser
from mlx_qnext.util.numbers import refuse_arrays

Messages = Items[Mapping[str, Any]] | str  # A string is one message from the user.


class DirectEngine:
    """Owns a model and its caches. `mlx_qnext.load` makes one, which any thread may use."""

    def __init__(self, loaded: LoadedModel) -> None:
        model, tokenizer, template = loaded.runner.model, loaded.tokenizer, loaded.template
        self.tokenizer = tokenizer
        self.experts = loaded.experts  # The experts' cache, if they are offloaded.
        self.has_vision_tower = loaded.multimodal is not None
        shares_budget, disk = loaded.options.memory is None, open_disk_cache(loaded)
        self.scheduler = Scheduler(
            loaded.runner, loaded.memory, shares_budget, loaded.multimodal, disk
        )
        stop_tokens = loaded.defaults.stop_tokens | tokenizer.stop_tokens
        sizes = model.vocab_size, model.context_length
        self._inputs = InputProcessor(tokenizer, template, stop_tokens, *sizes, loaded.multimodal)
        self.read_media = self._inputs.read_media  # For a server, which decodes ahead.
        self._grammars = GrammarCompiler(tokenizer, template, stop_tokens, model.vocab_size)
        self._defaults, self._options = loaded.defaults, loaded.options
        self._blank_session = loaded.session
        self._store = StateStore(loaded.identity, loaded.multimodal, loaded.format_1_identity)
        self._sequences: dict[Hashable, Cache] = {}  # The sequences that `forward` keeps.
        self._stepper = ThreadPoolExecutor(1, "astream")  # Its thread starts with the first use.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model and its caches. Unfinished replies, and later calls, raise QNextError."""
        if self.scheduler.defer(self.close):
            return
        with self.scheduler.lock():
            self._shut_down()

    @property
    def model(self) -> LanguageModel:
        return self.scheduler.runner.model

    @property
    def speculator(self) -> Speculator | None:
        return self.scheduler.runner.speculator

    @property
    def memory(self) -> MemoryPlan:
        return self.scheduler.memory

    @property
    def context_limit(self) -> float:
        """The most tokens in a prompt and its reply that the model and the memory allow."""
        return self.memory.context_limit(self._inputs.context_length)

    @property
    def snapshot_bytes(self) -> int:
        """The size of the prefix cache."""
        return self.scheduler.prefix_cache.nbytes

    @property
    def prompt_cache(self) -> Path | None:
        """The folder of the prefix cache on disk, if one is in use."""
        return self.scheduler.disk.folder if self.scheduler.disk else None

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """The reply to a conversation. Takes the options of `stream`."""
        return Reply.join(self.stream(messages, **options))

    def stream(
        self, messages: Messages, *, progress: Progress | None = None, **options: Any
    ) -> Generator[Reply, None, None]:
        """The reply in pieces, as it is produced. Bad input raises here, before the first piece."""
        return self._stream(self.chat_request(messages, **options), progress)

    async def achat(self, messages: Messages, **options: Any) -> Reply:
        """`chat` for asyncio. Cancelling the task stops the work."""
        async with aclosing(self.astream(messages, **options)) as pieces:
            return Reply.join([piece async for piece in pieces])

    def astream(
        self, messages: Messages, *, progress: Progress | None = None, **options: Any
    ) -> AsyncGenerator[Reply, None]:
        """`stream` for asyncio. Bad input raises in place of the first piece."""
        from mlx_qnext.engine.async_stream import stream_outputs_async

        self.scheduler.require_open()
        make = partial(self.chat_request, messages, **options)
        return stream_outputs_async(self.scheduler, self._stepper, make, _checked(progress))

    def generate(
        self, prompt: str | Iterable[int], *, progress: Progress | None = None, **options: Any
    ) -> Reply:
        """Continue raw text or token IDs, with no template."""
        return Reply.join(self._stream(self.text_request(prompt, **options), progress))

    def count_tokens(self, messages: Messages, **options: Any) -> int:
        """The length of a conversation's prompt, with these options of `stream`."""
        template, chosen = self._split(options)
        return len(self._inputs.chat(as_messages(messages), template, chosen.max_pixels).tokens)

    def chat_request(self, messages: Messages, /, **options: Any) -> Sequence:
        """What `stream` would run, checked and not yet submitted. It does no MLX work."""
        template, chosen = self._split(options)
        prompt = self._inputs.chat(
            as_messages(messages), template, chosen.max_pixels, self._inputs.context_length
        )
        self._inputs.require_context(len(prompt.tokens) + 1)
        is_free = chosen.response_format in (None, {"type": "text"})
        if template.get("continue_final_message") and not is_free:
            raise QNextError(
                "A JSON format holds a whole answer, so it cannot apply to one that is continued. "
                "Leave out the format, or the assistant's last message."
            )
        copies = bool(template.get("tools")) or not is_free
        chosen = replace(chosen, **self._defaults.for_chat(options, prompt.thinking, copies))
        return self._sequence(self._inputs.with_turns(prompt), chosen, True, template.get("tools"))

    def text_request(
        self, prompt: str | Iterable[int], /, prompt_logprobs: bool = False, **options: Any
    ) -> Sequence:
        """What `generate` would run, checked and not yet submitted."""
        chosen = make_options(self._defaults.sampling, options, self._inputs.vocab_size)
        tokens = self._inputs.raw(prompt, room=1)
        return self._sequence(Prompt(tokens, is_scored=bool(prompt_logprobs)), chosen)

    def forward(self, tokens: Iterable[int], sequence_id: Hashable = None) -> ForwardResult:
        """Run `tokens` after those of the sequence, or with no ID as a prompt of their own."""
        with self._locked():
            model = self.model
            cache = self._sequences.get(sequence_id) if _is_id(sequence_id) else None
            if isinstance(tokens, str):
                raise QNextError("forward takes token IDs. Use engine.tokenizer.encode(text).")
            held = cache.lengths[0] if cache else 0
            ids = self._inputs.raw(tokens, room=held)
            caps = self._make_room(held + len(ids), chunked=sequence_id is not None)
            try:
                logits, cache = prefill(model, ids, caps, cache or model.new_cache(len(ids)))
                logits = logits.astype(mx.float32)
                mx.eval(logits, cache.arrays())
                if math.isnan(logits[0]):
                    raise not_a_number()
            except BaseException:
                if not model.immutable_cache:
                    self.release(sequence_id)  # It has taken in an unknown part of the tokens.
                raise
            if sequence_id is not None:
                self._sequences[sequence_id] = cache
            return ForwardResult(logits, cache.lengths[0])

    def prefill_caps(self, sequence_id: Hashable = None) -> PrefillCaps:
        """Without an ID nothing carries state from chunk to chunk, so the prompt runs whole."""
        return caps_for(self.model, self.memory.chunk, carries_state=_is_id(sequence_id))

    def release(self, sequence_id: Hashable) -> None:
        """Forget one of `forward`'s sequences, if the engine has it."""
        self.scheduler.require_open()
        if _is_id(sequence_id):
            self._sequences.pop(sequence_id, None)

    def score(self, tokens: str | Iterable[int]) -> list[float]:
        """The log-probability of each token after the first."""
        with self._locked():
            ids, model = self._inputs.raw(tokens), self.model
            plan = plan_prefill(self._make_room(len(ids), chunked=True), len(ids) - 1)
            return [
                entry.logprob
                for chunk, hidden_states, _ in run_plan(model, ids, plan, model.new_cache(len(ids)))
                for entry in chunk_logprobs(model, hidden_states, ids, chunk, top=0)
            ]

    def clear_snapshots(self, *, on_disk: bool = True) -> None:
        """Empty this model's prefix cache, `on_disk` too, so that the next prompt runs whole."""
        with self._locked():
            if on_disk and self.scheduler.disk:
                self.scheduler.disk.clear()
            self.scheduler.prefix_cache.clear()
            self._inputs.template.token_cache.clear()
            mx.clear_cache()

    def session(self, messages: Messages, options: Mapping[str, Any]) -> Session:
        """A conversation, with what `load` needs to make this engine again."""
        try:
            turns, plain = [*map(dict, sessions.storable(as_messages(messages)))], dict(options)
        except (TypeError, ValueError):
            raise QNextError("A session takes a list of messages, and a dict of options.") from None
        for name, convert in (("tools", plain_tools), ("response_format", plain_format)):
            plain |= {name: convert(plain[name])} if name in plain else {}
        return replace(self._blank_session, messages=turns, options=plain)

    def save_session(self, path: PathLike, messages: Messages, **options: Any) -> None:
        """Save a conversation with the options of `stream`, and its state from the prefix cache."""
        with self._locked() as runner:
            template, chosen = self._split(options | {"continue_final_message": None})
            turns = plain_copy(sessions.storable(as_messages(messages)), "messages")
            if not isinstance(turns, list):
                raise QNextError("messages is not a list. Pass the conversation's messages.")
            encode = partial(self._inputs.probe, template, chosen.max_pixels)
            kept = worth_saving(turns, encode, self.scheduler.prefix_cache)
            self._store.write(path, self.session(turns, options), runner, kept)

    def load_session(self, path: PathLike) -> Session:
        """Open a saved conversation. If its state cannot be used, a SessionWarning says why."""
        with self._locked() as runner:
            session, notice = sessions.read_session(path)
            if notice:
                warnings.warn(notice, SessionWarning, stacklevel=2)
            memory, prefix_cache = self.memory, self.scheduler.prefix_cache
            room = min(memory.spare(1, 1), memory.prefix_limit(math.inf))
            try:
                prefix_cache.restore(self._store.read(path, runner, prefix_cache, room))
            except UnusableState as why:
                notice = f"The session's saved state {why}, so its messages will be read again."
                warnings.warn(notice, SessionWarning, stacklevel=2)
            return session

    def save_sequence(self, path: PathLike, sequence_id: Hashable) -> None:
        """Save the whole state of one of `forward`'s sequences, as a session with no messages."""
        with self._locked() as runner:
            if not _is_id(sequence_id) or sequence_id not in self._sequences:
                raise QNextError(f"There is no sequence {sequence_id!r}. Start one with forward.")
            kept = [Snapshot(b"", self._sequences[sequence_id])]
            self._store.write(path, self._blank_session, ModelRunner(runner.model), kept)

    def load_sequence(self, path: PathLike, sequence_id: Hashable) -> int:
        """Make a saved state the sequence with this ID. Returns its length in tokens."""
        with self._locked():
            if not _is_id(sequence_id):
                raise QNextError("Give the sequence an ID, such as a string or a number.")
            plain, room = ModelRunner(self.model), self.memory.spare(1, 1)
            try:
                if not (kept := self._store.read(path, plain, self.scheduler.prefix_cache, room)):
                    raise UnusableState("is empty")
            except UnusableState as why:
                raise QNextError(
                    f"The state saved as {path} {why}. Run its tokens again."
                ) from None
            self._sequences[sequence_id] = kept[-1].cache
            return kept[-1].length

    def _shut_down(self) -> None:
        """The work of `close`, which holds the lock. It may be called again."""
        self.scheduler.close()
        self._sequences.clear()
        self._inputs.template.token_cache.clear()
        self._store, self.experts = StateStore(), None
        gc.collect()
        settle_memory(self._options)

    @contextmanager
    def _locked(self) -> Iterator[ModelRunner]:
        """For work that must run between the steps of other threads. Raises after `close`."""
        with self.scheduler.lock(), explaining_watchdog():
            yield self.scheduler.runner

    def _make_room(self, context: int, chunked: bool) -> PrefillCaps:
        """For a pass that does not use the prefix cache."""
        memory = self.memory
        if not chunked:
            memory.require_whole(context)
        chunk = memory.chunk_for(context) if chunked else context
        self.scheduler.prefix_cache.evict(math.inf, memory.spare(context, chunk))
        return caps_for(self.model, chunk, chunked)

    def _split(self, options: Mapping[str, Any]) -> tuple[dict[str, Any], Options]:
        """The template's options, and the reply's."""
        self.scheduler.require_open()
        refuse_arrays(options)
        template = {n: options[n] for n in TEMPLATE_OPTIONS if options.get(n) is not None}
        if "tools" in template:
            template["tools"] = plain_tools(template["tools"])
        rest = {name: value for name, value in options.items() if name not in TEMPLATE_OPTIONS}
        return template, make_options(self._defaults.sampling, rest, self._inputs.vocab_size)

    def _sequence(
        self, prompt: Prompt, options: Options, chat: bool = False, tools: object = None
    ) -> Sequence:
        grammar = self._grammars.make(
            response_format=plain_format(options.response_format),
            tools=tools,
            tool_choice=options.tool_choice,
            parallel_tool_calls=options.parallel_tool_calls,
            chat=chat,
            thinking=prompt.thinking,
        )
        tools = None if options.tool_choice == "none" else tools
        parser = ReplyParser(
            self.tokenizer,
            stop=options.stop,
            chat=chat,
            thinking=prompt.thinking,
            tools=tools,
            allowed=allowed_tools(options.tool_choice)[0],
        )
        stop_tokens = self._inputs.stop_tokens
        outputs = OutputProcessor(len(prompt.tokens), options, parser, self.tokenizer, stop_tokens)
        return Sequence(prompt, options, outputs, grammar, self.memory, self.model.context_length)

    def _stream(
        self, sequence: Sequence, progress: Progress | None
    ) -> Generator[Reply, None, None]:
        return stream_outputs(self.scheduler, sequence, _checked(progress))


@with_keywords_of(LoadOptions)
def load(model: PathLike, **options: Any) -> DirectEngine:
    """Load a folder, a Hugging Face name or "demo". `close`, or a `with` block, frees it again.

    `dtype` is that of the activations, by default the checkpoint's. `kernels` is "auto", for ours
    wherever there is a GPU, or "reference", for plain MLX. `memory` bounds everything, and
    `snapshot_memory` the prefix cache. `kv_bits` quantizes keys and values. `wire_memory` keeps
    the weights resident on a Mac. `speculate` is True for an adaptive draft length, or a fixed
    one, and `mtp` names an MTP head to use in place of the checkpoint's. `draft` names a DFlash,
    DFlash 2 or DSpark drafter to use in place of any head. `adapter` names a LoRA adapter from
    mlx-lm or PEFT. `prompt_cache` names a folder in which the prefix cache outlasts the process,
    within `prompt_cache_size`.
    """
    process.require_unforked()
    with explaining_watchdog():
        return DirectEngine(build(plan_load(model, load_options(options))))


def _checked(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise QNextError(f"progress must be a function of (done, total), not {progress!r}.")
    return progress


def _is_id(sequence_id: object) -> bool:
    try:
        hash(sequence_id)
    except TypeError:
        raise QNextError(f"A sequence ID is a string or a number, not {sequence_id!r}.") from None
    return sequence_id is not None
