"""Starting a server, and loading an adapter."""

from sglang_xpu.bench.tables import table
from tools.performance.results import figure, read


def blocks() -> dict[str, str]:
    starts = (
        [row["model"], str(row["cases"]), figure(row["first_seconds"]), figure(row["later_seconds"])]
        for row in read("selfcheck")["rows"]
    )
    loads = (
        [row["saved_as"], row["until"], *(figure(row[key]) for key in ("sglang_ms", "ours_ms", "ratio"))]
        for row in read("adapter_load")["rows"]
    )
    return {
        "selfcheck": table(["Shapes of", "Cases", "First start, s", "Later starts, s"], starts),
        "adapter_load": table(["Saved as", "Until", "SGLang's loader, ms", "Ours, ms", "Ratio"], loads),
    }
