"""Products with quantised weights, and the experts."""

import collections

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, figure, read

MARLIN, TRITON = "sglang marlin", "sglang triton"
NAMES = {"int4/128": "int4", "fp8": "fp8 by channel", "fp8/128": "fp8 in blocks", "int8": "int8", "plain": "16 bits"}


def _beside(ours: float, theirs: float | None) -> list[str]:
    return [figure(theirs), figure(ours / theirs)] if theirs else ["", ""]


def _products() -> str:
    sums: dict[tuple[str, int], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in read("quant")["rows"]:
        sums[row["case"], row["rows"]].update(row["graph"] | {"floor": row["floor"]})
    lines = [
        [
            *(NAMES[form], f"{rows:,}", figure(ours := times["ours"])),
            *_beside(ours, times[MARLIN]),
            *_beside(ours, times["16 bits"]),
            f"{times['floor'] / ours:.0%}",
        ]
        for (form, rows), times in sums.items()
    ]
    peers = "Marlin, µs", "Our time over Marlin's", "16 bits, µs", "Our time over 16 bits'"
    return table(["Format", "Rows", "Ours, µs", *peers, "Share of the hardware's limit"], lines)


def _experts(row: Row) -> list[str]:
    ours, times = row["graph"]["ours"], row["graph"]
    peers = *_beside(ours, times[TRITON]), *_beside(ours, times.get(MARLIN))
    return [NAMES[row["case"]], f"{row['tokens']:,}", figure(ours), *peers, f"{row['floor'] / ours:.0%}"]


def blocks() -> dict[str, str]:
    peers = "SGLang, µs", "Our time over SGLang's", "Marlin, µs", "Our time over Marlin's"
    head = ["Format", "Tokens", "Ours, µs", *peers, "Share of the hardware's limit"]
    return {"quant": _products(), "experts": table(head, map(_experts, read("experts")["rows"]))}
