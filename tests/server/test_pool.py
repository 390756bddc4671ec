"""A server with several models: routing, one memory budget, and unloading."""

import gc
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import anthropic
import httpx2
import mlx.core as mx
import openai
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.names import library_folder
from mlx_qnext.cli import choose
from mlx_qnext.cli.options import LoadFlags, ReplyFlags
from mlx_qnext.cli.serve import running
from mlx_qnext.engine import process
from mlx_qnext.engine.disk_store import default_folder
from mlx_qnext.engine.service import Service
from mlx_qnext.server.pool import ModelPool, PooledModel, Prepared
from mlx_qnext.server.running import serving_pool
from tests.support import user
from tests.support.hub import files_of
from tests.support.server import ANSWER, MESSAGES, ROUTES, SUM, TEXT, body, eventually, refusal
from tests.support.terminal import in_process

PROMPT = [5, 6, 7]


class Client:
    def __init__(self, http):
        self.http = http

    def post(self, model, prompt=PROMPT, **more):
        fields = {"model": model, "prompt": prompt, "max_tokens": 1, "logprobs": 1} | more
        return self.http.post(TEXT, json=fields)

    def ask(self, model, prompt=PROMPT):
        response = self.post(model, prompt)
        assert response.status_code == 200, response.text
        return response.json()

    def cards(self):
        return {card["id"]: card for card in self.http.get("/v1/models").json()["data"]}

    def loaded(self):
        return [name for name, card in self.cards().items() if card["loaded"]]

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(x.split()[1]) for x in lines if x.startswith(f"qnext_{name} "))


@pytest.fixture(autouse=True)
def _own_process(monkeypatch):
    """Other tests' engines are left out of the budget, and the signal handlers stay pytest's."""
    monkeypatch.setattr(process, "_accounts", type(process._accounts)())
    monkeypatch.setattr(signal, "signal", lambda *_: None)


@pytest.fixture
def names(shallow_folder):
    for name in "abc":
        shutil.copytree(shallow_folder, library_folder() / name)
    return [*"abc"]


