"""Finds a miscompile in IGC's last intermediate language, vISA, in which each variable still has its size."""

import re

_DECLARATION = re.compile(
    r"^\.decl (\w+) v_type=G type=(\w+) num_elts=(\d+)(?:.* alias=<(%?\w+), (\d+)>)?", re.MULTILINE
)
_OPERAND = re.compile(r"\b(\w+)\((\d+),(\d+)\)<")
_BYTES = {"b": 1, "ub": 1, "w": 2, "uw": 2, "hf": 2, "bf": 2, "d": 4, "ud": 4, "f": 4, "q": 8, "uq": 8, "df": 8}


def first_overrun(text: str, register_bytes: int) -> str | None:
    """Returns the first instruction with an operand that starts past the end of its variable, if there is one."""
    item_bytes: dict[str, int] = {}
    room: dict[str, int] = {}  # The bytes from a variable's start to the end of the storage that it is a view of.
    for name, kind, count, viewed, offset in _DECLARATION.findall(text):
        item_bytes[name] = _BYTES[kind]
        if not viewed:
            room[name] = int(count) * _BYTES[kind]
        elif viewed in room:  # The others are views of the hardware's own registers.
            room[name] = room[viewed] - int(offset)
    for line in text.splitlines():
        for name, row, column in _OPERAND.findall(line):
            if name in room and int(row) * register_bytes + int(column) * item_bytes[name] >= room[name]:
                return line.partition("//")[0].strip()
    return None
