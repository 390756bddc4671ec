"""Take a trained model through the whole product, and keep a report of each step.

python scripts/check_real_model.py Qwen/Qwen3.5-0.8B report
python scripts/check_real_model.py HuggingFaceTB/SmolLM2-135M-Instruct report --small

It needs the `oracle` extra. Every step runs even if another fails, and the exit status is 1 if any
did. `--small` shrinks the workloads for a CPU.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

import mlx_qnext as qn
from mlx_qnext.bench.verify import TEXT
from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.text.tokenizer import Tokenizer

COMMAND = [sys.executable, "-m", "mlx_qnext"]
QUESTIONS = {"What is the capital of France?": "Paris", "What is the capital of Italy?": "Rome"}
GREEDY = ["--no-think", "--temperature", "0"]
STEP_SECONDS = 1800
COMPARED = 8  # The text's last tokens. All but the first of them are single decode steps.
# The greatest mean KL from transformers' float32, in nats. A model that is misread is far over 1.
KL_LIMITS = {"float32": 1e-5, "16 bits": 0.02, "converted": 1.0}


class Failed(Exception):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failed(message)


@dataclass(frozen=True)
class Run:
    """Each step returns a line for the report, or raises."""

    model: str
    converted: Path
    report: Path
    is_small: bool

    @property
    def reply_flags(self) -> list[str]:
        return [*GREEDY, "--max-tokens", "10" if self.is_small else "64"]

    def convert(self) -> str:
        flags = ["--dtype", "float32"] if self.is_small else []  # A CPU is slow in 16 bits.
        self._command("convert", self.model, self.converted, *flags)
        size = sum(file.stat().st_size for file in self.converted.glob("*.safetensors"))
        return f"{size / 1e6:,.0f} MB in 4 bits"

    def transformers(self) -> str:
        folder = locate(self.model)
        tokens = Tokenizer.from_folder(folder).encode_prompt(TEXT)[: 12 if self.is_small else None]
        expected = _log_softmax(_in_new_process(their_logits, folder, tokens))
        cases = [(folder, "float32"), (folder, None), (self.converted, None)]
        kls = {}
        for name, case in zip(KL_LIMITS, cases, strict=True):
            found = _log_softmax(_in_new_process(our_logits, *case, tokens))
            kls[name] = float((np.exp(expected) * (expected - found)).sum(axis=-1).mean())
        summary = "KL from transformers: " + ", ".join(f"{n} {kl:.2g}" for n, kl in kls.items())
        require(all(kls[name] <= limit for name, limit in KL_LIMITS.items()), summary)
        return summary

    def doctor(self) -> str:
        lines = self._command("doctor", self.converted, "--verify").stdout.splitlines()
        wanted = [
            line for line in lines if line.startswith(("perplexity", "drafter")) or " KL " in line
        ]
        require(any(" KL " in line for line in wanted), "mlx-lm did not run the conversion")
        return "; ".join(" ".join(line.split()) for line in wanted)

    def chat(self) -> str:
        done = self._command("chat", self.converted, *self.reply_flags, piped="\n".join(QUESTIONS))
        require(all(answer in done.stdout for answer in QUESTIONS.values()), repr(done.stdout))
        reused = re.findall(r"reused ([\d,]+)/", done.stderr)
        require(len(reused) == 2 and reused[1] != "0", "the second turn reused no tokens")
        return f"{done.stdout!r}, reusing {reused[1]} tokens"

    def serve(self) -> str:
        (first, paris), (second, rome) = QUESTIONS.items()
        with self._server() as port:
            events = _post(port, "/v1/chat/completions", first, stream=True).splitlines()
            chunks = [json.loads(line[6:]) for line in events if line.startswith("data: {")]
            streamed = "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks)
            whole = json.loads(_post(port, "/v1/messages", second, max_tokens=16))["content"][0]
        require(paris in streamed and rome in whole["text"], f"{streamed!r} and {whole!r}")
        return f"OpenAI's stream {streamed!r}; Anthropic's message {whole['text']!r}"

    def bench(self) -> str:
        """A hosted runner has 7 GB, so even the full workload is below `bench`'s defaults."""
        flags = "--prompt 512 --generated 48 --long-prompt 4096 --turns 10 --streams 4"
        if self.is_small:
            flags = "--prompt 8 --generated 3 --runs 1 --no-drafting --no-startup"
        report = self._command("bench", self.converted, "--json", *flags.split()).stdout
        (self.report / "bench.json").write_text(report)
        (result,) = json.loads(report)["results"]
        ours, theirs = result["mlx-qnext"], result["mlx-lm"]
        require(not ours.get("fallbacks"), "a kernel fell back to its reference")
        return f"decode at {ours['decode']:.1f} tok/s, and mlx-lm at {theirs['decode']:.1f}"

    def _command(self, name: str, *arguments: object, piped: str = "") -> Any:
        line = [*COMMAND, name, *map(str, arguments)]
        done = subprocess.run(
            line, input=piped, capture_output=True, text=True, timeout=STEP_SECONDS
        )
        (self.report / f"{name}.log").write_text(done.stdout + done.stderr)
        require(done.returncode == 0, f"exit status {done.returncode}; see {name}.log")
        return done

    @contextmanager
    def _server(self) -> Iterator[int]:
        """Its port. It must exit cleanly when it is told to."""
        line = [*COMMAND, "serve", str(self.converted), "--port", "0", *self.reply_flags]
        log, deadline = self.report / "serve.log", time.monotonic() + STEP_SECONDS
        with log.open("w") as output, subprocess.Popen(line, stderr=output) as server:
            try:
                while not (found := re.search(r"127\.0\.0\.1:(\d+)\. ", log.read_text())):
                    is_starting = server.poll() is None and time.monotonic() < deadline
                    require(is_starting, "the server did not start; see serve.log")
                    time.sleep(0.5)
                yield int(found[1])
                server.terminate()
                require(server.wait(120) == 0, f"the server's exit status was {server.returncode}")
            finally:
                server.kill()


