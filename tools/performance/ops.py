"""Every op, as `sglang-xpu bench` times it."""

import itertools
from collections.abc import Iterable

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, fastest_peer, figure, read


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(figure, ordered[:1] + ordered[-1:]))) or "-"


def _line(op: str, rows: list[Row]) -> list[str]:
    def over_sglang(mode: str) -> str:
        return _span(row[mode][peer] / row[mode]["ours"] for row in rows if (peer := fastest_peer(row[mode])))

    largest = max(rows, key=lambda row: row["floor"])
    over_torch = _span(row["graph"]["torch"] / row["graph"]["ours"] for row in rows)
    share = f"{largest['floor'] / largest['graph']['ours']:.0%}"
    return [f"`{op}`", over_sglang("eager"), over_sglang("graph"), over_torch, share]


def blocks() -> dict[str, str]:
    by_op = itertools.groupby(read("ops")["ops"], lambda row: row["op"])
    head = [
        "Op",
        "Than SGLang, eager",
        "Than SGLang, graph",
        "Than torch, graph",
        "Share of the hardware's limit, largest case",
    ]
    return {"ops": table(head, (_line(op, list(rows)) for op, rows in by_op))}
