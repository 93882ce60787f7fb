"""Records which of a file's tensors holds each weight of the model, and checks its shape from the header alone."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from sglang_xpu.weights.gguf.header import Entry
from sglang_xpu.weights.refusal import Refusal

# Takes a tensor whose first dimension is in the file's order, and returns it in transformers' order.
Reorder = Callable[[Tensor], Tensor]


class Piece(NamedTuple):
    """One weight as transformers has it, and the way back to it from what the converter wrote."""

    name: str  # in transformers. For stacked experts, "{}" stands for the expert's number.
    shape: tuple[int, ...]  # of one expert, if they are stacked
    rows: Reorder | None = None
    columns: Reorder | None = None
    run: int = 0  # the number of adjacent columns that `columns` moves together
    undo: Callable[[Tensor], Tensor] | None = None  # reverses a change to the values, in float32
    copied_to: str = ""  # another weight that SGLang fills from this one, and that must therefore have its type
    decoded: bool = False  # whether it reaches the model as floats even if it is quantised


class Place(NamedTuple):
    """Where a piece lies in the file."""

    name: str  # of the file's tensor
    entry: Entry
    experts: int  # 0 unless the tensor stacks experts
    first_row: int  # above 0 if the tensor concatenates several pieces
    total_rows: int  # of one expert, over all those pieces
    second_frame: Entry | None = None  # the other half of a video's patch embedding


class Catalogue:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self.pieces: list[tuple[Piece, Place]] = []
        self._claimed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def unclaimed(self) -> list[str]:
        return [name for name in self.entries if name not in self._claimed]

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise Refusal(f"the tensor {name} is missing.")
        return self.entries[name]

    def claim(self, name: str, shape: tuple[int, ...]) -> Entry:
        """Returns the entry of a tensor that must have this shape. The converter drops dimensions of size 1."""
        entry = self.entry(name)
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise Refusal(f"{name} has the shape {list(entry.shape)}, but the metadata calls for {list(shape)}.")
        self._claimed.add(name)
        return entry

    def add(self, name: str, *pieces: Piece, experts: int = 0) -> None:
        """Records that the tensor `name` holds the rows of these pieces, one piece after another."""
        total, first = sum(piece.shape[0] for piece in pieces), 0
        entry = self.claim(name, (experts or 1, total, *pieces[0].shape[1:])[0 if experts else 1 :])
        for piece in pieces:
            self.pieces.append((piece, Place(name, entry, experts, first, total)))
            first += piece.shape[0]

    def add_group(self, merged: str, pieces: Mapping[str, Piece], experts: int = 0) -> None:
        """Records pieces that a file holds either in tensors of their own, or concatenated in the tensor `merged`."""
        if merged in self:
            self.add(merged, *pieces.values(), experts=experts)
            return
        for name, piece in pieces.items():
            self.add(name, piece, experts=experts)

    def add_frames(self, first: str, second: str, piece: Piece) -> None:
        """Records a 3D convolution that the file holds as two 2D ones. `piece` has the shape of one of those."""
        entries = self.claim(first, piece.shape), self.claim(second, piece.shape)
        if entries[0].type != entries[1].type:
            raise Refusal(f"{first} and {second} make one tensor, but differ in type.")
        self.pieces.append((piece, Place(first, entries[0], 0, 0, piece.shape[0], entries[1])))
