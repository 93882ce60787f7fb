"""The committed results, and how their numbers are written."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[2] / "benchmarks/results"

Row = dict[str, Any]


def read(benchmark: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{benchmark}.json").read_bytes())


def figure(value: float) -> str:
    """Three digits, or all that come before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def fastest_peer(times: dict[str, float]) -> float | None:
    return min((time for name, time in times.items() if name.startswith("sglang")), default=None)
