"""What the engines of one process share: streams, threads and the default memory budget."""

import gc
import json
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import pytest

import mlx_qnext as qn
from mlx_qnext.engine import process
from mlx_qnext.util.numbers import size_text
from tests.support import (
    tiny,
    user,
)
from tests.support.engines import (
    NO_STOP,
    solo,
)
from tests.support.paths import ROOT

SHORT = {"max_tokens": 4, "seed": 0, **NO_STOP}
CHILD = [sys.executable, "-m", "tests.support.compiled_child"]


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.thinned(2)
def test_many_loads_add_no_stream_and_no_thread(shallow_folder, closes):
    def use():
        engine = qn.load(shallow_folder)
        engine.generate([1], **SHORT)
        if closes:
            engine.close()
            closed.append(engine)
        return repr(engine.scheduler._stream)

    def threads():
        """Including MLX's, where the system lists them."""
        tasks = Path("/proc/self/task")
        return len([*tasks.iterdir()]) if tasks.exists() else threading.active_count()

    closed = []
    gc.collect()
    first, before = use(), threads()
    assert {use() for _ in range(8)} == {first} and threads() <= before


def test_an_engine_outlives_the_threads_that_loaded_and_used_it(shallow_folder):
    def on_a_new_thread(function, *arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments, **options).result()

    engine = on_a_new_thread(qn.load, shallow_folder)
    expected = on_a_new_thread(engine.generate, [1, 2], **SHORT).tokens
    assert engine.generate([1, 2], **SHORT).tokens == expected
    assert on_a_new_thread(solo, engine, [1, 2], **SHORT).tokens == expected


def test_a_fallback_with_scaled_rope_runs_first_on_another_thread(tmp_path):
    config = tiny.ALL_CONFIGS["llama"] | {"model_type": "mistral"}
    engine = qn.load(tiny.write(tmp_path, config, tiny.tensors_of("llama")))
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(engine.generate, [1, 2], **SHORT).result().tokens) == 4


@pytest.fixture
def machine(monkeypatch):
    """A function that gives the machine so many bytes, with no engines in it."""
    monkeypatch.setattr(process, "_accounts", weakref.WeakSet())
    return lambda size: monkeypatch.setattr(process, "machine_memory", lambda: int(size))


@pytest.fixture
def load():
    return partial(qn.load, "demo", dtype="float32", speculate=False)


def needed(plan, context):
    return plan.budget - plan.free(context, 64)


@pytest.mark.parametrize("closes", [True, False])
@pytest.mark.thinned(2)
def test_engines_share_the_default_budget_until_one_goes(machine, load, closes):
    plan = load().memory
    weights = plan.footprint.weights
    machine(size := weights + needed(plan, 256))
    first = load()
    alone = first.context_limit
    second = load()
    assert first.memory.budget == second.memory.budget == size - weights
    assert alone > first.context_limit == second.context_limit == 256
    with pytest.raises(qn.ContextError, match=r"other engines hold .* holds 256"):
        first.generate([1] * 300)

    second.generate([1] * 20, max_tokens=2)
    assert first.memory.budget == size - weights - second.snapshot_bytes < second.memory.budget
    stream = second.stream([user("Hi")])
    next(stream)
    assert first.memory.budget <= size - weights - second.snapshot_bytes - plan.claim(1)
    stream.close()
    if closes:
        second.close()
    else:
        del second
    assert (first.memory.budget, first.context_limit) == (size, alone)
    assert first.generate([1] * 300, max_tokens=1).finish_reason


def test_an_explicit_budget_is_the_engines_own_and_others_leave_room_for_it(machine, load):
    plan = load().memory
    machine(size := 2 * needed(plan, 256))
    sharing, own = load(), load(memory=size)
    assert (own.memory.budget, sharing.memory.budget) == (size, size - plan.footprint.weights)
    limit = own.context_limit
    sharing.generate([1, 2], max_tokens=1)
    assert own.context_limit == limit
    sharing.close()
    assert own.context_limit == limit


@pytest.mark.parametrize("name", ["demo", "qwen2"])
def test_a_refusal_says_what_other_engines_hold(machine, qwen2_folder, name):
    load = partial(qn.load, qwen2_folder if name == "qwen2" else name, speculate=False)
    plan = load().memory
    machine(needed(plan, 1) + plan.footprint.weights / 2)
    held = re.escape(size_text(plan.footprint.weights))
    with load(), pytest.raises(qn.QNextError, match=f"other engines hold {held} until .* closed"):
        load()
    assert load().context_limit > 0


@pytest.mark.parametrize("case", ["thread", "pool", "daemon"])
@pytest.mark.thinned(3)
def test_a_process_exits_cleanly_after_compiled_code_ran_on_a_thread(case):
    """Without the clean-up it aborts. A daemon thread is never cleaned up, which must be safe."""
    done = subprocess.run([*CHILD, case], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")
    assert "compiled" in done.stdout


@pytest.mark.lengthy
def test_serve_exits_cleanly_after_compiled_code_ran():
    command = [*CHILD, "serve", "demo", "--port", "0", "--dtype", "float32", "--no-speculate"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in server.stderr)
            port = int(next(filter(None, found))[1])
            body = json.dumps({"messages": [user("Hi")], "max_tokens": 6, "temperature": 0})
            with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as client:
                headers = {"content-type": "application/json"}
                client.request("POST", "/v1/chat/completions", body, headers)
                assert json.load(client.getresponse())["usage"]["completion_tokens"] > 2
            server.terminate()
            output, errors = server.communicate(timeout=120)
        finally:
            server.kill()
    assert server.returncode == 0 and "compiled" in output, errors
