"""Products with quantised weights, and the experts."""

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, figure, measured, read, summed

MARLIN, TRITON = "sglang marlin", "sglang triton"
NAMES = {"int4/128": "int4", "fp8": "fp8 by channel", "fp8/128": "fp8 in blocks", "int8": "int8", "plain": "16 bits"}


def _line(row: Row, size: int, *peers: str) -> list[str]:
    times = row["graph"]
    cells = [NAMES[row["case"]], f"{size:,}", measured(row, "graph", "ours")]
    for peer in peers:
        cells += [measured(row, "graph", peer), figure(times["ours"] / times[peer])] if peer in times else ["", ""]
    return [*cells, f"{row['floor'] / times['ours']:.0%}"]


def _products() -> str:
    lines = (_line(row, row["rows"], MARLIN, "16 bits") for row in summed(read("quant")["rows"], "case", "rows"))
    peers = "Marlin, µs", "Our time over Marlin's", "16 bits, µs", "Our time over 16 bits'"
    return table(["Format", "Rows", "Ours, µs", *peers, "Share of the hardware's limit"], lines)


def blocks() -> dict[str, str]:
    peers = "SGLang, µs", "Our time over SGLang's", "Marlin, µs", "Our time over Marlin's"
    head = ["Format", "Tokens", "Ours, µs", *peers, "Share of the hardware's limit"]
    lines = (_line(row, row["tokens"], TRITON, MARLIN) for row in read("experts")["rows"])
    return {"quant": _products(), "experts": table(head, lines)}
