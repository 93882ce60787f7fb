"""Measurements as Markdown tables, which read well in a terminal and in a bug report."""

from collections.abc import Iterable, Sequence
from typing import Any

NO_LORA = "none"  # in place of a back end


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(head), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def kernels(rows: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["eager"]))

    def cell(row: dict[str, Any], name: str) -> str:
        return " / ".join(f"{row[mode][name]:.1f}" for mode in ("eager", "graph") if name in row[mode])

    lines = ([row["op"], row["case"], *(cell(row, name) for name in names), f"{row['floor']:.1f}"] for row in rows)
    return table(["op", "case", *names, "floor"], lines)


def costs(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows with LoRA, less the row without it for the same mode and workload."""
    base = {(row["mode"], row["workload"]): row for row in rows if row["backend"] == NO_LORA}
    return [
        row | {time: row[time] - base[row["mode"], row["workload"]][time] for time in ("prefill_ms", "token_ms")}
        for row in rows
        if row["backend"] != NO_LORA
    ]


def serving(rows: Sequence[dict[str, Any]]) -> str:
    cost = {(row["backend"], row["mode"], row["workload"]): row for row in costs(rows)}

    def cell(row: dict[str, Any], time: str, digits: int) -> str:
        extra = cost.get((row["backend"], row["mode"], row["workload"]))
        return f"{row[time]:.{digits}f}" + (f" ({extra[time]:+.{digits}f})" if extra else "")

    ordered = sorted(rows, key=lambda row: (row["mode"], row["workload"], row["backend"] != NO_LORA, row["token_ms"]))
    lines = (
        [r["mode"], r["workload"], r["backend"], cell(r, "token_ms", 2), cell(r, "prefill_ms", 1)] for r in ordered
    )
    return table(["decode", "workload", "LoRA back end", "ms a token (cost)", "prefill ms (cost)"], lines)
