"""Check that concurrency changes nothing that `mlx-qnext serve demo` answers.

python scripts/check_server.py load            # needs the openai package
python scripts/check_server.py scores LM_EVAL  # the path of the lm_eval command
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from mlx_qnext.checkpoint.hub import DEMO_FOLDER

REQUESTS, AT_ONCE, QUESTIONS = 512, 64, 48
PAIRS = [divmod(n, 100) for n in random.Random(0).sample(range(1000, 10_000), QUESTIONS)]


@contextmanager
def server(model: str = "demo") -> Iterator[tuple[str, int]]:
    """Its URL and process ID. The snapshots get little memory, so that they are churned."""
    flags = ["--port", "0", "--dtype", "float32", "--no-think", "--snapshot-memory", "8MB"]
    flags += ["--prompt-cache", "off"]
    command = [sys.executable, "-m", "mlx_qnext", "serve", model, "--quiet", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            found = (re.search(r"http://[\d.]+:\d+", line) for line in process.stderr)
            yield next(filter(None, found))[0], process.pid
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


def report(label: str, url: str, pid: int) -> None:
    with urlopen(f"{url}/metrics") as page:
        gauges = dict(re.findall(r"^qnext_(\w+) (\S+)$", page.read().decode(), re.M))
    resident = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024
    print(
        f"{label:>6}: {gauges['running']} running, {gauges['waiting']} waiting, "
        f"MLX {float(gauges['active_bytes']) / 1e6:.1f} MB, resident {resident / 1e6:.1f} MB",
        flush=True,
    )


def load() -> bool:
    from openai import APIError, OpenAI

    def ask(n: int, stream: bool, abandon: bool = False) -> str:
        messages = [{"role": "user", "content": "What is {} + {}?".format(*PAIRS[n % QUESTIONS])}]
        options: Any = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": 16}
        if not stream:
            return client.chat.completions.create(**options).choices[0].message.content
        text = ""
        with client.chat.completions.create(**options, stream=True) as chunks:
            for chunk in chunks:
                text += chunk.choices[0].delta.content or ""
                if abandon and (text or n % 20 == 9):  # In mid-reply, or in the queue.
                    break
        return text

    def outcome(n: int) -> str:
        abandon = n % 10 == 9
        try:
            text = ask(n, abandon or n % 3 == 0, abandon)
        except APIError:
            return "lost"
        if n % AT_ONCE == 0:
            report(str(n), url, pid)
        if abandon:
            return "abandoned" if solo[n % QUESTIONS].startswith(text) else "wrong"
        return "right" if text == solo[n % QUESTIONS] else "wrong"

    with server() as (url, pid):
        client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        solo = [ask(n, stream=False) for n in range(QUESTIONS)]
        report("before", url, pid)
        started = time.monotonic()
        with ThreadPoolExecutor(AT_ONCE) as pool:
            counts = Counter(pool.map(outcome, range(REQUESTS)))
        print(f"{dict(counts)} in {time.monotonic() - started:.0f} s; {len(set(solo))} texts")
        time.sleep(1)
        report("after", url, pid)
    return not counts["wrong"] and not counts["lost"]


def write_tasks(folder: Path) -> None:
    rows = [
        {"q": f"What is {a} + {b}?", "sum": str(a + b), "choices": [str(a + b), str(a + b + 10)]}
        for a, b in PAIRS[:32]
    ]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "sums.jsonl")}},
        "test_split": "test",
        "doc_to_text": "q",
    }
    number = [{"function": "regex", "regex_pattern": r"is (\d+)"}, {"function": "take_first"}]
    tasks: dict[str, dict[str, Any]] = {
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "sum",
            "generation_kwargs": {"until": [], "max_gen_toks": 32},
            "filter_list": [{"name": "number", "filter": number}],
            "metric_list": [{"metric": "exact_match"}],
        },
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
            "gen_prefix": "<think>\n\n</think>\n\nThe sum is",
            "metric_list": [{"metric": "acc"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def harness(lm_eval: str, folder: Path, chat: bool, concurrency: int) -> tuple[float, list]:
    """The score and each response, from a server that has seen none of the prompts."""
    model, route, task = (
        ("local-chat-completions", "chat/completions", "write")
        if chat
        else ("local-completions", "completions", "choose")
    )
    output = folder / f"{task}-{concurrency}"
    with server() as (url, _):
        arguments = f"model=demo,base_url={url}/v1/{route},num_concurrent={concurrency}"
        arguments += "" if chat else f",tokenizer={DEMO_FOLDER}"
        command = [lm_eval, "--model", model, "--model_args", arguments, "--tasks", task]
        command += ["--include_path", str(folder), "--output_path", str(output), "--log_samples"]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder)}
        command.append("--apply_chat_template")
        subprocess.run(command, env=os.environ | offline, stdout=sys.stderr, check=True)
    lines = next(output.rglob("samples_*.jsonl")).read_text().splitlines()
    samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    score = sum(sample["exact_match" if chat else "acc"] for sample in samples) / len(samples)
    print(f"{model}, concurrency {concurrency}: {score:.4f} on {len(samples)}", flush=True)
    responses = [response[0] for sample in samples for response in sample["resps"]]
    return score, responses if chat else [float(logprob) for logprob, _ in responses]


def scores(lm_eval: str) -> bool:
    same = True
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        for chat in (False, True):
            (one, alone), (many, together) = (harness(lm_eval, folder, chat, n) for n in (1, 32))
            pairs = zip(alone, together, strict=True)
            gap = sum(a != b for a, b in pairs) if chat else max(abs(a - b) for a, b in pairs)
            print(f"{'texts that differ' if chat else 'largest logprob difference'}: {gap:.2g}")
            same &= one == many and gap < 1e-3
    return same


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["load"]:
            sys.exit(not load())
        case ["scores", lm_eval]:
            sys.exit(not scores(lm_eval))
    sys.exit(__doc__)
