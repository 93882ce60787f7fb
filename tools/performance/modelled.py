"""Times on Intel's GPUs from the cost model, by `python -m tools.cost.record`. None of them was measured.

docs/contributing/cost-model.md gives the rules, and explains the workloads' names.
"""

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, figure, read

CARDS = "B580", "B70"
# What owners have published for the nearest model. docs/performance.md credits them.
OWNERS = {
    ("Llama-3.1-8B", "B580"): "66.5 for a 7B Qwen in Q4_K_M, with llama.cpp",
    ("Qwen3.5-27B", "B70"): "30.8 and 32.9 for Qwen3.6-27B in int4, with vLLM",
    ("Qwen3.5-35B-A3B", "B70"): "96.8 for Qwen3.6-35B-A3B in int4, with vLLM",
}


def _ratios(rows: list[Row], time: str) -> str:
    ratios = [row[time] / row["limit"] for row in rows]
    return " to ".join(dict.fromkeys(figure(each) for each in (min(ratios), max(ratios))))


def _suites(rows: list[Row]) -> str:
    lines = []
    for suite in dict.fromkeys(row["suite"] for row in rows):
        by_card = [[row for row in rows if (row["suite"], row["card"]) == (suite, card)] for card in CARDS]
        worst = max(by_card[0], key=lambda row: row["likely"] / row["limit"])
        ranges = (_ratios(own, time) for own in by_card for time in ("floor", "likely"))
        lines.append([suite, *ranges, worst["bottleneck"]])
    columns = (f"{card}, {time}" for card in CARDS for time in ("floor", "likely"))
    return table(["Modelled time over the limit", *columns, "Bottleneck of the B580's worst case"], lines)


def _workloads(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        times = (figure(row[time]) for time in ("limit", "floor", "likely"))
        return [f"`{row['workload']}`", row["card"], *times, row["bottleneck"], str(row["launches"])]

    head = ["Workload", "Card", "Limit, µs", "Modelled floor, µs", "Modelled likely, µs", "Bottleneck", "Launches"]
    return table(head, map(line, rows))


def _tokens(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        speeds = (f"{1e6 / row[time]:.0f}" for time in ("likely", "floor", "limit"))
        return [row["model"], row["card"], *speeds, OWNERS.get((row["model"], row["card"]), "")]

    head = ["Tokens a second", "Card", "Modelled, likely", "Modelled, at the floor", "The hardware's limit"]
    return table([*head, "Measured by owners, with other software"], map(line, rows))


def _calibration(rows: list[Row]) -> str:
    def line(row: Row) -> list[str]:
        source = f"[Intel](https://github.com/intel/intel-xpu-backend-for-triton/issues/{row['issue']})"
        times = (figure(row[time]) for time in ("published", "floor", "likely"))
        return [row["title"], source, *times, figure(row["published"] / row["likely"])]

    head = ["Matmul", "Source", "Published, µs", "Modelled floor, µs", "Modelled likely, µs", "Published over likely"]
    return table(head, map(line, rows))


def blocks() -> dict[str, str]:
    results = read("modelled")
    return {
        "modelled_kernels": _suites(results["workloads"]),
        "modelled_tokens": _tokens(results["tokens"]),
        "calibration": _calibration(results["calibration"]),
    }


def details() -> dict[str, str]:
    return {"Modelled times": _workloads(read("modelled")["workloads"])}
