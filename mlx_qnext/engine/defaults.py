"""The stop tokens and sampling settings that a checkpoint recommends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import text_settings
from mlx_qnext.engine.options import SAMPLING_OPTIONS, Options
from mlx_qnext.util.files import read_json

# What Qwen's generation_config.json usually holds. Some releases have no such file.
QWEN_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
_NOT_THINKING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}


@dataclass(frozen=True)
class Defaults:
    stop_tokens: frozenset[int]
    sampling: dict[str, Any]
    by_thinking: dict[bool, dict[str, Any]] = field(default_factory=dict)  # From the model cards.

    @property
    def usual(self) -> list[Options]:
        """The sampling that most requests will have: greedy, or one of the defaults."""
        cards = ({"temperature": 0.0}, {}, *self.by_thinking.values())
        return [Options(**self.sampling | card) for card in cards]

    def for_chat(self, given: Mapping[str, Any], thinking: bool, copies: bool) -> dict[str, Any]:
        """The model card's sampling for this mode, unless the caller has `given` any of their own.

        A presence penalty would punish a reply that `copies` text, as calls and JSON answers do.
        """
        if any(given.get(name) is not None for name in SAMPLING_OPTIONS):
            return {}
        card = self.by_thinking.get(thinking, {})
        return card | {"presence_penalty": 0.0} if card and copies else card


def read_defaults(folder: Path, settings: dict[str, Any]) -> Defaults:
    generation = read_json(folder / "generation_config.json", optional=True)
    stop_tokens: set[int] = set()
    for source in (settings, text_settings(settings), generation):
        ids = source.get("eos_token_id")
        stop_tokens |= {n for n in (ids if isinstance(ids, list) else [ids]) if isinstance(n, int)}
    sampling = {key: generation[key] for key in SAMPLING_OPTIONS if generation.get(key) is not None}
    architecture = architecture_of(settings)
    is_qwen = architecture is not None and architecture.is_hybrid
    if is_qwen and not generation.get("do_sample"):
        sampling = QWEN_SAMPLING | sampling  # Greedy thinking tends to loop.
    if not generation.get("do_sample", "temperature" in sampling):
        sampling["temperature"] = 0.0
    if not is_qwen or Options(**QWEN_SAMPLING | sampling) != Options(**QWEN_SAMPLING):
        return Defaults(frozenset(stop_tokens), sampling)
    # From Qwen3.6-27B on, the cards give no penalty for thinking, and the configs have this key.
    penalty = 0.0 if "output_gate_type" in text_settings(settings) else 1.5
    thinking = QWEN_SAMPLING | {"presence_penalty": penalty}
    return Defaults(frozenset(stop_tokens), sampling, {True: thinking, False: _NOT_THINKING})