@contextmanager
def serve(models, idle_minutes=None, **loading):
    flags = ReplyFlags({flag.name: None for flag in ReplyFlags.parameters} | {"temperature": 0})
    loading = LoadFlags({"dtype": "float32", "prompt_cache": "off"} | loading)
    with (
        running(models, flags, loading, idle_minutes=idle_minutes) as url,
        httpx2.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        yield Client(http)


def budget_for(count):
    """What holds a full context of the model `a`, beside the weights of `count` - 1 more."""
    plan = LoadFlags(dtype="float32").plan("a")
    memory = plan.memory
    alone = memory.budget - memory.free(plan.checkpoint.config.context_length, 64)
    return int(alone + (count - 0.5) * memory.footprint.weights)


def test_a_request_gets_the_model_that_it_names_and_any_other_name_the_first(
    mock_hub, shallow_folder, tiny_folder
):
    repository = "mlx-community/Qwen3.5-9B-4bit"
    mock_hub.publish(repository, files_of(shallow_folder))
    mock_hub.publish("Some/Other", files_of(shallow_folder))

    @cache
    def expected(model):
        with qn.load(model, dtype="float32") as engine:
            return engine.generate(PROMPT, max_tokens=1, temperature=0, logprobs=True).logprobs[0]

    with serve(["demo", "qwen3.5-9b"]) as client:
        assert client.loaded() == ["demo"] and mock_hub.downloads()
        mock_hub.requests.clear()
        routes = dict.fromkeys(["qwen3.5-9b", "Qwen3.5-9B", repository], "qwen3.5-9b")
        routes |= dict.fromkeys(["demo", None, "Some/Other", str(tiny_folder("dense"))], "demo")
        for asked, model in routes.items():
            reply = client.ask(asked)
            logprob = reply["choices"][0]["logprobs"]["token_logprobs"][0]
            assert reply["model"] == model
            assert logprob == pytest.approx(expected(model).logprob, abs=1e-4)
        assert client.loaded() == ["demo", "qwen3.5-9b"] and not mock_hub.requests
        assert client.http.get(f"/v1/models/{repository}").json()["id"] == "qwen3.5-9b"


def test_the_least_recently_used_gives_way_and_the_counters_go_on(names):
    with serve(names, memory=budget_for(2), snapshot_memory=0) as client:
        cards, steps = client.cards(), []
        for name, loaded in zip("bacb", ["ab", "ab", "ac", "bc"], strict=True):
            assert client.post(name, max_tokens=2).status_code == 200
            assert client.loaded() == [*loaded]
            steps.append(client.metric("steps_total"))
        assert steps == sorted({*steps}) and client.metric("loads_total") == 4
        for name, card in client.cards().items():
            assert card["max_input_tokens"] == cards[name]["max_input_tokens"]


def test_a_model_finishes_its_requests_before_it_gives_way(names):
    endless = {"model": "a", "prompt": PROMPT, "stream": True, "logit_bias": {"50": 100}}
    with serve(names, memory=budget_for(1)) as client, ThreadPoolExecutor(1) as thread:
        with client.http.stream("POST", TEXT, json=endless | {"max_tokens": 9999}) as stream:
            lines = stream.iter_lines()
            next(lines)
            waiting = thread.submit(client.ask, "b")
            eventually(lambda: client.metric("waiting") == 1)
            assert client.loaded() == ["a"]
            assert all("error" not in next(lines) for _ in range(3))
        assert waiting.result()["model"] == "b" and client.loaded() == ["b"]


def test_many_clients_of_models_that_do_not_fit_together_are_all_answered(names):
    with serve(names, memory=budget_for(1)) as client, ThreadPoolExecutor(6) as threads:
        asked = [*"abcbacca"]
        assert [reply["model"] for reply in threads.map(client.ask, asked)] == asked
        assert len(client.loaded()) == 1


def test_other_models_give_way_to_a_prompt_that_needs_their_memory(names, monkeypatch):
    monkeypatch.setattr("mlx_qnext.server.pool._WANTED_CONTEXT", 64)
    with serve(names, memory=budget_for(1), snapshot_memory=0) as client:
        client.ask("b")
        assert client.loaded() == ["a", "b"]
        longest = client.cards()["a"]["max_input_tokens"]
        client.ask("a", [5] * (longest - 1))
        assert client.loaded() == ["a"]


@pytest.mark.lengthy
def test_an_idle_model_frees_its_memory_and_keeps_its_prompts_on_disk(capsys, caplog):
    def unloads():
        return [message for message in caplog.messages if message.startswith("Unloaded demo")]

    def threads():
        """MLX's own, where the system lists them."""
        tasks = [*Path("/proc/self/task").glob("*")]
        return tasks and len(tasks) - threading.active_count()

    caplog.set_level("INFO", "mlx_qnext")
    gc.collect()
    before, prompt = mx.get_active_memory(), [5] * 300
    weights = (DEMO_FOLDER / "model.safetensors").stat().st_size
    with serve(["demo"], idle_minutes=0.001, prompt_cache=None) as client:
        assert str(default_folder()) in capsys.readouterr().err
        replies, counts = [], []
        for _ in range(3):
            replies.append(client.ask("demo", prompt))
            eventually(lambda: client.metric("active_bytes") < before + weights / 4)
            eventually(lambda: len(unloads()) == client.metric("loads_total"))
            assert client.loaded() == [] and client.http.get("/health").status_code == 200
            counts.append(threads())
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached[0] == 0 and min(cached[1:]) > 250 and counts[2] <= counts[0]
    assert len({reply["choices"][0]["text"] for reply in replies}) == 1


@contextmanager
def slow_to_load(start):
    """-> the URL, and the event that lets the load go on."""
    may_load = threading.Event()

    def prepare():
        assert may_load.wait(60)
        return Prepared(None, 4096, start)

    with (
        closing(pool := ModelPool([PooledModel("demo", prepare)])),
        serving_pool(pool, defaults={"temperature": 0}, keep_alive=0.005) as url,
    ):
        yield url, may_load


@pytest.mark.parametrize("api", ["messages", "responses", "chat"])
@pytest.mark.thinned(2)
def test_a_stream_that_waits_for_its_model_is_kept_alive(api):
    engine = qn.load("demo", dtype="float32")
    with engine, slow_to_load(lambda _: Service(lambda: engine)) as (url, may_load):
        asked, keys = {"model": "demo", "messages": [user(SUM)]}, {"api_key": "-", "timeout": 60}
        client = openai.OpenAI(base_url=f"{url}/v1", **keys)
        if api == "messages":
            asked |= {"max_tokens": 99, "thinking": {"type": "adaptive"}}
            opened = anthropic.Anthropic(base_url=url, **keys).messages.stream(**asked)
        elif api == "responses":
            opened = client.responses.stream(model="demo", input=SUM)
        else:
            opened = client.chat.completions.stream(**asked)
        with opened as stream:
            for _ in range(8):  # The official client passes these on.
                next(stream)
            may_load.set()
            if api == "messages":
                final = stream.get_final_message()
                assert final.content[-1].text == ANSWER
                assert final.usage.input_tokens == engine.count_tokens(SUM)
            elif api == "responses":
                final = stream.get_final_response()
                assert (final.output_text, final.temperature) == (ANSWER, 0)
            else:
                assert stream.get_final_completion().choices[0].message.content == ANSWER


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_body_loads_nothing_and_a_late_failure_is_an_event(route):
    def start(_):
        raise qn.QNextError("Its files are gone.")

    with (
        slow_to_load(start) as (url, may_load),
        httpx2.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        refusal(http.post(route, json=body(route) | {"stream": "perhaps"}), 400)
        with http.stream("POST", route, json=body(route) | {"stream": True}) as response:
            may_load.set()
            assert "Its files are gone." in response.read().decode()
        counting = http.post(f"{MESSAGES}/count_tokens", json=body(MESSAGES) | {"stream": True})
        assert "Its files are gone." in refusal(counting, 503)


def test_a_model_that_was_removed_is_not_downloaded_again(mock_hub, shallow_folder, tmp_path):
    mock_hub.publish("Some/Qwen", files_of(shallow_folder))
    with serve(["demo", "Some/Qwen"]) as client:
        (cached := tmp_path / "hub" / "models--Some--Qwen").rename(tmp_path / "away")
        mock_hub.requests.clear()
        assert "mlx-qnext pull" in refusal(client.post("Some/Qwen"), 503)
        assert not mock_hub.requests and client.ask("demo")["model"] == "demo"
        (tmp_path / "away").rename(cached)
        assert client.ask("Some/Qwen")["model"] == "Some/Qwen"


def test_serve_remembers_its_first_model_for_the_next_time(names, hub_cache):
    with serve(["b", "a"]):
        assert choose.choose_model(or_demo=False) == "b"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no model to run"),
        (["demo", "nowhere"], "no folder nowhere"),
        (["demo", "other", "--adapter", "x"], "belongs to one model"),
        (["demo", "--idle-unload", "nan"], "--idle-unload must be"),
        (["demo", "--idle-unload", "1", "--split", "tensor"], "A split serves one"),
    ],
)
def test_a_mistake_stops_the_command(hub_cache, capsys, arguments, words):
    code, _, said = in_process(capsys, "serve", "--port", 0, "--quiet", *arguments)
    assert code == 1 and words in said
