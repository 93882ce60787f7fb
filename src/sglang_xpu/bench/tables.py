"""Formats measurements as Markdown tables, which read well in a terminal and in a bug report."""

from collections.abc import Iterable, Sequence
from typing import Any

from sglang_xpu.bench import spread

NO_LORA = "none"  # the backend's name in a row without LoRA
OURS, TORCH = "ours", "torch"  # names of implementations. Any other in a row is one of SGLang's kernels.
MODELLED_NOTE = (
    "The modelled times were not measured. They go from our cost model's floor to its likely time, and leave out "
    "launching, so compare them with the times from --graphs."
)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(head), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def kernels(rows: Sequence[dict[str, Any]]) -> str:
    """Formats the ops' times. The SGLang column has the fastest of SGLang's kernels. Failures are listed below."""

    def cell(row: dict[str, Any], names: Sequence[str]) -> str:
        modes = ([row[mode][name] for name in names if name in row[mode]] for mode in ("eager", "graph"))
        return " / ".join(f"{min(times):.1f}" for times in modes if times)

    def line(row: dict[str, Any]) -> list[str]:
        peers = [name for name in row["eager"] if name not in (OURS, TORCH)]
        fastest = min(peers, key=row["eager"].get, default="")
        times = (cell(row, names) for names in ([OURS], [TORCH], peers))
        return [row["op"], row["case"], *times, fastest.removeprefix("sglang "), f"{row['floor']:.1f}"]

    failures = [f"\n{r['op']} [{r['case']}] failed in {who}: {why}" for r in rows for who, why in r["failed"].items()]
    head = ["op", "case", "ours", "torch", "SGLang", "SGLang's fastest eager kernel", "hardware's limit"]
    lines, notes = list(map(line, rows)), []
    if any(row.get("modelled") for row in rows):
        head.insert(3, "ours, modelled")
        for cells, row in zip(lines, rows, strict=True):
            cells.insert(3, "{floor:.1f} to {likely:.1f}".format(**row["modelled"]) if row.get("modelled") else "")
        notes.append(f"\n{MODELLED_NOTE}")
    return "\n".join([table(head, lines), *notes, *failures])


def costs(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rows with LoRA, with the times of the same mode and workload without LoRA subtracted."""
    base = {(row["mode"], row["workload"]): row for row in rows if row["backend"] == NO_LORA}
    return [
        row | {time: row[time] - base[row["mode"], row["workload"]][time] for time in ("prefill_ms", "token_ms")}
        for row in rows
        if row["backend"] != NO_LORA
    ]


def serving(rows: Sequence[dict[str, Any]]) -> str:
    """Formats the rows of `serving.measure`. In brackets is the time that LoRA adds."""
    cost = {(row["backend"], row["mode"], row["workload"]): row for row in costs(rows)}

    def cell(row: dict[str, Any], time: str, digits: int) -> str:
        extra = cost.get((row["backend"], row["mode"], row["workload"]))
        own = f"{row[time]:.{digits}f}{spread.shown(row['spread'][time])}"
        return own + (f" ({extra[time]:+.{digits}f})" if extra else "")

    ordered = sorted(rows, key=lambda row: (row["mode"], row["workload"], row["backend"] != NO_LORA, row["token_ms"]))
    lines = (
        [r["mode"], r["workload"], r["backend"], cell(r, "token_ms", 2), cell(r, "prefill_ms", 1)] for r in ordered
    )
    return table(["decode", "workload", "LoRA backend", "ms a token (cost)", "prefill ms (cost)"], lines)


def kernel_ms(row: dict[str, Any]) -> float:
    return sum(microseconds for _, microseconds in row["kernels"].values()) / 1e3


def tokens(rows: Sequence[dict[str, Any]]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        return [
            row["setup"],
            *(f"{row[name]:,}" for name in ("adapters", "requests", "context")),
            f"{row['requests'] * 1e3 / row['token_ms']:,.0f}",
            f"{row['token_ms']:.2f} ({row['least_ms']:.2f} to {row['most_ms']:.2f})",
            f"{kernel_ms(row):.2f}" if row["kernels"] else "",
            f"{row['first_token_ms']:,.0f}",
            f"{row['launches_a_layer']:g}" if row["launches_a_layer"] else "",
            f"{row['floor_ms'] / row['token_ms']:.0%}",
        ]

    head = ["model", "adapters", "requests", "context", "tokens a second", "ms a step", "ms in kernels"]
    return table([*head, "first token, ms", "launches a layer", "share of the limit"], map(line, rows))
