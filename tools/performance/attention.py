"""Attention over the KV cache."""

from sglang_xpu.bench.tables import table
from tools.performance.results import FLASH, Row, fastest_peer, figure, read


def _step(row: Row) -> str:
    if row["case"] == "decode":
        return f"Decode, {row['requests']} x {row['cached'] + 1:,} keys"
    kind = "Verify" if row["case"] == "verify" else "Prefill"
    return f"{kind}, {row['requests']} x {row['new']:,}" + (f" on {row['cached']:,}" if row["cached"] else "")


def _line(row: Row) -> list[str]:
    ours, theirs, flash = row["graph"]["ours"], fastest_peer(row["graph"]), row["graph"][FLASH]
    times = map(figure, (ours, theirs, flash, theirs / ours, ours / flash))
    return [_step(row), str(row["head_size"]), *times, f"{row['floor'] / ours:.0%}"]


def blocks() -> dict[str, str]:
    rows = read("attention")["rows"]
    head = ["Step", "Head", "Ours, µs", "SGLang, µs", "Flash, µs", "Times faster than SGLang", "Our time over flash's"]
    eager = rows[0]["eager"]
    cpu = (
        f"Without a graph the CPU sets the time of the first row: {figure(eager['ours'])} µs for our two launches, "
        f"and {figure(fastest_peer(eager))} µs for SGLang's two."
    )
    return {"paged_attention": table([*head, "Share of the hardware's limit"], map(_line, rows)), "paged_eager": cpu}
