"""Streams a GGUF file's weights under their names in transformers, with the converter's changes undone.

The files are memory-mapped. A quantised weight becomes a `Matrix`, whose blocks go to the device a few rows at a time.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Parts
from sglang_xpu.weights.gguf import blocks
from sglang_xpu.weights.gguf.catalogue import Catalogue, Piece, Place
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.refusal import Refusal

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SUPER_BLOCK, SMALLEST_BLOCK = 256, 32  # in weights


def run_of(piece: Piece) -> int:
    """Returns the most columns that may share a scale on the device. Reordering the columns splits super-blocks."""
    return math.gcd(piece.run, SUPER_BLOCK)


def require_readable(piece: Piece, place: Place) -> None:
    """Refuses a type that we do not read, and a quantised tensor whose piece can only be recovered from floats."""
    if (kind := place.entry.type) in FLOATS:
        return
    if kind not in blocks.TYPES:
        raise Refusal(f"{place.name} has the type {kind}. These are served: {', '.join([*FLOATS, *blocks.TYPES])}.")
    is_matrix = len(piece.shape) == 2 and piece.shape[1] == place.entry.shape[-1] and piece.name.endswith(".weight")
    if piece.undo or not is_matrix or run_of(piece) < SMALLEST_BLOCK:
        raise Refusal(f"{place.name} has the type {kind}, but must be one of {', '.join(FLOATS)} in this model.")


def table(catalogue: Catalogue, name: str, length: int) -> Tensor:
    """Returns a vector that describes the model and is not one of its weights."""
    entry = catalogue.claim(name, (length,))
    if entry.type != "F32":
        raise Refusal(f"{name} has the type {entry.type}, but must be F32.")
    with entry.path.open("rb") as file:
        file.seek(entry.offset)
        values = torch.frombuffer(bytearray(file.read(entry.nbytes)), dtype=torch.float32)
    if not (values.isfinite() & (values > 0)).all():
        raise Refusal(f"{name} holds a value that is not a positive number.")
    return values


def stream(pieces: Iterable[tuple[Piece, Place]]) -> Iterator[tuple[str, Tensor | Matrix]]:
    """Yields each weight in the order of the files, so that the disk is read from start to end."""
    mapped = functools.cache(_mapped)
    for piece, place in sorted(pieces, key=lambda pair: (pair[1].entry.path, pair[1].entry.offset)):
        for expert in range(place.experts or 1):
            name, raw = piece.name.format(expert), _rows(mapped(place.entry.path), piece, place, expert)
            if place.second_frame:
                second = _rows(mapped(place.entry.path), piece, place._replace(entry=place.second_frame), expert)
                yield name, torch.stack([_floats(piece, place, raw), _floats(piece, place, second)], 2)
            elif place.entry.type in FLOATS:
                yield name, _floats(piece, place, raw)
            else:
                matrix = _matrix(name, piece, place.entry.type, raw)
                yield name, matrix.values(torch.float32) if piece.decoded else matrix


def _rows(file: torch.UntypedStorage, piece: Piece, place: Place, expert: int) -> Tensor:
    """Returns a piece's bytes, as [rows, bytes]. They get a storage of their own, by which the audit knows them."""
    rows, row_bytes = piece.shape[0], place.entry.nbytes // ((place.experts or 1) * place.total_rows)
    start = place.entry.offset + (expert * place.total_rows + place.first_row) * row_bytes
    storage = file[start : start + rows * row_bytes]
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).view(rows, row_bytes)


def _mapped(path: Path) -> torch.UntypedStorage:
    return torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8, device="cpu").untyped_storage()


def _floats(piece: Piece, place: Place, raw: Tensor) -> Tensor:
    values = raw.view(FLOATS[place.entry.type]).view(piece.shape)
    if piece.rows:
        values = piece.rows(values)
    if piece.columns:
        values = piece.columns(values.T).T.contiguous()
    return piece.undo(values.float()) if piece.undo else values


def _matrix(name: str, piece: Piece, kind: str, raw: Tensor) -> Matrix:
    """Rows are reordered while they are packed. Columns are reordered in each part, so no value is rounded again."""
    (outputs, inputs), run = piece.shape, run_of(piece)
    codec = blocks.codec(kind, run)
    row_order = piece.rows(torch.arange(outputs, device="cpu")) if piece.rows else None
    picks: dict[str, Tensor] = {}  # for each part, the stored position of each of a row's values
    if piece.columns:
        order = piece.columns(torch.arange(inputs, device="cpu"))
        spans = {key: part.span for key, part in codec.parts(torch.float32).items() if part.span}
        picks = {key: order[::span] // span for key, span in spans.items()}

    def read(rows: slice, device: torch.device) -> Parts:
        packed = raw[rows] if row_order is None else raw[row_order[rows]]
        parts = blocks.unpack(kind, packed.to(device), run)
        return parts | {key: parts[key].index_select(1, pick.to(device)) for key, pick in picks.items()}

    return Matrix(name.removesuffix(".weight"), codec, outputs, inputs, read)
