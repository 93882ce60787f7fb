"""The prefills that the Arc A-series computes in torch."""

import collections

from sglang_xpu.bench.tables import table
from tools.performance.results import figure, measured, read, summed

NAMES = {"lora.linear": "LoRA", "gdn.prefill": "Gated delta net"}


def blocks() -> dict[str, str]:
    layers, lines = collections.defaultdict(list), []
    for row in read("a_series")["rows"]:
        layers[row["op"], row["case"]].append(row)
    for (op, batch), rows in layers.items():
        row = summed(rows)
        times = (measured(row, *keys) for keys in (("eager", "torch"), ("graph", "torch"), ("graph", "ours")))
        lines.append([NAMES[op], batch, *times, figure(row["floor"])])
    head = "torch, µs", "torch on the GPU alone, µs", "Our kernels on the GPU alone, µs", "The hardware's limit, µs"
    return {"a_series": table(["Prefill", "Requests x tokens", *head], lines)}
