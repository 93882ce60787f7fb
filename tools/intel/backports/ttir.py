"""Reads Triton's IR from its text, with the definition and the uses of each value. 3.3 has no API to rewrite it."""

import re
from dataclasses import dataclass, field

_VALUE = r"%[\w$.-]+"
_LINE = re.compile(rf'( *)(?:({_VALUE})(?::\d+)?(?:, {_VALUE})* = )?"?([\w.]*)(.*)')
_PARAMETER = re.compile(rf"({_VALUE})(?: = |: )")


@dataclass(eq=False)
class Operation:
    """One line of the IR, or a parameter of a function, loop or block, whose `name` is "parameter"."""

    name: str
    result: str | None
    text: str
    parent: "Operation | None"
    indent: int = 0
    operands: list["Operation"] = field(default_factory=list)
    users: list["Operation"] = field(default_factory=list)  # with one entry for each use

    def is_within(self, name: str) -> bool:
        return self.parent is not None and (self.parent.name == name or self.parent.is_within(name))


def parse(text: str) -> list[Operation]:
    """Returns an operation for each line."""
    operations: list[Operation] = []
    enclosing: list[Operation] = []
    defined: dict[str, Operation] = {}  # Regions reuse names, and a use means the latest definition.
    for line in text.splitlines():
        indent, result, name, rest = _LINE.fullmatch(line).groups()
        while name and enclosing and enclosing[-1].indent >= len(indent):
            enclosing.pop()
        operation = Operation(name, result, line, enclosing[-1] if enclosing else None, len(indent))
        parameters = _PARAMETER.findall(rest)
        for value in re.findall(_VALUE, rest):
            if value not in parameters and value in defined:
                operation.operands.append(defined[value])
                defined[value].users.append(operation)
        defined |= {value: Operation("parameter", value, "", operation) for value in parameters}
        if result:
            defined |= dict.fromkeys(re.findall(_VALUE, line.partition(" = ")[0]), operation)
        if name:
            enclosing.append(operation)
        operations.append(operation)
    return operations


def is_divisible(value: Operation, divisor: int) -> bool:
    """Returns whether the later versions can prove that an integer is a multiple of `divisor`, by their own rules."""
    if divisor == 1:
        return True
    if value.name == "arith.constant":
        return int(re.search(r"constant (-?\d+)", value.text)[1]) % divisor == 0
    if value.name == "parameter":
        owner = value.parent
        if owner.name == "tt.func":
            stated = re.search(rf"{value.result}: \w+ {{tt.divisibility = (\d+)", owner.text)
            return bool(stated) and int(stated[1]) % divisor == 0
        if f"scf.for {value.result} = " in owner.text and not owner.is_within("scf.for"):
            first, _, step = owner.operands[:3]
            return is_divisible(first, divisor) and is_divisible(step, divisor)
    if value.name == "arith.muli":
        return any(is_divisible(operand, divisor) for operand in value.operands)
    if value.name in ("arith.extsi", "arith.trunci", "arith.addi"):
        return all(is_divisible(operand, divisor) for operand in value.operands)
    return False
