"""The committed results, and how their numbers are written."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[2] / "benchmarks/results"

FLASH = "sglang torch flash, unpaged"

Row = dict[str, Any]


def read(benchmark: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{benchmark}.json").read_bytes())


def figure(value: float) -> str:
    """Three digits, or all that come before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _is_sglang_s(name: str) -> bool:
    """`bench` labels every peer so, and one of them is torch's."""
    return name.startswith("sglang") and name != FLASH


def fastest_peer(times: dict[str, float]) -> float | None:
    return min((time for name, time in times.items() if _is_sglang_s(name)), default=None)
