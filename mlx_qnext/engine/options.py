"""Every option of a request and of loading, declared once with its default, range and help.

The command line derives its flags from these declarations, and `load` its keywords.
"""

import inspect
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from mlx_qnext.checkpoint.tensors import type_name
from mlx_qnext.errors import QNextError
from mlx_qnext.model.interface import MAX_STEP_TOKENS
from mlx_qnext.text.messages import is_type
from mlx_qnext.text.template import REASONING_EFFORTS
from mlx_qnext.util.files import user_path
from mlx_qnext.util.numbers import checked_number, parse_size, refuse_arrays

DEFAULT_CHUNK = 2048
DTYPES = {"bfloat16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
_ALIASES = {"max_completion_tokens": "max_tokens"}
_ANY = math.inf
# Whoever types one of these does not mean a folder of that name.
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "none", "0", "1")

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")


def option(default: Any, kind: Any, text: str = "", *limits: float, **more: Any) -> Any:
    """An option with a help `text` is also a flag. `limits` are a number's least and greatest."""
    return field(default=default, metadata={"kind": kind, "help": text, "limits": limits, **more})


def _sampling(default: Any, kind: type, text: str, *limits: float) -> Any:
    return option(default, kind, text, *limits, sampling=True)


@dataclass(frozen=True)
class TemplateOptions:
    """The options that go to the chat template, which checks them."""

    tools: Any = None
    thinking: bool | None = option(None, bool, "Think first.", flag="--think/--no-think")
    reasoning_effort: str | None = option(None, str, f"{', '.join(REASONING_EFFORTS)}.")
    preserve_thinking: bool | None = option(None, bool, "Keep earlier turns' thinking.")
    continue_final_message: bool | None = None


@dataclass(frozen=True)
class Options:
    """How a reply is sampled and where it ends."""

    max_tokens: int | None = option(None, int, "The longest reply, thinking included.", 0, _ANY)
    stop: Sequence[str] = option((), list[str], "End the answer at this text; repeatable.")
    thinking_budget: int | None = option(None, int, "End the thinking after N tokens.", 0, _ANY)
    max_pixels: int | None = option(
        None, int, "Scale images and frames down to this area.", 1, _ANY
    )
    temperature: float = _sampling(1.0, float, "0 always takes the likeliest token.", 0, 100)
    top_k: int = _sampling(0, int, "Keep the N likeliest tokens; 0 keeps all.", -1, _ANY)
    top_p: float = _sampling(1.0, float, "Keep tokens up to this total probability.", 0, 1)
    min_p: float = _sampling(0.0, float, "Drop tokens below this share of the best.", 0, 1)
    presence_penalty: float = _sampling(0.0, float, "Subtracted once from used tokens.", -100, 100)
    frequency_penalty: float = _sampling(0.0, float, "Subtracted for each use.", -100, 100)
    repetition_penalty: float = _sampling(1.0, float, "Divides used tokens' logits.", 0.01, 100)
    seed: int | None = option(None, int, "Makes sampling repeatable.", -_ANY, _ANY)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: bool = option(False, bool)
    top_logprobs: int = option(0, int, "", 0, 20)
    response_format: Mapping[str, Any] | type | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = option(None, bool)


