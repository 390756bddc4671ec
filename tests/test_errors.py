"""The error with which macOS ends long GPU work is explained wherever it reaches a user."""

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.model.model import Model
from tests.support import user
from tests.support.server import started
from tests.support.terminal import in_process

REPORT = (
    "[METAL] Command buffer execution failed: Impacting Interactivity "
    "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)"
)
EXPLAINED = "macOS stopped .* --prefill-chunk 512"


def fail(patch, owner, name, message=REPORT):
    def failing(*arguments, **options):
        raise RuntimeError(message)

    patch.setattr(owner, name, failing)


def test_an_engine_explains_it_and_goes_on(demo):
    calls = [
        lambda: demo.chat([user("Is this new?")], max_tokens=1),
        lambda: demo.forward([1, 2]),
        lambda: demo.score([1, 2]),
    ]
    for call in calls:
        with pytest.MonkeyPatch.context() as patch:
            fail(patch, Model, "forward")
            with pytest.raises(qn.QNextError, match=EXPLAINED) as caught:
                call()
        assert str(caught.value.__cause__) == REPORT
        assert call()


def test_loading_converting_and_the_commands_explain_it(monkeypatch, tmp_path, capsys):
    fail(monkeypatch, mx, "eval")
    for call in (lambda: qn.load("demo"), lambda: qn.convert("demo", tmp_path / "converted")):
        with pytest.raises(qn.QNextError, match=EXPLAINED):
            call()
    code, _, errors = in_process(capsys, "generate", "demo", "Hi")
    assert code == 1 and "Error: macOS stopped" in errors


def test_a_client_of_the_server_is_told(monkeypatch):
    with started() as server:
        fail(monkeypatch, Model, "forward")
        response = server.post("/v1/chat/completions")
    assert response.status_code == 503
    assert response.json()["error"]["message"].startswith("macOS stopped")


def test_other_errors_are_left_alone(demo, monkeypatch):
    fail(monkeypatch, Model, "forward", "[METAL] Something else")
    with pytest.raises(RuntimeError, match="Something else"):
        demo.forward([1])
