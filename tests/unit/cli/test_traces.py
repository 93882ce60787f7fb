"""How `bench --serve` reads a trace. These are made up, in the form that torch's profiler writes."""

import pytest

from sglang_xpu.bench import tables, tokens, traces

ATTENTION = ["norm", "product", "attend", "product", "norm", "product", "product"]
RECURRENT = ["norm", "product", "step", "product", "product"]


def trace(layers, steps):
    """It begins and ends in the middle of a step, and is not in the order of time."""
    step = ["copy", "embed", *(name for layer in layers for name in layer), "norm", "product", "sampling_choose"]
    names = step[9:] + step * steps + step[:20]
    events = [{"cat": "kernel", "name": name, "ts": 10 * at, "dur": len(name)} for at, name in enumerate(names)]
    return {"traceEvents": [*events[::-1], {"cat": "cuda_runtime", "name": "launch", "ts": 400, "dur": 9}, {"ph": "M"}]}


@pytest.mark.parametrize(
    ("layers", "launches"), [([ATTENTION] * 5, 7), ([RECURRENT, RECURRENT, RECURRENT, ATTENTION] * 3, 5.5)]
)
def test_launches_outside_the_layers_are_timed_and_not_counted(layers, launches):
    profile = traces.read(trace(layers, steps=3), len(layers), layers.count(ATTENTION))
    products = 1 + sum(layer.count("product") for layer in layers)
    assert profile.launches_a_layer == launches
    assert next(iter(profile.kernels.items())) == ("product", (products, 7 * products))
    assert profile.kernels["embed"] == (1, 5) and "launch" not in profile.kernels


def test_the_table_has_the_time_in_kernels_where_there_was_a_trace():
    traced = tokens.Row("model", 0, 1, 8, 9, 4, 4, 4, 1, kernels={"product": (2, 1500), "norm": (3, 250)})
    text = tables.tokens([vars(traced), vars(traced) | {"kernels": {}}])
    head, _, *lines = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    assert [line[head.index("ms in kernels")] for line in lines] == ["1.75", ""]


def test_a_trace_without_a_whole_step_says_nothing():
    assert traces.read(trace([ATTENTION] * 5, steps=0), 5, 5) is None
