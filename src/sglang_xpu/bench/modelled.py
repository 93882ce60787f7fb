"""Looks up the times that the cost model gives our kernels, so that `bench` can show them beside the measured ones.

They were calculated from the kernels' machine code, for the built-in tiles. docs/contributing/cost-model.md says how.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any

from sglang_xpu import device
from sglang_xpu.ops.core import tiles

FILE = Path(__file__).with_name("modelled.json")


def times(op: str, case: str) -> dict[str, float]:
    """Returns the "floor" and the "likely" time in microseconds, or nothing for a call that was not modelled."""
    card = _card(device.current())
    if card is None or any(tiles.adopted().values()):
        return {}
    for row in _figures()["cases"]:
        if (row["op"], row["case"]) == (op, case):
            floor, likely = row["times"][card]
            return {"floor": floor, "likely": likely}
    return {}


def _card(gpu: device.Device) -> str | None:
    """Returns the modelled card that this GPU is. A B60 has a B580's cores but a slower clock, so the name counts."""
    words = re.findall(r"\w+", gpu.name)
    for card in _figures()["cards"]:
        if gpu.family == "bmg" and card["name"] in words and card["cores"] == gpu.cores:
            return str(card["name"])
    return None


@functools.cache
def _figures() -> Any:
    return json.loads(FILE.read_bytes())
