"""Which key of `rank_pattern` or `alpha_pattern` a module takes: as in peft, the first to match the end of its name.

Each key is a regular expression, but tools that write one for every module write plain names. Those are looked up, so
that the time does not grow with keys times modules.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_PLAIN = re.compile(r"(?P<whole>\^?)(?P<name>(?:\w|\\?\.)+)\$?")
_ANY = "\0"  # stands for a dot that is not escaped, which matches any character


class Patterns:
    def __init__(self, keys: Iterable[str]) -> None:
        """Raises `re.error` for a key that is no regular expression."""
        self._keys = list(keys)
        self._plain: dict[tuple[str, bool], int] = {}  # by the name, and whether it must be the module's whole name
        self._gaps: dict[int, set[frozenset[int]]] = defaultdict(set)  # by length: where such names have _ANY
        self._others: list[tuple[int, re.Pattern[str]]] = []
        for number, key in enumerate(self._keys):
            if match := _PLAIN.fullmatch(key):
                name = match["name"].replace(".", _ANY).replace(f"\\{_ANY}", ".")
                self._plain.setdefault((name, bool(match["whole"])), number)
                self._gaps[len(name)].add(frozenset(at for at, letter in enumerate(name) if letter == _ANY))
            else:
                self._others.append((number, re.compile(rf"(.*\.)?({key})")))

    def first(self, name: str) -> str | None:
        matches = [*self._plain_matches(name), *(number for number, key in self._others if key.fullmatch(name))]
        return self._keys[min(matches)] if matches else None

    def _plain_matches(self, name: str) -> Iterator[int]:
        for ending in endings(name):
            for gaps in self._gaps.get(len(ending), ()):
                masked = "".join(_ANY if at in gaps else letter for at, letter in enumerate(ending))
                keys = (masked, False), (masked, ending == name)
                yield from (self._plain[key] for key in keys if key in self._plain)


def endings(name: str) -> list[str]:
    """The name, and what follows each of its dots."""
    return [name, *(name[at + 1 :] for at, letter in enumerate(name) if letter == ".")]
