"""Expert LoRA."""

from collections.abc import Sequence

from sglang_xpu.bench import tables
from tools.performance.results import Row, figure, measured, read

NAMES = {
    "triton": "Ours",
    "torch": "Our torch fallback",
    "sglang loop": "SGLang's XPU loop",
    "sglang cuda": "SGLang on CUDA",
}


def _by_tokens(rows: Sequence[Row], last: str, cell: str, unit: float) -> str:
    """A column for each size: each one's eager and graph times, and in a last line our row's `cell`."""
    found, sizes = {(row["by"], row["tokens"]): row for row in rows}, sorted({row["tokens"] for row in rows})

    def times(row: Row) -> str:
        return " / ".join(measured(row, mode) for mode in ("eager_us", "graph_us") if mode in row) or "-"

    lines = [[NAMES[by], *(times(found.get((by, n), {})) for n in sizes)] for by in NAMES if (by, sizes[0]) in found]
    lines.append([last, *(figure(found["triton", size][cell] / unit) for size in sizes)])
    return tables.table(["Tokens", *(f"{size:,}" for size in sizes)], lines)


def blocks() -> dict[str, str]:
    align, layer = ([row for row in read("moe")["rows"] if row["what"] == what] for what in ("align", "layer"))
    return {
        "moe_serving": tables.serving(read("moe_serving")["rows"]),
        "moe_align": _by_tokens(align, "Our memory, MB", "bytes", 1e6),
        "moe_layer": _by_tokens(layer, "The hardware's limit", "floor_us", 1),
    }
