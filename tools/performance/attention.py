"""Attention over the KV cache."""

from sglang_xpu.bench.tables import table
from tools.performance.results import FLASH, Row, beside_peer, figure, measured, read


def _step(row: Row) -> str:
    if row["case"] == "decode":
        return f"Decode, {row['requests']} x {row['cached'] + 1:,} keys"
    kind = "Verify" if row["case"] == "verify" else "Prefill"
    return f"{kind}, {row['requests']} x {row['new']:,}" + (f" on {row['cached']:,}" if row["cached"] else "")


def _line(row: Row) -> list[str]:
    ours, (*both, gain) = row["graph"]["ours"], beside_peer(row, "graph")
    times = *both, measured(row, "graph", FLASH), gain, figure(ours / row["graph"][FLASH])
    return [_step(row), str(row["head_size"]), *times, f"{row['floor'] / ours:.0%}"]


def blocks() -> dict[str, str]:
    rows = read("attention")["rows"]
    head = ["Step", "Head", "Ours, µs", "SGLang, µs", "Flash, µs", "Times faster than SGLang", "Our time over flash's"]
    ours, theirs, _ = beside_peer(rows[0], "eager")
    cpu = (
        f"Without a graph the CPU sets the time of the first row: {ours} µs for our two launches, "
        f"and {theirs} µs for SGLang's two."
    )
    return {"paged_attention": table([*head, "Share of the hardware's limit"], map(_line, rows)), "paged_eager": cpu}
