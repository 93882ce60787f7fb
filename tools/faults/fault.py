"""Defines a fault: one text replacement in the source of an op or a codec, which makes a kernel wrong."""

import ast
import shutil
from dataclasses import dataclass
from pathlib import Path

import sglang_xpu

PACKAGE = Path(sglang_xpu.__file__).parent
OPS = PACKAGE / "ops"


class BadFault(Exception):
    """The fault is badly written: its text does not match the source, or its test case fails without it too."""


@dataclass(frozen=True)
class Fault:
    file: str  # the path, relative to ops/ unless it starts with weights/
    description: str
    old: str  # the text to replace, which must occur exactly once in the file
    new: str
    layers: tuple[str, ...]  # the keys of `layers.LAYERS` whose results the fault makes wrong

    def __str__(self) -> str:
        return f"{self.file}: {self.description}"

    @property
    def path(self) -> str:
        """The file's path within the package."""
        return self.file if self.file.startswith("weights/") else f"ops/{self.file}"

    def function(self) -> str:
        """Returns the name of the function that the fault changes."""
        source = (PACKAGE / self.path).read_text()
        if (count := source.count(self.old)) != 1:
            raise BadFault(f"{self}: `{self.old}` occurs {count} times. Change the fault to suit the kernel.")
        line = source[: source.index(self.old)].count("\n") + 1
        return next(node.name for node in ast.parse(source).body if node.lineno <= line <= node.end_lineno)

    def plant(self, folder: Path) -> None:
        """Writes a copy of the subpackage that has the fault, with the fault in it, into `folder`."""
        self.function()
        subpackage, target = self.path.partition("/")[0], folder / self.path
        shutil.copytree(PACKAGE / subpackage, folder / subpackage, dirs_exist_ok=True)
        target.write_text(target.read_text().replace(self.old, self.new))


def in_file(file: str, *rows: tuple[str, ...]) -> list[Fault]:
    """Returns the faults of one file. Each row is (description, old text, new text, *layers)."""
    return [Fault(file, description, old, new, tuple(layers)) for description, old, new, *layers in rows]
