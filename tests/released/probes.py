"""Observations of the public interface. `record.py` stores them, and the tests repeat them."""

import dataclasses
import http.client
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

import mlx_qnext as qn

# Some GPUs would otherwise multiply float32 with ten bits of precision.
os.environ.setdefault("MLX_ENABLE_TF32", "0")

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data" / "released" / "70cbb19"
MODELS, STATES = DATA / "models", DATA / "states.zip"
CLI = [sys.executable, "-m", "mlx_qnext"]


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def user(content):
    return {"role": "user", "content": content}


# Python

METHODS = (
    *("chat", "stream", "generate", "count_tokens", "forward", "score", "release"),
    *("prefill_caps", "clear_snapshots"),
    *("save_session", "load_session", "save_sequence", "load_sequence"),
)


def parameters(function):
    """Each one's name, kind and default. A default that is not plain data is only marked."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, int | float | str | None) else "optional"

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found if p.name != "self"]


def fields(cls):
    return [field.name for field in dataclasses.fields(cls)]


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
SUM, WEATHER = [user("What is 23 + 45?")], [user("What is the weather in Paris?")]
HOT = {"temperature": 6, "max_tokens": 12}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "repetition_penalty": 1.3}
# A prompt that is text goes to `generate`. The hot replies depend on the noise at every token.
DEMO_REQUESTS = {
    "greedy": (SUM, {"temperature": 0}),
    "greedy, no thinking": ([user("What are you?")], {"temperature": 0, "thinking": False}),
    "greedy, a tool": (WEATHER, {"temperature": 0, "tools": TOOLS}),
    "greedy, raw": (
        "<|im_start|>user\nRepeat: a dog<|im_end|>\n",
        {"temperature": 0, "max_tokens": 8},
    ),
    "seeded, the model's defaults": ([user("Repeat: the red cat")], {"seed": 7}),
    "seeded, whole vocabulary": (SUM, HOT | {"seed": 0, "top_k": 0, "top_p": 1}),
    "seeded, top_k": (SUM, HOT | {"seed": 1, "top_k": 8, "top_p": 1}),
    "seeded, top_p": (SUM, HOT | {"seed": 2, "top_k": 0, "top_p": 0.8}),
    "seeded, min_p": (SUM, HOT | {"seed": 2**40 + 3, "top_k": 0, "top_p": 1, "min_p": 0.2}),
    "seeded, penalties": (SUM, HOT | PENALTIES | {"seed": 4, "logit_bias": {50: 9}}),
}


def demo_reply(engine, name):
    prompt, options = DEMO_REQUESTS[name]
    reply = (engine.generate if isinstance(prompt, str) else engine.chat)(prompt, **options)
    return {
        "tokens": reply.tokens,
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [[call.name, call.arguments] for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "usage": [getattr(reply.usage, f"{x}_tokens") for x in ("prompt", "completion")],
    }


# Saved state

PROMPT = [41, 263, 7, 190, 88, 305, 12, 150, 73, 229]
CONTINUATION = [19, 244, 101]
FLOAT32 = {"dtype": "float32"}
TEXT_STATES = ("finished", "awaiting", "sequence")


@dataclasses.dataclass(frozen=True)
class Setup:
    """A way to load a model, and the states that were saved from it."""

    model: str
    loading: dict = dataclasses.field(default_factory=dict)
    states: tuple = TEXT_STATES
    float32: bool = True

    @property
    def is_hybrid(self):
        return self.model.startswith("hybrid")

    def load(self, locate=MODELS.joinpath, **options):
        options = self.loading | ({"speculate": 2} if self.is_hybrid else {}) | options
        if "adapter" in options:
            options["adapter"] = locate(options["adapter"])
        return qn.load(locate(self.model), **options)


# llama's weights are float32, and the others' bfloat16.
SETUPS = {
    "hybrid": Setup("hybrid-4bit", FLOAT32, (*TEXT_STATES, "picture")),
    "hybrid-kv8": Setup("hybrid-4bit", FLOAT32 | {"kv_bits": 8}, ("finished",)),
    "hybrid-bfloat16": Setup("hybrid-4bit", {}, ("sequence",), float32=False),
    "hybrid-lora": Setup("hybrid-4bit", FLOAT32 | {"adapter": "hybrid-lora"}, ("sequence",)),
    "llama": Setup("llama"),
    "llama-float16": Setup("llama", {"dtype": "float16"}, float32=False),
    "llama-4bit": Setup("llama-4bit"),
    "llama-lora": Setup("llama", {"adapter": "llama-lora"}),
    "qwen3": Setup("qwen3", float32=False),
    "qwen3-float32": Setup("qwen3", FLOAT32),
    "qwen3-4bit": Setup("qwen3-4bit", FLOAT32),
    "qwen3-lora": Setup("qwen3", FLOAT32 | {"adapter": "qwen3-lora"}),
    "qwen3-4bit-lora": Setup("qwen3-4bit", {"adapter": "qwen3-lora"}, ("sequence",), False),
    "qwen2": Setup("qwen2", FLOAT32, ("finished", "sequence")),
}


def unpack(name, folder):
    """Extract a saved state's two files. -> the path to load."""
    with zipfile.ZipFile(STATES) as archive:
        archive.extractall(folder, [f"{name}.json", f"{name}.state.safetensors"])
    return folder / name


