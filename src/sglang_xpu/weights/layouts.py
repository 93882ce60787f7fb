"""The ways in which one part of a quantised weight can lie in device memory. Each codec names those of its parts."""

from abc import ABC, abstractmethod

import torch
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


class Nibbles(Layout):
    """uint8 [rows, width / 2], with the first of two 4-bit values in the low bits. oneDNN takes int4 in this way."""

    def storage(self, rows: int, width: int, dtype: torch.dtype) -> Storage:
        return (rows, width // 2), torch.uint8

    def write(self, tensor: Tensor, rows: slice, values: Tensor) -> None:
        tensor[..., rows, :].copy_(values[..., ::2] | (values[..., 1::2] << 4))

    def read(self, tensor: Tensor, rows: slice | Tensor, width: int) -> Tensor:
        return unpack_nibbles(tensor[..., rows, :])


def unpack_nibbles(data: Tensor) -> Tensor:
    """Splits each byte in two along the last dimension, with the low nibble first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


ROWS, TRANSPOSED, NIBBLES = Rows(), Transposed(), Nibbles()
