"""OpenAI's /v1/chat/completions and /v1/completions."""

import codecs
import sys
import time
from typing import Any

from fastapi.sse import format_sse_event

from mlx_qnext.engine.outputs import Logprob, Reply, openai_call
from mlx_qnext.errors import QNextError
from mlx_qnext.server import content
from mlx_qnext.server.body import Fields, pick, present, unsupported
from mlx_qnext.server.errors import Failure
from mlx_qnext.server.outputs import token_totals
from mlx_qnext.server.prompts import RequestBuilder, Served
from mlx_qnext.server.protocols.base import Body, Events, Translator, json_format, new_id, spelled
from mlx_qnext.text.messages import Json
from mlx_qnext.text.parsing.arguments import parse_literal
from mlx_qnext.text.parsing.syntax import END_THINK, THINK

MAX_PROMPTS = 128
LEAST_LOGPROB = -9999.0  # JSON has no infinity.

# Fields of OpenAI's and of other servers', grouped by the value that asks for nothing.
_UNSUPPORTED = [
    (1, "n best_of typical_p tfs_z"),
    (0, "mirostat top_a dry_multiplier xtc_probability dynatemp_range min_tokens"),
    (False, "ignore_eos use_beam_search include_stop_str_in_output"),
    ("", "suffix grammar guided_grammar regex guided_regex structural_tag chat_template"),
    ([], "functions choice guided_choice stop_token_ids bad_words allowed_token_ids documents"),
    (["text"], "modalities"),
    (True, "do_sample_frames"),
    (2, "fps"),
]


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAIBody(Body):
    unsupported = {name: (value,) for value, names in _UNSUPPORTED for name in names.split()}
    unsupported |= dict.fromkeys(("audio", "web_search_options", "prompt_logprobs", "adapters"), ())

    stream_options: StreamOptions = StreamOptions()
    response_format: Any = None
    answer_schema: Any = spelled("guided_json", "json_schema", "json", "json_object", "format")

    def answer_format(self) -> Any:
        match self.answer_schema, self.response_format:
            case None | "", {"type": "json_object" | "json_schema", "schema": dict(schema)} if (
                schema and "json_schema" not in self.response_format
            ):
                return json_format(schema)
            case None | "" | False, _:
                return self.response_format
            case "json" | True, _:
                return {"type": "json_object"}
            case str(written), _:
                return json_format(parse_literal(written))
        return json_format(self.answer_schema)


class ChatBody(OpenAIBody):
    unsupported = OpenAIBody.unsupported | {"add_generation_prompt": (True,), "echo": (False,)}

    messages: list[Json] = []
    tools: list[Json] = []
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    continue_final_message: Any = None
    logprobs: bool | None = None
    top_logprobs: Any = None
    thinking_in_logprobs: bool = False


class CompletionsBody(OpenAIBody):
    prompt: Any = None
    echo: bool = False
    logprobs: int | None = None


