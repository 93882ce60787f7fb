"""The ways in which one part of a quantised weight can lie in device memory. Each codec names those of its parts."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Storage = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype


class Layout(ABC):
    """Maps a part's values, which are [rows, width] with one in each element, to a contiguous tensor.

    For experts, the values and the tensor have a leading expert axis. A layout may pad the tensor. A loaded weight's
    padding is zero, and a test case's is random.
    """

    @abstractmethod
    def storage(self, rows: int, width: int, dtype: torch.dtype) -> Storage:
        """Returns the shape and dtype of the tensor that holds values of this size and dtype, for one expert."""

    @abstractmethod
    def write(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        """Stores the values of any range of rows. They have the part's dtype, and may be on another device."""

    @abstractmethod
    def read(self, tensor: Tensor, rows: slice | Tensor, width: int) -> Tensor:
        """Returns the values of a range of rows, or of the rows with these indices. The result may be a view."""


class Rows(Layout):
    """[rows, width]."""

    def storage(self, rows: int, width: int, dtype: torch.dtype) -> Storage:
        return (rows, width), dtype

    def write(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        tensor[..., rows, :].copy_(values)

    def read(self, tensor: Tensor, rows: slice | Tensor, width: int) -> Tensor:
        return tensor[..., rows, :]


class Transposed(Layout):
    """[width, rows], so that the scales of one group are adjacent. oneDNN takes scales and zero points in this way."""

    def storage(self, rows: int, width: int, dtype: torch.dtype) -> Storage:
        return (width, rows), dtype

    def write(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        tensor[..., rows].copy_(values.mT)

    def read(self, tensor: Tensor, rows: slice | Tensor, width: int) -> Tensor:
        return tensor[..., rows].mT


class Codebook(Layout):
    """[width], for values that every row shares."""

    def storage(self, rows: int, width: int, dtype: torch.dtype) -> Storage:
        return (width,), dtype

    def write(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        if values.shape[-2]:
            tensor.copy_(values[..., 0, :])

    def read(self, tensor: Tensor, rows: slice | Tensor, width: int) -> Tensor:
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        return tensor[..., None, :].expand(*tensor.shape[:-1], count, width)


@dataclass(frozen=True)
class Plane(Layout):
    """int16 [rows, words], for codes of 1, 2, 4 or 8 bits. This is how the matmul kernels read codes.

    A row is padded to whole *blocks* of 16 words. A block holds 16 / bits *slices* of 16 consecutive columns: word r
    has column r of each slice, the first slice in its lowest bits. So one shift of a block gives a slice, in the order
    in which matrix units want it, and no slice straddles two groups.
    """

    bits: int
    dtype: torch.dtype = torch.uint8  # of the values. Only those of 8 bits may be signed.

    def storage(self, rows: int, width: int, dtype: torch.dtype) -> Storage:
        return (rows, math.ceil(width * self.bits / 256) * 16), torch.int16

    def write(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        values = F.pad(values.view(torch.uint8), (0, -values.shape[-1] % (256 // self.bits)))
        slices = values.unflatten(-1, (-1, 2, 8 // self.bits, 16))  # by block, byte of the word, slice and word
        data = slices[..., 0, :]
        for place in range(1, 8 // self.bits):
            data = data | slices[..., place, :] << place * self.bits
        tensor.view(torch.uint8)[..., rows, :].copy_(data.mT.flatten(-3))

    def read(self, tensor: Tensor, rows: slice | Tensor, width: int) -> Tensor:
        data = tensor.view(torch.uint8)[..., rows, :].unflatten(-1, (-1, 16, 2)).mT
        slices = [data >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
        return torch.stack(slices, -2).flatten(-4)[..., :width].view(self.dtype)


def unpack_nibbles(data: Tensor) -> Tensor:
    """Splits each byte in two along the last dimension, with the low nibble first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


ROWS, TRANSPOSED, CODEBOOK = Rows(), Transposed(), Codebook()
