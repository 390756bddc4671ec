"""A checkpoint's tokenizer, through the `tokenizers` library."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import pre_tokenizers

from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.text.decoder import Decoder
from mlx_qnext.util.files import read_json, read_text
from mlx_qnext.util.numbers import plain_numbers

# Qwen does not flag <think> and its tool tags as special, so their shape has to tell.
_MARKUP = re.compile(r"<.+>|\[.+\]")
_TURN_ENDS = ("<|im_end|>", "<|endoftext|>")
# Qwen3.5 keeps combining marks with their letters, and Qwen2 did not.
_QWEN3_5_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_SPLIT = _QWEN3_5_SPLIT.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
_SLICE = 1 << 16  # Characters that are counted at a time.
_CUT_SLACK = 16  # Tokens that cutting a text in two may add.


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._added = list(added.values())
        self.size: int = max(backend.get_vocab_size(False), max(added, default=-1) + 1)
        self.named_tokens = _named_tokens(config)
        self.control_tokens: dict[int, str] = {
            index: token.content
            for index, token in added.items()
            if token.special or _MARKUP.fullmatch(token.content)
        }
        eos = self.token_id(self.named_tokens.get("eos_token", ""))
        ends = {i for i, token in added.items() if token.content in _TURN_ENDS}
        self.stop_tokens: frozenset[int] = frozenset(ends if eos is None else {*ends, eos})

        # The same vocabulary, shared and not copied, with no added tokens to recognise.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._speller = self.decoder()

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        source = read_text(folder / "tokenizer.json")
        config = read_json(folder / "special_tokens_map.json", optional=True)
        config |= read_json(folder / "tokenizer_config.json", optional=True)
        model_type = str(read_json(folder / "config.json", optional=True).get("model_type"))
        has_old_split = model_type.startswith("qwen3_5") and json.dumps(_QWEN2_SPLIT) in source
        try:
            backend = tokenizers.Tokenizer.from_str(source)
            # Saving Qwen3.5's tokenizer through Qwen2Tokenizer writes Qwen2's split into the file.
            if pattern := config.get("pretokenize_regex") or (has_old_split and _QWEN3_5_SPLIT):
                split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
                to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
                backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        except Exception as error:  # The library raises nothing more specific.
            raise QNextError(
                f"tokenizer.json or tokenizer_config.json in {folder} is damaged ({error}). "
                "Download the model again."
            ) from None
        return cls(backend, config)

    def encode(self, text: str) -> list[int]:
        """Control tokens in `text` are recognised, and nothing is added."""
        return self._encode(text).ids

    def encode_prompt(self, text: str) -> list[int]:
        """Like `encode`, after the tokenizer's BOS if it has one and `text` does not spell it."""
        framed = self._backend.encode("a")
        start = framed.ids[: [*framed.special_tokens_mask, 0].index(0)]
        tokens = self.encode(text)
        return tokens if tokens[: len(start)] == start else start + tokens

    def encode_marked(self, texts: list[str], mark: str) -> list[list[int]]:
        """Encode each text less every `mark`. A control token broken by one stays ordinary text."""
        encodings = self._backend.encode_batch([*map(_checked, texts)], add_special_tokens=False)
        return [self._unmarked(*each, mark) for each in zip(texts, encodings, strict=True)]

    def always_splits(self, control_token: str) -> bool:
        """Whether text that is cut just before this token always encodes as it does whole."""
        own = next(token for token in self._added if token.content == control_token)
        if own.normalized or own.lstrip or own.single_word or not _MARKUP.fullmatch(own.content):
            return False
        # Another added token, or this one, must not be able to match across the cut or from it.
        return not any(
            control_token.startswith(token.content[i:]) or token.content.startswith(own.content, i)
            for token in self._added
            for i, character in enumerate(token.content)
            if character == control_token[0] and (i or token is not own)
        )

    def check_length(self, text: str, limit: int | None) -> None:
        """Refuse a text that is far over `limit` tokens, after tokenizing little more than that."""
        if not limit or len(text) <= 4 * limit:
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self._encode(text[start : start + _SLICE])) - _CUT_SLACK
            if count > limit:
                raise ContextError(
                    f"This needs at least {count:,} tokens of context, and the model has "
                    f"{limit:,}. Shorten the prompt, or start a new conversation."
                )

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens are spelled out. IDs beyond the vocabulary give nothing."""
        decoder = self.decoder()
        return "".join(map(decoder.feed, token_ids(ids))) + decoder.finish()

    def decoder(self) -> Decoder:
        return Decoder(self._backend, self.size)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        return self._speller.token_bytes(token if type(token) is int else token_ids([token])[0])

    def token_id(self, text: str) -> int | None:
        return self._backend.token_to_id(_checked(text))

    def _encode(self, text: str) -> tokenizers.Encoding:
        """Unlike the library's `encode`, its `encode_batch` releases the GIL."""
        return self._backend.encode_batch([_checked(text)], add_special_tokens=False)[0]

    def _unmarked(self, text: str, encoding: tokenizers.Encoding, mark: str) -> list[int]:
        if mark not in text:
            return encoding.ids
        ids = encoding.ids
        controls = [i for i, token in enumerate(ids) if token in self.control_tokens]
        tokens: list[int] = []
        first = start = 0
        for i in [*controls, len(ids)]:
            stop, after = encoding.token_to_chars(i) or (len(text), len(text))
            run = text[start:stop]
            tokens += self._encode_plain(run.replace(mark, "")) if mark in run else ids[first:i]
            tokens += ids[i : i + 1]
            first, start = i + 1, after
        return tokens

    def _encode_plain(self, text: str) -> list[int]:
        tokens: list[int] = []
        for token in self._plain.encode_batch([text])[0].ids:
            spelling = self.control_tokens.get(token)
            if spelling and spelling in text:  # The vocabulary itself can hold a control token.
                tokens += [part.id for c in spelling for part in self._plain.model.tokenize(c)]
            else:
                tokens.append(token)
        return tokens


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which chat templates may refer to."""
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        entries |= extra
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in entries.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise QNextError(f"Only text can be encoded, not {type(text).__name__}. Pass a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QNextError(
            f"The text is not valid Unicode: it holds the lone surrogate {text[error.start]!a}. "
            "Remove that, or convert the input to UTF-8."
        ) from None
    return text


def token_ids(ids: Any) -> list[int]:
    """Python's integers, from a list or an array of those, of NumPy's or of MLX's."""
    items = plain_numbers(ids)
    if not isinstance(items, Iterable) or isinstance(items, str | Mapping):
        raise QNextError(f"Token IDs come in a list, not in a {type(items).__name__}.")
    numbers = [*map(plain_numbers, items)]
    if wrong := [each for each in numbers if type(each) is not int]:
        raise QNextError(f"A token ID must be a whole number, not {reprlib.repr(wrong[0])}.")
    return numbers
