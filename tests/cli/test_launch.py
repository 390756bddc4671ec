"""`launch`, with stand-ins for the agents that report what they were given."""

import json
import os
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mlx_qnext.server.running import serving
from tests.support.paths import ROOT
from tests.support.server import started

AGENT = f"""#!{sys.executable}
import json, os, signal, sys, urllib.request
report = {{"arguments": sys.argv[1:], "environment": dict(os.environ)}}
if "interrupt" in sys.argv:
    os.kill(os.getppid(), signal.SIGINT)
    url = os.environ["ANTHROPIC_BASE_URL"]
    report["health"] = json.load(urllib.request.urlopen(url + "/health"))
print(json.dumps(report))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def server():
    with started() as running:
        yield running


@pytest.fixture
def launch(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    (home := tmp_path / "home").mkdir()
    for name in ("claude", "codex", "opencode"):
        (programs / name).write_text(AGENT)
        (programs / name).chmod(0o755)
    environment = {"PATH": str(programs), "HOME": str(home), "PYTHONPATH": str(ROOT)}
    environment |= {name: os.environ[name] for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME")}
    environment["HF_HUB_OFFLINE"] = "1"

    def run(url, agent, *arguments):
        """The agent's report, or else the error."""
        port = url.rpartition(":")[2]
        command = [sys.executable, "-m", "mlx_qnext", "launch", agent, "--port", port, *arguments]
        options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, env=environment, timeout=120, **options)
        assert "Traceback" not in done.stderr and not any(home.iterdir())
        assert done.returncode == (7 if done.stdout else 1)
        return json.loads(done.stdout) if done.stdout else done.stderr

    return run


@pytest.mark.lengthy
def test_each_agent_gets_the_address_the_model_and_the_context(server, launch):
    with serving(server.service, "org/qwen", api_key="secret") as url:
        claude, codex, opencode = reports = [
            launch(url, agent, "--api-key", "secret", "--", "run", "--port")
            for agent in ("claude", "codex", "opencode")
        ]
        assert "--api-key" in launch(url, "claude")
    for report in reports:
        assert report["arguments"][-2:] == ["run", "--port"]
        assert "secret" in report["environment"].values() and "secret" not in str(
            report["arguments"]
        )
    names = ("ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL", "CLAUDE_CODE_MAX_CONTEXT_TOKENS")
    assert [claude["environment"][name] for name in names] == [url, "org/qwen", "32768"]
    settings = tomllib.loads("\n".join(codex["arguments"][1:-2:2]))
    assert (settings["model"], settings["model_context_window"]) == ("org/qwen", 32768)
    assert settings["model_providers"][settings["model_provider"]]["base_url"] == f"{url}/v1"
    config = json.loads(opencode["environment"]["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["qnext"]
    assert (config["model"], provider["options"]["baseURL"]) == ("qnext/org/qwen", f"{url}/v1")
    assert provider["models"]["org/qwen"]["limit"] == {"context": 32768, "output": 8192}


def test_it_starts_a_server_that_outlives_ctrl_c(launch):
    assert launch("0", "claude", "demo", "--", "interrupt")["health"] == {"status": "ok"}


@pytest.mark.lengthy
def test_it_refuses_demo_unasked_and_a_server_without_the_model(server, launch):
    assert "only if you name it" in launch(server.url, "codex")
    assert "Name one" in (error := launch("0", "codex")) and "Opening demo" not in error
    assert "has demo, not org/qwen" in launch(server.url, "codex", "org/qwen")
    assert "flags cannot apply" in launch(server.url, "codex", "demo", "--no-think")


def test_another_program_on_the_port_and_a_missing_agent_are_explained(launch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        assert "not mlx-qnext" in launch(str(other.server_port), "codex", "demo")
    (tmp_path / "bin" / "codex").unlink()
    assert "no codex on the PATH" in launch("0", "codex", "demo")


def test_other_commands_do_not_import_the_server():
    code = "import sys, mlx_qnext.cli.main; assert not {'pydantic', 'fastapi'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
