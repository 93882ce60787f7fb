"""The sampler."""

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, fastest_peer, figure, read


def _line(row: Row) -> list[str]:
    ours, theirs = row["eager"]["ours"], fastest_peer(row["eager"])
    figures = ours, theirs, theirs / ours, row["graph"]["ours"], row["floor"]
    return [row["case"], row["logits"], str(row["rows"]), *map(figure, figures)]


def blocks() -> dict[str, str]:
    times = ["Ours, µs", "SGLang, µs", "Times faster", "Ours on the GPU alone, µs", "The hardware's limit, µs"]
    return {"sampling": table(["Filters", "Logits", "Rows", *times], map(_line, read("sampling")["rows"]))}
