"""Records which bytes of a parameter's memory have been written, and by which of the checkpoint's tensors."""

import math

import numpy
from numpy.lib.stride_tricks import as_strided
from torch import Tensor


class Coverage:
    """Divides `size` bytes of memory into equal cells. Each holds the number of its writer, or 0 until it is written.

    Cells are as large as the views seen so far allow. A merged layer thus has only a few, and an MoE layer has two for
    each expert.
    """

    def __init__(self, size: int) -> None:
        self._cell_size = size
        self._cells = numpy.zeros(1, numpy.int32)

    def of(self, view: Tensor) -> numpy.ndarray:
        """Returns the cells that a view of the memory covers, in address order. Assign to the result to mark them."""
        start, contiguous = int(view.storage_offset()) * view.itemsize, view.itemsize
        # In bytes, the view is runs of `contiguous`, which repeat along `dims`, each a (stride, count).
        pairs = zip(view.stride(), view.shape, strict=True)
        dims = sorted((stride * view.itemsize, size) for stride, size in pairs if stride and size > 1)
        while dims and dims[0][0] == contiguous:
            contiguous *= dims.pop(0)[1]
        cell_size = math.gcd(self._cell_size, start, contiguous, *(stride for stride, _ in dims))
        if cell_size != self._cell_size:
            self._cells, self._cell_size = self._cells.repeat(self._cell_size // cell_size), cell_size
        cells = self._cells[start // cell_size :]
        if not dims:
            return cells[: contiguous // cell_size]
        dims = [*reversed(dims), (cell_size, contiguous // cell_size)]
        strides = [stride // cell_size * cells.itemsize for stride, _ in dims]
        return as_strided(cells, [size for _, size in dims], strides)
