"""How far repeated timings lie apart: half of their range, as a share of their median."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any


def of(samples: Sequence[float]) -> float:
    return (max(samples) - min(samples)) / abs(2 * statistics.median(samples))


def medians(samples: Mapping[str, Sequence[float]], unit: float = 1.0) -> dict[str, Any]:
    """Each name's median, times `unit`. Their spreads are under "spread"."""
    found = {name: statistics.median(each) * unit for name, each in samples.items()}
    return found | {"spread": {name: of(each) for name, each in samples.items()}}


def shown(share: float) -> str:
    """To follow a figure."""
    return f" ±{share:.{int(share < 0.0095)}%}"
