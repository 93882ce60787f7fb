"""Starting a server, and loading an adapter."""

from sglang_xpu.bench.tables import table
from tools.performance.results import figure, measured, read


def blocks() -> dict[str, str]:
    starts = (
        [row["model"], str(row["cases"]), measured(row, "first_seconds"), measured(row, "later_seconds")]
        for row in read("selfcheck")["rows"]
    )
    loads = (
        [row["saved_as"], row["until"], measured(row, "sglang_ms"), measured(row, "ours_ms"), figure(row["ratio"])]
        for row in read("adapter_load")["rows"]
    )
    return {
        "selfcheck": table(["Shapes of", "Cases", "First start, s", "Later starts, s"], starts),
        "adapter_load": table(["Saved as", "Until", "SGLang's loader, ms", "Ours, ms", "Ratio"], loads),
    }
