"""`bench --minutes`, with a clock on which each case takes a second. The simulator cannot time a real one."""

import json
import time

import pytest

from sglang_xpu import ops
from sglang_xpu.bench import kernels
from sglang_xpu.bench.limits import Limits
from sglang_xpu.cli import _measuring, bench, main


@pytest.fixture
def measured(monkeypatch, capfd):
    done = []

    def compare(op, case, *_):
        done.append(case)
        return kernels.Row(op.name, case, floor=1.0)

    def run(*flags):
        assert main(["bench", "--json", *flags]) == 0
        output, progress = capfd.readouterr()
        return [(row["op"], row["case"]) for row in json.loads(output)["ops"]], "Out of time" in progress

    monkeypatch.setattr(time, "monotonic", lambda: len(done))
    monkeypatch.setattr(kernels, "compare", compare)
    monkeypatch.setattr(kernels.inputs, "copies", lambda op, case: [])
    monkeypatch.setattr(_measuring, "require_gpu", lambda: None)
    monkeypatch.setattr(_measuring, "specs", lambda args: ())
    monkeypatch.setattr(bench, "measure_limits", lambda: Limits(1, 1))
    return run


def test_a_short_run_reaches_every_op_before_it_repeats_one(measured):
    everything, cut = measured()
    names = list(dict.fromkeys(op for op, _ in everything))
    assert not cut and len(everything) > len(names) > len(ops.declared()) / 2
    short, cut = measured("--minutes", str((len(names) - 0.5) / 60))
    assert cut and [op for op, _ in short] == names
    long, cut = measured("--minutes", "1000")
    assert not cut and sorted(long) == sorted(everything)


def test_the_engine_is_not_measured_against_the_clock(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--serve", "--minutes", "1"])
    assert "not allowed with" in capsys.readouterr().err
