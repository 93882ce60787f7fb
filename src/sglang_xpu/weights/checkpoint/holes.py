"""Finds a hole in a safetensors file: a run of zeros that an unfinished download left in a file of the full size.

The format has no checksum, and valid models hold zeros too: biases, padded rows, or a whole projection in a model that
was made deeper. Those zeros start and end at the boundaries of rows, whereas a download can stop at any byte.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy

PROBES = 64  # the number of evenly spaced places that are read; the last is the end of the file
PROBE_BYTES = 4096  # the size of each probe, and so of the shortest hole that can be found
SCAN_BYTES = 1 << 20  # the size of each read while looking for a hole's ends
MIN_CUT_BYTES = 16  # a row counts as cut only if more than this many of its bytes seem to be lost


class _Matrix(NamedTuple):
    start: int
    stop: int
    pitch: int  # the length of a row, in bytes


def find(path: Path) -> range | None:
    """Returns the byte range of the first hole that a probe hits, if any. The file's header must be valid."""
    data = numpy.memmap(path, numpy.uint8, "r")
    base = 8 + int.from_bytes(data[:8].tobytes(), "little")  # the tensors follow the header and its 8-byte length
    size, hole = len(data) - base, range(0)
    for stop in (base + size * (probe + 1) // PROBES for probe in range(PROBES)):
        if stop - PROBE_BYTES < base or stop <= hole.stop or data[stop - PROBE_BYTES : stop].any():
            continue
        hole = range(stop - _zeros_at_start(data[base:stop][::-1]), stop + _zeros_at_start(data[stop:]))
        matrices = [each for each in _matrices(data, base) if each.start < hole.stop and hole.start < each.stop]
        if hole.stop == len(data) and len(matrices) > 1 and len(hole) > size / 4:
            return hole  # a long tail of zeros counts even if it cuts no row
        if any(_cuts_a_row(data, hole, matrix) for matrix in matrices):
            return hole
    return None


def _zeros_at_start(data: numpy.ndarray) -> int:
    for start in range(0, len(data), SCAN_BYTES):
        if (part := data[start : start + SCAN_BYTES]).any():
            return start + int((part != 0).argmax())
    return len(data)


def _matrices(data: numpy.ndarray, base: int) -> list[_Matrix]:
    found = []
    for entry in json.loads(data[8:base].tobytes()).values():
        if isinstance(shape := entry.get("shape"), list) and len(shape) > 1 and all(shape):
            start, stop = entry["data_offsets"]
            found.append(_Matrix(base + start, base + stop, (stop - start) * shape[-1] // int(numpy.prod(shape))))
    return found


def _cuts_a_row(data: numpy.ndarray, hole: range, matrix: _Matrix) -> bool:
    """Returns whether a hole, longer than a row, starts or ends within a row and has wiped values from it.

    The neighbouring row outside the hole is the evidence: over a third of its bytes in those columns must be non-zero.
    """
    start, stop, pitch = matrix
    parts = []
    if hole.start - pitch >= start:
        parts.append(data[hole.start - pitch :][: (start - hole.start) % pitch])
    if hole.stop + pitch <= stop:
        parts.append(data[hole.stop + pitch - (hole.stop - start) % pitch : hole.stop + pitch])
    return len(hole) > pitch and any(numpy.count_nonzero(part) > max(len(part) // 3, MIN_CUT_BYTES) for part in parts)