TEMPLATE_OPTIONS = tuple(each.name for each in fields(TemplateOptions))
SAMPLING_OPTIONS = tuple(each.name for each in fields(Options) if "sampling" in each.metadata)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that `load` and `load_split` share."""

    adapter: PathLike | None = option(None, str, "A LoRA adapter from mlx-lm or PEFT.")
    dtype: Any = option(None, str, "bfloat16, float16 or float32.")
    prefill_chunk: int = option(DEFAULT_CHUNK, int, "The most prompt tokens per pass.", 1, _ANY)
    kernels: str = option("auto", str, "auto, or reference for plain MLX.")
    memory: int | str | None = option(
        None, str, "The budget, such as 16GB. Experts that do not fit stay on disk."
    )
    snapshot_memory: int | str | None = option(None, str, "The prefix cache's part of the budget.")
    kv_bits: int | None = option(None, int, "Keep keys and values in 8 or 4 bits.")
    wire_memory: bool | str = option(True, bool, "Keep the weights resident on a Mac.")

    def __post_init__(self) -> None:
        refuse_arrays(vars(self))
        if isinstance(self.dtype, mx.Dtype):
            object.__setattr__(self, "dtype", type_name(self.dtype))
        checked_dtype(self.dtype)
        if self.kernels not in ("auto", "reference"):
            raise QNextError(f"kernels must be 'auto' or 'reference', not {self.kernels!r}.")
        if isinstance(self.wire_memory, str) and self.wire_memory != "all":
            raise QNextError(f"wire_memory must be true, false or 'all', not {self.wire_memory!r}.")
        if not isinstance(self.kv_bits, Real | None) or self.kv_bits not in (None, 8, 4):
            raise QNextError(f"kv_bits must be 8 or 4, not {self.kv_bits!r}.")
        object.__setattr__(self, "kv_bits", self.kv_bits and int(self.kv_bits))
        self.size("memory"), self.size("snapshot_memory")
        for each in fields(self):
            if each.metadata["limits"]:
                value = _checked(each.name, getattr(self, each.name), each.metadata)
                object.__setattr__(self, each.name, value)

    def size(self, name: str) -> int | None:
        """An option that is a size, in bytes."""
        return None if (value := getattr(self, name)) is None else parse_size(name, value)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(ModelOptions):
    speculate: bool | int = option(True, bool, "Draft tokens, where that is faster.")
    mtp: PathLike | None = option(None, str, "A folder or name with the MTP head to use.")
    draft: PathLike | None = option(
        None, str, "A folder or name with a DFlash, DFlash 2 or DSpark drafter, or off."
    )
    prompt_cache: PathLike | None = option(
        None, str, "A folder in which prompts outlast a restart, or off.", metavar="DIR|off"
    )
    prompt_cache_size: int | str = option("10GB", str, "The most that this folder may hold.")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_size("prompt_cache_size", self.prompt_cache_size)
        folder = self.prompt_cache
        is_path = isinstance(folder, str | os.PathLike) and folder != "" and "\0" not in str(folder)
        is_switch = isinstance(folder, str) and folder != "off" and folder.lower() in _SWITCHES
        if is_switch or (folder is not None and not is_path):
            raise QNextError(f"prompt_cache must be a folder or 'off', not {folder!r}.")
        if self.prompt_folder and os.path.isfile(self.prompt_folder):  # noqa: PTH113
            raise QNextError(f"prompt_cache names the file {folder}. Name a folder, or 'off'.")
        if self.draft_length == 0 and self.mtp is not None:
            raise QNextError(
                "An MTP head is of use only in speculation. Leave out mtp, or speculate."
            )
        if self.drafter is not None and self.draft_length == 0:
            raise QNextError(
                "A drafter is of use only in speculation. Leave out draft, or speculate."
            )
        if self.drafter is not None and self.mtp is not None:
            raise QNextError("A drafter takes the MTP head's place. Leave out draft or mtp.")

    @property
    def prompt_folder(self) -> Path | None:
        """Where the prefix cache is kept on disk, if it is."""
        if self.prompt_cache is None or self.prompt_cache == "off":
            return None
        return user_path(self.prompt_cache).absolute()

    @property
    def drafter(self) -> PathLike | None:
        """The block drafter that `draft` names. "off" also keeps a command from choosing one."""
        return None if self.draft == "off" else self.draft

    @property
    def leaves_drafter_open(self) -> bool:
        """It speculates, and names neither a block drafter nor an MTP head."""
        return self.drafter is None and self.mtp is None and self.draft_length != 0

    @property
    def draft_length(self) -> int | None:
        """None if it adapts to the measured gain, and 0 for no speculation."""
        if self.speculate is True or self.speculate is None:
            return None
        length = 0 if self.speculate is False else self.speculate
        return checked_number("The depth to speculate", length, True, 0, MAX_STEP_TOKENS - 1)


def with_keywords_of(
    declaration: type,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Show a function's `**options` as the declared keywords, to `help` and to `inspect`."""

    def decorate(function: Any) -> Any:
        own = inspect.signature(function)
        parameters = [*own.parameters.values()][:-1]
        parameters += inspect.signature(declaration).parameters.values()
        function.__signature__ = own.replace(parameters=parameters)
        return function

    return decorate


def checked_dtype(dtype: str | None) -> mx.Dtype | None:
    if dtype is not None and not (isinstance(dtype, str) and dtype in DTYPES):
        raise QNextError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return DTYPES[dtype] if dtype else None


def make_options(defaults: Mapping[str, Any], given: Mapping[str, Any], vocab_size: int) -> Options:
    """An option that is absent or None takes the checkpoint's default."""
    declared = {each.name: each.metadata for each in fields(Options)}
    values = dict(defaults)
    for spelling, value in given.items():
        name = _ALIASES.get(spelling, spelling)
        _require_known(name, declared, "thinking")
        if value is not None:
            values[name] = value
    for name, value in values.items():
        inherited = name in defaults and given.get(name) is None
        label = f"{name} in the model's generation_config.json" if inherited else name
        values[name] = _checked(label, value, declared[name])
    if not isinstance(wanted := values.get("response_format", {}), Mapping) and not is_type(wanted):
        raise QNextError(
            f"response_format is not understood: {wanted!r:.80}. Pass a pydantic model's class, "
            'or a dict such as {"type": "json_object"}.'
        )
    values.setdefault("logprobs", bool(values.get("top_logprobs")))
    values["stop"] = _stop_strings(values.get("stop", ()))
    values["logit_bias"] = _logit_bias(values.get("logit_bias", {}), vocab_size)
    return Options(**values)


def load_options(given: Mapping[str, Any]) -> LoadOptions:
    for name in given:
        _require_known(name, [each.name for each in fields(LoadOptions)])
    return LoadOptions(**given)


def _require_known(name: str, declared: Collection[str], *elsewhere: str) -> None:
    if name not in declared:
        close = get_close_matches(name, {*declared, *elsewhere} - {name}, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(declared)}."
        raise QNextError(f"There is no option {name!r} here. {hint}")


def _checked(label: str, value: Any, declared: Mapping[str, Any]) -> Any:
    if limits := declared.get("limits"):
        return checked_number(label, value, declared["kind"] is int, *limits)
    if declared.get("kind") is bool and not isinstance(value, bool):
        raise QNextError(f"{label} must be true or false, not {value!r}.")
    return value


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) and s for s in strings):
        raise QNextError(f"stop must be a string or a list of strings, none empty, not {stop!r}.")
    return tuple(strings)


def _logit_bias(biases: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise QNextError(f"logit_bias must map token IDs to numbers, not {biases!r}.")
    checked = {}
    for key, bias in biases.items():
        # JSON's keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        token = checked_number("A token ID in logit_bias", token, True, 0, vocab_size - 1)
        checked[token] = checked_number("A bias in logit_bias", bias, False, -100, 100)
    return checked
