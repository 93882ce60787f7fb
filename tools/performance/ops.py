"""Every op, as `sglang-xpu bench` times it."""

import itertools
from collections.abc import Iterable

from sglang_xpu.bench import spread
from sglang_xpu.bench.tables import table
from tools.performance.results import Row, fastest_peer, figure, read


def _gain(row: Row, mode: str, rival: str) -> tuple[float, float]:
    """How many times faster we are, and the two spreads added up."""
    return row[mode][rival] / row[mode]["ours"], row["spread"][mode][rival] + row["spread"][mode]["ours"]


def _span(gains: Iterable[tuple[float, float]]) -> str:
    ordered = sorted(gains)
    ends = dict.fromkeys(ordered[:1] + ordered[-1:])
    return " to ".join(figure(gain) + spread.shown(share) for gain, share in ends) or "-"


def _line(op: str, rows: list[Row]) -> list[str]:
    def over_sglang(mode: str) -> str:
        return _span(_gain(row, mode, peer) for row in rows if (peer := fastest_peer(row[mode])))

    largest = max(rows, key=lambda row: row["floor"])
    over_torch = _span(_gain(row, "graph", "torch") for row in rows)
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
