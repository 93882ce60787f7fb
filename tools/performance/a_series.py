"""The prefills that the Arc A-series computes in torch."""

from sglang_xpu.bench.tables import table
from tools.performance.results import figure, measured, read, summed

NAMES = {"lora.linear": "LoRA", "gdn.prefill": "Gated delta net"}


def blocks() -> dict[str, str]:
    lines = []
    for row in summed(read("a_series")["rows"], "op", "case"):
        times = (measured(row, *keys) for keys in (("eager", "torch"), ("graph", "torch"), ("graph", "ours")))
        lines.append([NAMES[row["op"]], row["case"], *times, figure(row["floor"])])
    head = "torch, µs", "torch on the GPU alone, µs", "Our kernels on the GPU alone, µs", "The hardware's limit, µs"
    return {"a_series": table(["Prefill", "Requests x tokens", *head], lines)}
