"""The gated delta net."""

from collections.abc import Iterator

from sglang_xpu.bench.tables import table
from tools.performance.results import beside_peer, measured, read

# A title, the benchmark's case, the mode, and the sizes to show.
MEASURES = (
    ("Decode step, eager", "step", "eager", (1, 8)),
    ("Decode step", "step", "graph", (1, 2, 4, 8, 32, 64, 128)),
    ("Recurrent kernel alone", "recurrent", "graph", (64, 128)),
    ("Buffered kernel alone", "buffered", "graph", (32, 64, 128)),
    ("Buffered decode step", "buffered step", "graph", (32, 64, 128)),
    ("Prefill, eager", "prefill", "eager", (512, 4096, 32768)),
    ("Prefill's convolution, eager", "prefill conv", "eager", (512, 4096, 32768)),
)


def _layer() -> Iterator[list[str]]:
    rows = {(row["case"], row["size"]): row for row in read("gdn")["rows"]}
    for title, case, mode, sizes in MEASURES:
        for size in sizes:
            row = rows[case, size]
            yield [title, f"{size:,}", *beside_peer(row, mode), f"{row['floor'] / row[mode]['ours']:.0%}"]


def _engine() -> str:
    rates = {(row["batch"], row["setup"]): measured(row, "tokens_per_second") for row in read("gdn_serving")["rows"]}
    batches, setups = (dict.fromkeys(part) for part in zip(*rates, strict=True))
    lines = ([str(batch), *(rates[batch, setup] for setup in setups)] for batch in batches)
    return table(["Batch", *map(str.capitalize, setups)], lines)


def blocks() -> dict[str, str]:
    head = ["Measure", "Batch or tokens", "Ours, µs", "SGLang, µs", "Times faster", "Share of the hardware's limit"]
    return {"gdn": table(head, _layer()), "gdn_serving": _engine()}