class _Choices(Translator):
    """What chat and text completions have in common."""

    ending = format_sse_event(data_str="[DONE]").decode()

    def __init__(self, body: OpenAIBody, served: Served, prefix: str, kind: str) -> None:
        self.body, self._include_usage = body, body.stream_options.include_usage
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time())}
        self._head["model"] = served.name

    def build(self, builder: RequestBuilder) -> None:
        self._tokenizer = builder.engine.tokenizer

    def closing(self, replies: list[Reply]) -> Events:
        if self._include_usage:
            yield self._chunk([]) | {"usage": _usage(replies)}

    def failed(self, failure: Failure) -> Events:
        yield failure.for_openai()

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "choices": choices}

    def _spelling(self, token: int) -> str:
        """Tokens that are parts of a character must still differ from each other."""
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class Chat(_Choices):
    def __init__(self, fields: Json, served: Served) -> None:
        body = ChatBody.read(fields)
        super().__init__(body, served, "chatcmpl-", "chat.completion.chunk")
        options = body.chat_options(served.defaults) | _tools(body)
        same = {"parallel_tool_calls", "continue_final_message", "logprobs", "top_logprobs"}
        options |= body.model_dump(include=same) | {"response_format": body.answer_format()}
        self._messages, self._options = [*map(_message, body.messages)], options
        self._logprobs, self._answering = body.logprobs, body.thinking_in_logprobs
        self._calls, self._thought = 0, ""

    def build(self, builder: RequestBuilder) -> None:
        super().build(builder)
        self.requests = [builder.chat_request(self._messages, self._options)]

    def whole(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        text = reply.text or (None if reply.tool_calls else "")
        message: Json = {"role": "assistant", "content": text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [*map(openai_call, reply.tool_calls)]
        choices = [self._choice(reply, message=message)]
        return self._chunk(choices) | {"object": "chat.completion", "usage": _usage(replies)}

    def opening(self) -> Events:
        yield self._empty({"role": "assistant", "content": ""})

    def keep_alive(self) -> Events:
        yield self._empty({"content": ""})

    def piece(self, index: int, piece: Reply) -> Events:
        calls = [
            {"index": i, **openai_call(c)} for i, c in enumerate(piece.tool_calls, self._calls)
        ]
        self._calls += len(calls)
        delta = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
        delta = {name: value for name, value in delta.items() if value}
        if delta or piece.logprobs or piece.finish_reason:
            yield self._chunk([self._choice(piece, delta=delta)])

    def _empty(self, delta: Json) -> Json:
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def _choice(self, reply: Reply, **fields: Json | None) -> Json:
        """As OpenAI defines it, `logprobs.content` has only the answer's tokens."""
        logprobs: Json = {"content": []}
        for chosen in reply.logprobs:
            entry = self._entry(chosen.token, chosen.logprob)
            entry["top_logprobs"] = [self._entry(*other) for other in chosen.top]
            logprobs.setdefault(self._list_for(entry["token"], reply), []).append(entry)
        fields |= {"logprobs": logprobs if self._logprobs else None}
        return {"index": 0, **fields, "finish_reason": reply.finish_reason}

    def _list_for(self, token: str, reply: Reply) -> str:
        """The thinking's tokens include its tags, and the white space after it."""
        if not self._thought:
            self._answering |= not reply.usage.reasoning_tokens and token != THINK
        elif END_THINK in self._thought and token.strip():
            self._answering = True
        if self._answering:
            return "content"
        self._thought += token
        return "reasoning_content"

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._spelling(token),
            "logprob": max(logprob, LEAST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


class Completions(_Choices):
    def __init__(self, fields: Json, served: Served) -> None:
        super().__init__(body := CompletionsBody.read(fields), served, "cmpl-", "text_completion")
        self._echo, self._logprobs = body.echo, body.logprobs is not None
        options = body.sampling() | {"response_format": body.answer_format()}
        if body.max_tokens == -1:
            options["max_tokens"] = served.defaults.get("max_tokens") or sys.maxsize
        if self._logprobs:
            options |= {
                "logprobs": True,
                "top_logprobs": body.logprobs,
                "prompt_logprobs": body.echo,
            }
        self._prompts, self._options = _prompts(body.prompt), options

    def build(self, builder: RequestBuilder) -> None:
        super().build(builder)
        prompts = self._prompts
        self.requests = [builder.text_request(prompt, self._options) for prompt in prompts]
        self._unechoed = {
            index: prompt if isinstance(prompt, str) else self._tokenizer.decode(request.prompt)
            for index, (prompt, request) in enumerate(zip(prompts, self.requests, strict=True))
            if self._echo
        }
        self._offsets = [0] * len(prompts)
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in prompts]

    def whole(self, replies: list[Reply]) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        return self._chunk(choices) | {"usage": _usage(replies)}

    def keep_alive(self) -> Events:
        yield self._chunk([{"index": 0, "text": "", "logprobs": None, "finish_reason": None}])

    def piece(self, index: int, piece: Reply) -> Events:
        yield self._chunk([self._choice(index, piece)])

    def _choice(self, index: int, reply: Reply) -> Json:
        rows = []
        if self._logprobs:
            if index in self._unechoed:
                rows.append(self._row(index, self.requests[index].prompt[0], None))
            rows += [self._row(index, e.token, e) for e in reply.prompt_logprobs + reply.logprobs]
            if self._echo and reply.finish_reason == "stop" and reply.stop_string is None:
                # A scorer asks for one token and drops the last row. Without a row for the stop
                # token, it would drop the last token of the text that it is scoring.
                rows.append(("", None, None, self._offsets[index]))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns = {name: [row[i] for row in rows] for i, name in enumerate(names)}
        return {
            "index": index,
            "text": self._unechoed.pop(index, "") + reply.text,
            "logprobs": columns if self._logprobs else None,
            "finish_reason": reply.finish_reason,
        }

    def _row(self, index: int, token: int, entry: Logprob | None) -> tuple[Any, ...]:
        offset = self._offsets[index]
        self._offsets[index] += len(
            self._decoders[index].decode(self._tokenizer.token_bytes(token))
        )
        if entry is None:
            return self._spelling(token), None, None, offset
        pairs = [*entry.top, (token, entry.logprob)]
        top = {self._spelling(other): max(logprob, LEAST_LOGPROB) for other, logprob in pairs}
        return self._spelling(token), max(entry.logprob, LEAST_LOGPROB), top, offset


def _tools(body: ChatBody) -> Json:
    for tool in body.tools:
        if tool.get("type", "function") != "function":
            raise unsupported("a tool", tool)
    # Nothing in this API could load a deferred tool later.
    tools = [present(tool | {"defer_loading": None}) for tool in body.tools]
    return {"tools": tools or None, "tool_choice": body.tool_choice}


def _message(message: Json) -> Json:
    """The older API's `function_call` and `function` role count as a tool's call and result."""
    if "content" not in message and message.get("role") == "user":
        raise QNextError('A message has no content. Put its text under "content".')
    parts = [part for block in content.blocks_of(message.get("content")) for part in _parts(block)]
    parts += content.labels(message, "refusal")
    if message.get("audio"):
        parts.append(content.other_part("content", {"type": "audio"}))
    calls = message.get("tool_calls") or message.get("function_call") or []
    calls = [*map(_past_call, calls if isinstance(calls, list) else [calls])]
    role = "tool" if message.get("role") == "function" else message.get("role")
    thoughts = pick(message, "reasoning_content", "reasoning", "thinking")
    thoughts = {name: content.as_text(thought) for name, thought in thoughts.items()}
    return message | thoughts | {"role": role, "content": parts, "tool_calls": calls}


def _parts(part: Json) -> list[Json]:
    match part:
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return [content.attachment("image", url)]
        case {"type": "video_url", "video_url": {"url": url} | url}:
            return [content.attachment("video", url)]
        case {"type": "file", "file": dict(file)}:
            return content.file_parts(file)
    return [content.other_part("content", part)]


def _past_call(call: Any) -> Json:
    match call:
        case {"custom": {"name": name, "input": text}}:
            return content.past_call(call.get("id"), name, {"input": text})
        case {"function": dict(function)} | dict(function):
            return content.past_call(
                call.get("id"), function.get("name"), function.get("arguments")
            )
    return content.past_call(None, None, call)


def _usage(replies: list[Reply]) -> Json:
    kinds = "prompt", "completion", "cached", "reasoning"
    prompt, completion, cached, reasoning = token_totals(replies, *kinds)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def _prompts(prompt: Any) -> list[str | list[int]]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if not all(isinstance(one, str | list) for one in prompts):
        raise QNextError("prompt must be text, a list of token IDs, or a list of either.")
    if len(prompts) > MAX_PROMPTS:
        raise QNextError(f"There are more than {MAX_PROMPTS} prompts. Split the request.")
    return prompts