def cache_model(name, cache):
    """Put a folder of MODELS in a Hugging Face cache, as `released/NAME`."""
    repository, revision = cache / f"models--released--{name}", "a" * 40
    shutil.copytree(MODELS / name, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)


def logits(engine, tokens, sequence_id=None):
    return np.array(engine.forward(tokens, sequence_id).logits)


def resume(engine, path, **options):
    """Open a session in an engine that knows no prompt, and get the next reply."""
    engine.clear_snapshots()
    session = engine.load_session(path)
    awaits = session.messages[-1]["role"] == "user"
    messages = session.messages if awaits else [*session.messages, user("So?")]
    return engine.chat(messages, **session.options | options)


def next_reply(engine, path):
    reply = resume(engine, path, top_logprobs=4)
    return {
        "prompt_tokens": reply.usage.prompt_tokens,
        "cached_tokens": reply.usage.cached_tokens,
        "tokens": reply.tokens,
        "top": [[round(logprob, 6) for _, logprob in entry.top] for entry in reply.logprobs],
    }


def drafted_replies(engine, path):
    """A random head agrees with its model only through the noise that they share."""
    options = {"temperature": 1, "top_k": 0, "top_p": 1, "max_tokens": 12}
    replies = [resume(engine, path, seed=seed, **options) for seed in range(3)]
    return [{"tokens": x.tokens, "accepted_tokens": x.usage.accepted_tokens} for x in replies]


# Commands

COMMANDS = ("", "chat", "generate", "serve", "convert", "doctor", "bench", "eval")
BENCH_FLAGS = {
    "least": "--long-prompt 0 --turns 0 --streams 0 --no-startup --no-drafting",
    "most": "--long-prompt 6 --longest-prompt 9 --turns 2 --streams 2 --soak 128 --picture 32 "
    "--budget 2MB --startup --drafting",
}


def environment(scratch, **more):
    """For a process that runs the same package as this one, offline, with its own saved chats."""
    unwanted = ("FORCE_COLOR", "PY_COLORS", "GITHUB_ACTIONS", "MLX_QNEXT_API_KEY")
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "PYTHONPATH": str(Path(qn.__file__).resolve().parents[1]),
        "XDG_STATE_HOME": str(scratch / "state"),
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "COLUMNS": "250",
        **more,
    }


def run(scratch, *arguments, program=CLI, typed="", status=0):
    command = [*program, *map(str, arguments)]
    place = {"cwd": scratch, "env": environment(scratch)}
    result = subprocess.run(
        command, input=typed, capture_output=True, text=True, timeout=600, **place
    )
    assert result.returncode == status, result.stderr
    return result


def flags(scratch, command):
    """Those that open a line of the help, and not those that its prose mentions."""
    text = re.sub(r"\x1b\[[\d;]*m", "", run(scratch, *command.split(), "--help").stdout)
    flag = r"--?[a-z][\w-]*"
    openings = re.findall(rf"^[ │|*]*((?:{flag}[ ,/]*)+)", text, re.MULTILINE)
    return sorted({*re.findall(flag, " ".join(openings))})


def keys(value, prefix=""):
    """The path of every key in a JSON value."""
    if isinstance(value, list):
        return {path for item in value for path in keys(item, f"{prefix}[]")}
    if isinstance(value, dict):
        paths = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items()}
        return {*paths, *(inner for path, item in paths.items() for inner in keys(item, path))}
    return set()


def generate_report(scratch):
    """With every flag that needs no other file or process."""
    given = """--json --system Hello --max-tokens 40 --stop zebra --stop yak --think
        --thinking-budget 30 --reasoning-effort high --no-preserve-thinking --max-pixels 4096
        --temperature 0 --top-k 5 --top-p 0.9 --min-p 0.1 --presence-penalty 0
        --frequency-penalty 0 --repetition-penalty 1 --seed 1 --dtype float32 --prefill-chunk 64
        --memory 1GB --snapshot-memory 64MiB --kv-bits 8 --kernels reference --speculate
        --draft-depth 2 --mtp demo --no-wire-memory"""
    return json.loads(run(scratch, "generate", "demo", "What is 23 + 45?", *given.split()).stdout)


