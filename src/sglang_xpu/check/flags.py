"""A server's flags as they were typed. SGLang is the one to read them; here they are only picked out by name."""

from collections.abc import Sequence


class Flags:
    def __init__(self, words: Sequence[str]) -> None:
        self.groups: list[list[str]] = []  # each flag, with its values
        for word in words:
            if word.startswith("--") or not self.groups:
                self.groups.append(word.split("=", 1))
            else:
                self.groups[-1].append(word)

    def _named(self, starts: tuple[str, ...], wanted: bool) -> list[str]:
        return [word for group in self.groups if group[0][2:].startswith(starts) == wanted for word in group]

    def only(self, *starts: str) -> list[str]:
        """The flags whose names begin in one of these ways."""
        return self._named(starts, True)

    def without(self, *starts: str) -> list[str]:
        return self._named(starts, False)

    def has(self, start: str) -> bool:
        return bool(self.only(start))

    def value(self, start: str) -> str | None:
        return self.only(start)[-1] if self.has(start) else None
