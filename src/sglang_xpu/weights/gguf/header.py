"""Reads the header of a GGUF file, or of all the parts of a split one, and refuses a damaged header by name.

The `gguf` package's own reader makes a numpy array of every string, which takes over a minute for a large vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from sglang_xpu.weights.refusal import Refusal

MAGIC, VERSIONS = b"GGUF", (2, 3)
# These limits are far above any published model's. They bound the time and memory that a damaged header can take.
MOST_ENTRIES, MOST_ITEMS, LARGEST_HEADER = 1 << 16, 1 << 21, 1 << 27
MOST_DIMENSIONS = 4

# Maps a tensor type's number to its name, the weights in one block, and the bytes of one block.
_TYPES = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
_STRUCT_CODES = {"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q"}
_STRUCT_CODES |= {"INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"}
_SCALARS = {int(GGUFValueType[name]): code for name, code in _STRUCT_CODES.items()}
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """Describes one tensor, and where its bytes lie."""

    type: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    path: Path
    offset: int  # from the start of the file
    nbytes: int


class Header(NamedTuple):
    metadata: dict[str, Any]  # of the first part. An array is a list.
    tensors: dict[str, Entry]  # of all the parts


def is_gguf(path: Path) -> bool:
    """Returns whether this is a file that starts as a GGUF file does, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read(paths: Sequence[Path]) -> Header:
    """Returns the header of the model whose parts are `paths`, in order."""
    parts = [read_part(path) for path in paths]
    metadata, tensors = parts[0].metadata, dict[str, Entry]()
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if count != len(paths):
            raise Refusal(f"{path} is one of {count} parts, but {len(paths)} were found.")
        if number != index:
            raise Refusal(f"{path} should be part {index + 1}, but its split.no, which counts from 0, is {number}.")
        for name in sorted(tensors.keys() & part.tensors.keys()):
            raise Refusal(f"{path} and {tensors[name].path} both hold {name}.")
        tensors |= part.tensors
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise Refusal(f"{paths[0]} says that its parts hold {expected} tensors, but they hold {len(tensors)}.")
    return Header(metadata, tensors)


def read_part(path: Path) -> Header:
    """Returns the header of one file, which may be one part of several."""
    try:
        if not is_gguf(path):
            raise Refusal(f"{path} {'is not a GGUF file' if path.exists() else 'is missing'}.")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.position = path, data, len(MAGIC)
        self.end = min(len(data), LARGEST_HEADER)
        self.items_left = MOST_ITEMS  # shared by all the arrays

    def header(self) -> Header:
        if (version := self._number("I")) not in VERSIONS:
            raise Refusal(f"{self.path} has version {version} of GGUF. Only 2 and 3 are read, in little-endian order.")
        tensor_count, key_count = self._count("tensors", MOST_ENTRIES), self._count("metadata keys", MOST_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata)
            metadata[key] = self._value(key, self._number("I"))
        entries: dict[str, Entry] = {}
        for _ in range(tensor_count):
            name = self._name(entries)
            entries[name] = self._entry(name)
        return Header(metadata, self._placed(entries, metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)))

    def _damaged(self, fault: str) -> Refusal:
        return Refusal(f"the header of {self.path} is damaged: {fault}.")

    def _overrun(self) -> Refusal:
        return Refusal(f"{self.path} ends inside its header, so it is truncated or damaged. Download it again.")

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, self.position = self.position, self.position + count * struct.calcsize(f"<{code}")
        if self.position > self.end:
            raise self._overrun()
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self._number(code)) > most:
            raise self._damaged(f"it claims {count:,} {what}")
        return count

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has half a million strings, so this loop keeps its state in local variables."""
        data, position, end, strings = self.data, self.position, self.end, []
        for _ in range(count):
            start = position + _LENGTH.size
            if start > end or (position := start + _LENGTH.unpack_from(data, position)[0]) > end:
                raise self._overrun()
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def _name(self, earlier: dict[str, Any]) -> str:
        (name,) = self._strings(1)
        if not (0 < len(name) <= 256 and name.isprintable()):
            raise self._damaged(f"it has the name {name[:40]!r}")
        if name in earlier:
            raise self._damaged(f"it has {name} twice")
        return name

    def _value(self, key: str, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        kind, count = self._number("I"), self._count(f"items in {key}", self.items_left)
        self.items_left -= count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise self._damaged(f"{key} has the value type {kind}")
        return list(self._numbers(_SCALARS[kind], count))

    def _entry(self, name: str) -> Entry:
        """Returns an entry whose offset still counts from the end of the header."""
        shape = self._numbers("Q", self._count(f"dimensions for {name}", MOST_DIMENSIONS, "I"))[::-1]
        if (number := self._number("I")) not in _TYPES:
            raise Refusal(f"{name} in {self.path} has the unknown type {number}.")
        kind, block, block_bytes = _TYPES[number]
        if not (shape and all(shape)) or shape[-1] % block:
            raise self._damaged(f"{name} has the shape {list(shape)}, which {kind} cannot have")
        return Entry(kind, shape, self.path, self._number("Q"), math.prod(shape) // block * block_bytes)

    def _placed(self, entries: dict[str, Entry], alignment: Any) -> dict[str, Entry]:
        """Checks that the tensors follow each other and fill the file, which shows most damage to a shape or a type."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"general.alignment is {alignment!r:.40}, which is not a power of 2")

        def aligned(offset: int) -> int:
            return offset + -offset % alignment

        start = end = aligned(self.position)
        placed = {}
        for name, entry in entries.items():
            if start + entry.offset != aligned(end):
                raise self._damaged(f"{name} does not start where the tensor before it ends")
            placed[name] = entry._replace(offset=aligned(end))
            end = aligned(end) + entry.nbytes
        size = len(self.data)
        if entries and size < end:
            raise Refusal(f"{self.path} is truncated: it has {size:,} of its {end:,} bytes. Download it again.")
        if size > aligned(end):
            raise self._damaged(f"its tensors end at byte {end:,}, but the file has {size:,}")
        return placed
