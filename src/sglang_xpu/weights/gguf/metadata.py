"""Reads the metadata under one prefix, such as "llama", and checks the type and range of each value."""

import math
from collections.abc import Mapping
from typing import Any

import numpy

from sglang_xpu.weights.refusal import Refusal

LARGEST_SIZE = 1 << 28  # far above any published model's context length, which is its largest size


class Metadata:
    """Each method takes a key without the prefix. A key is required unless the caller gives a default."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self.values, self.prefix = values, prefix
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return f"{self.prefix}.{key}" in self.values

    def unread(self) -> list[str]:
        """Returns the keys under the prefix that nobody has asked for."""
        own = (key.removeprefix(f"{self.prefix}.") for key in self.values if key.startswith(f"{self.prefix}."))
        return [key for key in own if key not in self._asked]

    def _get(self, key: str, default: Any) -> Any:
        self._asked.add(key)
        if key in self:
            return self.values[f"{self.prefix}.{key}"]
        if default is None:
            raise Refusal(f"its metadata has no {self.prefix}.{key}.")
        for other in self.values:  # a default must not stand in for a key whose prefix is damaged
            if len(other) == len(f"{self.prefix}.{key}") and other.endswith(key):
                raise Refusal(f"its metadata has {other} in place of {self.prefix}.{key}.")
        return default

    def wrong(self, key: str, wanted: str) -> Refusal:
        name = f"{self.prefix}.{key}"
        return Refusal(f"{name} in its metadata is {self.values.get(name)!r:.60}, but must be {wanted}.")

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if key in self and not (type(value) is int and least <= value <= LARGEST_SIZE):
            raise self.wrong(key, f"an integer from {least} to {LARGEST_SIZE:,}")
        return value

    def sizes(self, key: str, count: int) -> list[int]:
        """Returns `count` integers or booleans. The file may give one value for all."""
        value = self._get(key, None)
        values = value if isinstance(value, list) else [value] * count
        if len(values) != count or not all(isinstance(each, int) and 0 <= each <= LARGEST_SIZE for each in values):
            raise self.wrong(key, f"{count} integers from 0 to {LARGEST_SIZE:,}")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        """Returns the shortest decimal that rounds to the stored float32, which is what the converter was given."""
        value = self._get(key, default)
        if key not in self:
            return value
        if type(value) not in (int, float) or not (math.isfinite(value) and 0 <= value < 1e30):
            raise self.wrong(key, "a finite number that is not negative")
        return float(str(numpy.float32(value)))

    def numbers(self, key: str, count: int) -> list[float]:
        """Returns `count` positive numbers."""
        values = self._get(key, None)
        is_list = isinstance(values, list) and len(values) == count
        if not (is_list and all(type(each) is float and 0 < each < math.inf for each in values)):
            raise self.wrong(key, f"{count} positive numbers")
        return values

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)) and key in self:
            raise self.wrong(key, "above 0")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self.wrong(key, "a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self._get(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def expect(self, key: str, value: Any) -> None:
        """Refuses a key that is present with any other value."""
        if self._get(key, value) != value:
            raise self.wrong(key, f"{value!r} to be served")
