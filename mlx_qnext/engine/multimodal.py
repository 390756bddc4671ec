"""Images and video in a prompt.

An image's tokens are negative numbers derived from a hash of its pixels. The prefix cache and
sessions compare tokens, so they tell images apart, and reuse the same one, with no special case.
"""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.vision import build_tower, parse_vision_config, vision_tensors
from mlx_qnext.engine.memory import MemoryPlan
from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.media.clip import Clip
from mlx_qnext.media.reader import MediaReader
from mlx_qnext.model.config import ModelConfig, VisionConfig
from mlx_qnext.model.interface import ForwardBatch, ImageEmbeddings
from mlx_qnext.text.messages import Medium
from mlx_qnext.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from mlx_qnext.model.vision import VisionTower

_REPLY_ROOM = 256  # Tokens.


@dataclass(frozen=True, eq=False)
class _Slice:
    """An image, or two frames of a video, at `tokens` in the prompt."""

    clip: Clip
    index: int
    tokens: range
    pad: int


@dataclass
class MultimodalProcessor:
    """Turns media into prompt tokens. The vision tower is loaded when an image first needs it.

    `reopen` opens the checkpoint anew, because a lazy array belongs to the thread that made it.
    """

    folder: Path
    settings: Settings
    text_config: ModelConfig
    dtype: mx.Dtype
    reopen: Callable[[], Checkpoint]
    on_load: Callable[[], None] = lambda: None
    loaded: "VisionTower | None" = None

    @cached_property
    def config(self) -> VisionConfig:
        return parse_vision_config(self.settings, self.text_config)

    @property
    def tower(self) -> "VisionTower":
        if self.loaded is None:
            self.loaded = build_tower(self.reopen(), self.config, self.dtype)
            self.on_load()
        return self.loaded

    @cached_property
    def _parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in vision_tensors(self.config).values())

    @cached_property
    def reader(self) -> MediaReader:
        return MediaReader(self.folder, self.config.patch, self.config.merge, self.config.frames)

    def memory(self, tokens: int = 0) -> int:
        """The tower's bytes, with two blocks' temporaries for a pass that makes `tokens`."""
        config = self.config
        scratch = 2 * tokens * config.merge**2 * (16 * config.hidden_size + 2 * config.mlp_size)
        return (self._parameters + scratch) * self.dtype.size

    def expand(
        self,
        prompt: Sequence[int],
        media: Sequence[Medium],
        tokenizer: Tokenizer,
        max_pixels: int | None,
        limit: int,
    ) -> "MultimodalInputs":
        """Replace the one pad token that `prompt` has for each of the `media`. No MLX work."""
        pads = [tokenizer.token_id(f"<|{kind}_pad|>") for kind, _ in media]
        places = [n for n, token in enumerate(prompt) if token in pads]
        start, end = (tokenizer.token_id(f"<|vision_{edge}|>") for edge in ("start", "end"))
        if [[*prompt[n - 1 : n + 2]] for n in places] != [[start, pad, end] for pad in pads]:
            raise QNextError(
                "The model's chat template or tokenizer has no place for these images or videos. "
                "Use those that the model was published with."
            )
        tokens: list[int] = []
        slices, done, cell = [], 0, self.config.patch * self.config.merge
        for place, (kind, source) in zip(places, media, strict=True):
            clip = self.reader.read(kind, source, max_pixels)
            count, _, height, width, _ = clip.frames.shape
            tokens += prompt[done : place - 1]
            for index in range(count):
                if clip.seconds is not None:
                    tokens += tokenizer.encode(f"<{clip.seconds[index]:.1f} seconds>")
                hashed = _hashed_tokens(clip, index, height * width // cell**2)
                first = len(tokens) + 1
                slices.append(_Slice(clip, index, range(first, first + len(hashed)), prompt[place]))
                tokens += [prompt[place - 1], *hashed, prompt[place + 1]]
            done = place + 2
            if len(tokens) > limit:
                raise ContextError(
                    f"The images and videos take more than the context's {limit:,} tokens. "
                    "Send fewer, or lower max_pixels."
                )
        return MultimodalInputs(self, [*tokens, *prompt[done:]], slices)


class MultimodalInputs:
    """One prompt's images. Each is encoded when a chunk of the prefill reaches it."""

    def __init__(
        self, processor: MultimodalProcessor, tokens: list[int], slices: list[_Slice]
    ) -> None:
        self.tokens = tokens
        self.end = slices[-1].tokens.stop + 1  # Where another question about them would differ.
        self.processor, self._slices = processor, slices
        self._encoded: dict[_Slice, mx.array] = {}  # A slice that continues in the next chunk.

    def planned(self, memory: MemoryPlan) -> MemoryPlan:
        """The plan with room for the tower. If that does not fit, the error says what would."""
        largest = max(len(each.tokens) for each in self._slices)
        plan = self._with_tower(memory, largest)
        try:
            plan.chunk_for(len(self.tokens) + 1)
        except ContextError as error:
            most = bisect_left(range(1, largest), True, key=partial(self._is_too_large, memory))
            pixels = most * (self.processor.config.patch * self.processor.config.merge) ** 2
            raise ContextError(f"{error} max_pixels {pixels} fits.") if most else error from None
        return plan

    @cached_property
    def positions(self) -> np.ndarray:
        """[tokens + 1, 3]: time, row and column. Text goes on from the highest before it."""
        runs, done, position = [], 0, 0
        cell = self.processor.config.patch * self.processor.config.merge
        for each in self._slices:
            runs.append(_text_positions(position, each.tokens.start - done))
            position, done = position + each.tokens.start - done, each.tokens.stop
            grid = [1, *(size // cell for size in each.clip.frames.shape[2:4])]
            runs.append(position + np.indices(grid).reshape(3, -1).T)
            position += max(grid)
        return np.concatenate([*runs, _text_positions(position, len(self.tokens) + 1 - done)])

    def batch(self, tokens: Sequence[int], chunk: range) -> ForwardBatch | None:
        """The pass over a `chunk` of the prompt and reply `tokens`, if it has part of an image."""
        met = [s for s in self._slices if s.tokens[0] < chunk.stop and chunk.start < s.tokens.stop]
        if not met:
            return None
        self._encode([each for each in met if each not in self._encoded])
        ids, embeddings = np.array(tokens[chunk.start : chunk.stop], np.int32), []
        rows = np.flatnonzero(ids < 0).astype(np.uint32)
        for each in met:
            first, stop = max(chunk.start, each.tokens.start), min(chunk.stop, each.tokens.stop)
            ids[first - chunk.start : stop - chunk.start] = each.pad
            embeddings.append(self._encoded[each][first - each.tokens[0] : stop - each.tokens[0]])
        self._encoded = {s: x for s, x in self._encoded.items() if chunk.stop in s.tokens}
        known = self.positions[chunk.start : chunk.stop + 1]
        reply = _text_positions(known[-1, 0] + 1, len(chunk) + 1 - len(known))
        positions = np.concatenate([known, reply])
        by_pair = positions[:-1, self.processor.config.axes].astype(np.float32)
        images = ImageEmbeddings(
            mx.array(rows),
            mx.concatenate(embeddings),
            mx.array(by_pair)[None],
            int(positions[-1, 0]),
        )
        return ForwardBatch(mx.array(ids)[None], images)

    def release(self) -> None:
        self._encoded = {}

    def _with_tower(self, memory: MemoryPlan, most: int) -> MemoryPlan:
        """With slices of at most `most` tokens. The tower runs one image, or a chunk of video."""
        sizes = ((min(len(each.tokens), most), len(each.clip.frames)) for each in self._slices)
        at_once = max(min(size * count, size + memory.chunk) for size, count in sizes)
        return memory.with_tower(self.processor.memory(at_once))

    def _is_too_large(self, memory: MemoryPlan, most: int) -> bool:
        tokens = len(self.tokens) - sum(max(len(each.tokens) - most, 0) for each in self._slices)
        return self._with_tower(memory, most).longest_context < tokens + _REPLY_ROOM

    def _encode(self, slices: list[_Slice]) -> None:
        for _, run in groupby(slices, lambda each: id(each.clip)):
            clip = (together := list(run))[0].clip
            frames = mx.array(clip.frames[[each.index for each in together]])
            pixels = (frames / 255 - mx.array(clip.mean)) / mx.array(clip.std)
            mx.eval(encoded := list(self.processor.tower(pixels)))
            self._encoded |= zip(together, encoded, strict=True)


def _hashed_tokens(clip: Clip, index: int, count: int) -> list[int]:
    seed = clip.digest + repr((index, clip.mean, clip.std)).encode()
    words = np.frombuffer(hashlib.shake_128(seed).digest(4 * count), "<i4")
    return (words | np.int32(-(2**31))).tolist()


def _text_positions(first: int, count: int) -> np.ndarray:
    return np.arange(first, first + count)[:, None].repeat(3, axis=1)