def their_logits(folder: Path, tokens: list[int]) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    require(not loading["missing_keys"], f"transformers lacks {loading['missing_keys']}")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -COMPARED:].numpy()


def our_logits(folder: Path, dtype: str | None, tokens: list[int]) -> np.ndarray:
    warnings.simplefilter("error", qn.KernelFallbackWarning)
    passes = [tokens[: 1 - COMPARED], *([token] for token in tokens[1 - COMPARED :])]
    with qn.load(folder, dtype=dtype, speculate=False) as engine:
        return np.array([np.array(engine.forward(each, "text").logits) for each in passes])


def _in_new_process(function: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
    """So that each model's memory is given back before the next is loaded."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    wide = logits.astype(np.float64)
    return wide - np.logaddexp.reduce(wide, axis=-1, keepdims=True)


def _post(port: int, route: str, question: str, **fields: object) -> str:
    body = {"model": "any", "messages": [{"role": "user", "content": question}], **fields}
    with closing(HTTPConnection("127.0.0.1", port, timeout=STEP_SECONDS)) as client:
        client.request("POST", route, json.dumps(body), {"content-type": "application/json"})
        text = (response := client.getresponse()).read().decode()
    require(response.status == 200, f"{route} answered {response.status}: {text}")
    return text


def _row(step: Callable[[], str], report: Path) -> tuple[bool, str]:
    started, passed = time.monotonic(), True
    try:
        outcome = step()
    except Exception as error:
        (report / f"{step.__name__}.failure.log").write_text(traceback.format_exc())
        passed, outcome = False, f"{type(error).__name__}: {error}"
    outcome = " ".join(outcome.split()).replace("|", "\\|")
    cells = step.__name__, "passed" if passed else "FAILED", f"{time.monotonic() - started:.0f}"
    return passed, f"| {' | '.join(cells)} | {outcome} |"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder or a Hugging Face name, with unquantized weights")
    parser.add_argument("report", type=Path, help="the folder for report.md and the logs")
    parser.add_argument("--small", action="store_true", help="workloads that suit a CPU")
    given = parser.parse_args()
    given.report.mkdir(parents=True, exist_ok=True)
    lines = [f"# {given.model}", "", "| Step | Result | Seconds | Details |", "| --- " * 4 + "|"]
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        # The user's saved chats stay as they are, and some GPUs would round float32's products.
        os.environ |= {"XDG_STATE_HOME": scratch, "MLX_ENABLE_TF32": "0"}
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        run = Run(given.model, Path(scratch, "converted"), given.report, given.small)
        for step in (run.convert, run.transformers, run.doctor, run.chat, run.serve, run.bench):
            passed, row = _row(step, given.report)
            print(row, flush=True)
            results.append(passed)
            lines.append(row)
            (given.report / "report.md").write_text("\n".join(lines) + "\n")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
