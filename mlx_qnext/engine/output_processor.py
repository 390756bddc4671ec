"""Turns a sequence's tokens into the pieces of a Reply, and decides where the reply stops."""

import math
import time
from collections import deque
from collections.abc import Collection

from mlx_qnext.engine.options import Options
from mlx_qnext.engine.outputs import FinishReason, Logprob, Reply, Usage
from mlx_qnext.text.parsing.reply import Delta, ReplyParser
from mlx_qnext.text.tokenizer import Tokenizer

_END_OF_THINKING = "\n</think>\n\n"


class OutputProcessor:
    def __init__(
        self,
        prompt_tokens: int,
        options: Options,
        parser: ReplyParser,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int],
    ) -> None:
        self.stopped = False
        self.forced: deque[int] = deque()  # Tokens that must come next, in place of sampled ones.
        self.prompt_logprobs: list[Logprob] = []  # They go out with the next piece.
        self.cached_tokens = self.draft_tokens = self.accepted_tokens = 0
        self._prompt_tokens, self._parser = prompt_tokens, parser
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._budget = math.inf if options.thinking_budget is None else options.thinking_budget
        self._calls_left = 1 if options.parallel_tool_calls is False else math.inf
        self._format = options.response_format
        self._tokens = self._reasoning_tokens = 0
        self._called_tools = self._ended_turn = False
        self._started = self._first_token = 0.0

    def start(self) -> None:
        self._started = self._first_token = time.perf_counter()
        self._keep_to_budget()

    def feed(self, token: int, logprob: Logprob | None) -> Reply | None:
        """A stop token gives no piece."""
        if self._tokens == 0:
            self._first_token = time.perf_counter()
        if token in self._stop_tokens:
            self.stopped = self._ended_turn = True
            return None
        self._tokens += 1
        self._reasoning_tokens += self._parser.thinking
        piece = self._piece(self._parser.feed(token), [token], [logprob] if logprob else [])
        self.stopped = self._parser.stopped or self._calls_left <= 0
        self._keep_to_budget()
        return piece

    def finish(self) -> Reply:
        delta = self._parser.finish(self._ended_turn)
        reason: FinishReason = "length"
        if self.stopped or self._parser.stopped:
            reason = "tool_calls" if self._called_tools or delta.tool_calls else "stop"
        return self._piece(delta, [], [], reason)

    def _keep_to_budget(self) -> None:
        if self._parser.thinking and self._reasoning_tokens >= self._budget:
            self.forced.extend(self._tokenizer.encode(_END_OF_THINKING))
            self._budget = math.inf

    def _piece(
        self,
        delta: Delta,
        tokens: list[int],
        logprobs: list[Logprob],
        finish: FinishReason | None = None,
    ) -> Reply:
        calls = [call for n, call in enumerate(delta.tool_calls) if n < self._calls_left]
        self._called_tools |= bool(calls)
        self._calls_left -= len(calls)
        usage = Usage(
            self._prompt_tokens,
            self._tokens,
            self.cached_tokens,
            self.draft_tokens,
            self.accepted_tokens,
            prompt_seconds=self._first_token - self._started,
            completion_seconds=time.perf_counter() - self._first_token,
            reasoning_tokens=self._reasoning_tokens,
        )
        scored, self.prompt_logprobs = self.prompt_logprobs, []
        stop = self._parser.stop_string if finish else None
        content = delta.text, delta.reasoning, calls, tokens
        return Reply(*content, finish, usage, stop, logprobs, scored, self._format)
