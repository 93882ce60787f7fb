"""The committed results, and how their numbers are written."""

import collections
import functools
import json
import operator
from pathlib import Path
from typing import Any

from sglang_xpu.bench import spread

FOLDER = Path(__file__).parents[2] / "benchmarks/results"

FLASH = "sglang torch flash, unpaged"

Row = dict[str, Any]


def read(benchmark: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{benchmark}.json").read_bytes())


def figure(value: float) -> str:
    """Three digits, or all that come before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def measured(row: Row, *keys: str) -> str:
    """The figure under these keys, with its spread."""
    value, share = (functools.reduce(operator.getitem, keys, each) for each in (row, row["spread"]))
    return figure(value) + spread.shown(share)


def summed(rows: list[Row], *keys: str) -> list[Row]:
    """One row for all those that agree in these keys."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return [_sum(group) for group in groups.values()]


def _sum(rows: list[Row]) -> Row:
    """Rows of `bench`, as if they ran one after another. The ranges add up as the times do."""
    found = rows[0] | {"floor": sum(row["floor"] for row in rows), "spread": {}}
    for mode, spreads in rows[0]["spread"].items():
        times = found[mode] = {name: sum(row[mode][name] for row in rows) for name in spreads}
        ranges = {name: sum(row[mode][name] * row["spread"][mode][name] for row in rows) for name in times}
        found["spread"][mode] = {name: ranges[name] / times[name] for name in times}
    return found


def _is_sglang_s(name: str) -> bool:
    """`bench` labels every peer so, and one of them is torch's."""
    return name.startswith("sglang") and name != FLASH


def fastest_peer(times: dict[str, float]) -> str | None:
    return min(filter(_is_sglang_s, times), key=times.get, default=None)


def beside_peer(row: Row, mode: str) -> list[str]:
    """Our time, that of SGLang's fastest kernel, and how many times faster we are."""
    peer = fastest_peer(times := row[mode])
    return [measured(row, mode, "ours"), measured(row, mode, peer), figure(times[peer] / times["ours"])]