def eval_report(scratch):
    (scratch / "text.txt").write_text("The red cat sat on the mat. " * 3)
    given = "--text text.txt --context 16 --max-tokens 32 --dtype float32 --json"
    model = MODELS / "hybrid-4bit"
    return json.loads(run(scratch, "eval", model, "--against", model, *given.split()).stdout)


def bench_report(scratch, workload):
    given = f"--json --runs 1 --prompt 4 --generated 3 {BENCH_FLAGS[workload]}".split()
    return json.loads(run(scratch, "bench", MODELS / "hybrid-4bit", *given).stdout)


# The server

KEY = "released"
_CHAT = {"model": "demo", "messages": [user("Hi")], "max_tokens": 40}
_CALL = _CHAT | {"messages": WEATHER, "max_tokens": 80}
_FUNCTION = {"name": "get_weather"}
_INPUT = {"model": "demo", "input": WEATHER[0]["content"], "max_output_tokens": 80}
_GENERATING = {
    "/v1/chat/completions": {
        "text": _CHAT | {"messages": SUM, "logprobs": True, "top_logprobs": 1},
        "call": _CALL | {"tools": TOOLS},
    },
    "/v1/completions": {"text": {"model": "demo", "prompt": "Hi", "max_tokens": 2}},
    "/v1/responses": {
        "text": _INPUT | {"input": SUM[0]["content"]},
        "call": _INPUT | {"tools": [_FUNCTION | {"type": "function", "parameters": CITY}]},
    },
    "/v1/messages": {
        "text": _CHAT | {"messages": SUM, "thinking": {"type": "enabled", "budget_tokens": 30}},
        "call": _CALL | {"tools": [_FUNCTION | {"input_schema": CITY}]},
    },
}
# A name: the method, the path and the body.
REQUESTS = {
    **{
        f"POST {path}, {kind}{', streamed' * stream}": ("POST", path, body | {"stream": stream})
        for path, bodies in _GENERATING.items()
        for kind, body in bodies.items()
        for stream in (False, True)
    },
    **{f"POST {path}, malformed": ("POST", path, {}) for path in _GENERATING},
    "POST /v1/messages/count_tokens": ("POST", "/v1/messages/count_tokens", {"messages": SUM}),
    **{f"GET {path}": ("GET", path, None) for path in ("/v1/models", "/v1/models/demo", "/health")},
}


@contextmanager
def serving(scratch):
    """Serve `demo` on loopback. -> its port."""
    given = "--host 127.0.0.1 --port 0 --max-batch 4 --max-queue 8 --dtype float32 --temperature 0"
    command = [*CLI, "serve", "demo", *given.split()]
    place = {"cwd": scratch, "env": environment(scratch, MLX_QNEXT_API_KEY=KEY)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **place) as process:
        (deadline := threading.Timer(300, process.kill)).start()
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield int(address[1])
        finally:
            deadline.cancel()
            process.kill()


def fetch(port, method, path, body=None, headers=None):
    headers = {"authorization": f"Bearer {KEY}"} if headers is None else headers
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request(method, path, data, headers | {"content-type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def answer(port, name):
    """Its status and keys. In a stream, each key follows its event's type."""
    method, path, body = REQUESTS[name]
    status, text = fetch(port, method, path, body)
    if not (body and body.get("stream")):
        return {"status": status, "keys": sorted(keys(json.loads(text)))}
    events = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]
    # Keep-alive events come only on a slow machine.
    kept = [event for event in events if event.get("type") != "ping"]
    found = {key for event in kept for key in keys(event, event.get("type", ""))}
    return {"status": status, "keys": sorted(found)}


def metrics(port):
    """Each metric's type, and each sample's name with its labels, after a request."""
    fetch(port, *REQUESTS["POST /v1/completions, text"])
    status, text = fetch(port, "GET", "/metrics")
    assert status == 200
    found = {*map(" ".join, re.findall(r"^# TYPE (qnext_\w+) (\w+)", text, re.MULTILINE))}
    for name, labels in re.findall(r"^(qnext_\w+)(\S*) ", text, re.MULTILINE):
        found.add(name)
        for label, value in re.findall(r'(\w+)="(.*?)"', labels):
            found.add(f"{name} {label}={value}" if label == "kind" else f"{name} {label}")
    # The client library adds the `_created` series of its own accord.
    return sorted(entry for entry in found if "_created" not in entry)
