"""The spread that is published beside a figure."""

import pytest

from sglang_xpu.bench import kernels, spread


def test_it_is_half_of_the_range_over_the_median():
    found = spread.medians({"steady": [2.0, 2.0], "noisy": [0.9, 1.5, 1.0]}, 1e3)
    assert found == {"steady": 2e3, "noisy": 1e3, "spread": {"steady": 0.0, "noisy": pytest.approx(0.3)}}
    assert [spread.shown(share) for share in (0.3, 0.004, 0.0099)] == [" ±30%", " ±0.4%", " ±1%"]


def test_a_row_of_bench_keeps_it_beside_each_time():
    row = kernels.Row("rope", "short", 1.0)
    row.record("graph", "ours", [3e-6, 4e-6, 7e-6])
    assert row.graph == {"ours": 4.0} and row.spread == {"eager": {}, "graph": {"ours": pytest.approx(0.5)}}
