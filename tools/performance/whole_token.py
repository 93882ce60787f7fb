"""A whole token, for one request."""

from sglang_xpu.bench.tables import table
from tools.performance.results import Row, figure, read

# What is compared: its name, the context, our mode and the peer's.
LINES = (
    ("No flags", 1024, "default", "default"),
    ("No flags, and the peer in graphs", 1024, "default", "graph"),
    ("No flags, and the peer in graphs", 32768, "default", "graph"),
    ("Graphs off", 1024, "eager", "default"),
    ("`--quantization int4`, and the peer in 16 bits in graphs", 1024, "int4", "graph"),
)


def _rows() -> dict[tuple[str, str, int], Row]:
    return {(row["who"], row["mode"], row["context"]): row for row in read("whole_token")["rows"]}


def _spread(row: Row) -> str:
    return f"{figure(row['token_ms'])} ({figure(row['least_ms'])} to {figure(row['most_ms'])})"


def headline() -> str:
    rows = _rows()
    shown = ("16 bits", "default", 1024), ("16 bits", "default", 32768), ("int4", "int4", 1024)
    lines = [[name, f"{n:,}", f"{1e3 / rows['ours', mode, n]['token_ms']:.0f}"] for name, mode, n in shown]
    return table(["Weights", "Tokens of context", "Tokens a second"], lines)


def blocks() -> dict[str, str]:
    rows, lines = _rows(), []
    for name, context, mode, peer_mode in LINES:
        ours, peer = rows["ours", mode, context], rows["peer", peer_mode, context]
        lines.append([name, f"{context:,}", _spread(ours), _spread(peer), figure(peer["token_ms"] / ours["token_ms"])])
    gain = rows["ours", "default", 1024]["token_ms"] / rows["ours", "int4", 1024]["token_ms"]
    text = table(["Launch", "Context", "Ours, ms", "The peer, ms", "Times faster"], lines)
    return {"whole_token": f"{text}\n\nIn int4, a token is {figure(gain)} times as fast as our own in 16 bits."}
