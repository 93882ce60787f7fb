"""The sampler."""

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, beside_peer, figure, measured, read


def _line(row: Row) -> list[str]:
    figures = *beside_peer(row, "eager"), measured(row, "graph", "ours"), figure(row["floor"])
    return [row["case"], row["logits"], str(row["rows"]), *figures]


def blocks() -> dict[str, str]:
    times = ["Ours, µs", "SGLang, µs", "Times faster", "Ours on the GPU alone, µs", "The hardware's limit, µs"]
    return {"sampling": table(["Filters", "Logits", "Rows", *times], map(_line, read("sampling")["rows"]))}
