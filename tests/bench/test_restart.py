"""The `disk` group reads and writes what it says. No test here depends on a timing."""

import pytest

from mlx_qnext.bench import restart
from mlx_qnext.util.files import cache_folder
from tests.bench.test_bench import known_bandwidth, results, small_shape  # noqa: F401


@pytest.mark.lengthy
def test_the_disk_group(known_bandwidth, small_shape, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(restart, "SEGMENT_BYTES", 1000)
    (result,) = results(capsys, "--only", "disk", "--restart-prompt", 8, "--no-drafting")
    ours = result["mlx-qnext"]
    assert 8 < ours["restart_cached"] < ours["restart_tokens"] and ours["restart_size"] > 0
    assert ours["restart_share"] == 100 * ours["restart"] / ours["restart_cold"]
    assert ours["writing_decode_ratio"] == ours["writing_decode"] / ours["writing_decode_quiet"]
    assert ours["writing_rate"] > 0 and not [*cache_folder().glob("bench-*")]
