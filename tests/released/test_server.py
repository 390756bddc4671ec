"""The routes, the keys of their answers, and the metrics. A later release may add to them."""

import pytest

from . import probes
from .probes import recorded


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with probes.serving(tmp_path_factory.mktemp("server")) as port:
        yield port


@pytest.mark.parametrize(("name", "before"), recorded("routes").items())
def test_routes(port, name, before):
    now = probes.answer(port, name)
    assert now["status"] == before["status"]
    assert set(before["keys"]) <= set(now["keys"])


def test_metrics(port):
    assert set(recorded("metrics")["series"]) <= set(probes.metrics(port))


@pytest.mark.lengthy
def test_only_health_needs_no_key(port):
    assert probes.fetch(port, "GET", "/health", headers={})[0] == 200
    assert probes.fetch(port, "GET", "/v1/models", headers={})[0] == 401
    assert probes.fetch(port, "GET", "/v1/models", headers={"x-api-key": probes.KEY})[0] == 200
