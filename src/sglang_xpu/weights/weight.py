"""Defines `Weight`, a layer's weight on the device, and `Segment`, some of its rows that share a codec."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_xpu.weights.codec import Codec, Part, Parts
from sglang_xpu.weights.codecs.plain import PLAIN

# Returns a tensor of zeros with this shape and dtype. It decides where a weight lives, such as in pinned main memory.
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


def on_device(device: torch.device) -> Allocate:
    return lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=device)


def row_chunks(count: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


class Segment(NamedTuple):
    """Rows of a weight that share a codec, which is what one kernel launch takes.

    For experts, each tensor has a leading expert axis. All tensors are contiguous.
    """

    codec: Codec
    tensors: tuple[Tensor, ...]  # one for each of the codec's parts, in that part's layout
    outputs: int  # the number of rows
    columns: int  # a multiple of 8
    order: Tensor | None = None  # int32 [columns]: the input that each column multiplies. An input may appear twice.
    bias: Tensor | None = None  # [outputs], in the model's dtype
    # A copy of the scales in the model's dtype, for oneDNN, which takes no other. Our kernels never read it.
    rounded_scales: Tensor | None = None

    @classmethod
    def allocate(cls, codec: Codec, shape: Sequence[int], dtype: torch.dtype, allocate: Allocate) -> "Segment":
        """Returns a segment of [(experts,) outputs, columns] whose weights are zero, for a model of this dtype."""
        tensors = tuple(allocate(*part.storage(shape)) for part in codec.parts(dtype).values())
        order = allocate((*shape[:-2], shape[-1]), torch.int32) if codec.ordered else None
        return cls(codec, tensors, shape[-2], shape[-1], order)

    @classmethod
    def of(cls, codec: Codec, parts: Parts, dtype: torch.dtype) -> "Segment":
        """Returns a segment that holds these parts, on their device."""
        codes = parts[codec.part_names[0]]
        segment = cls.allocate(codec, codes.shape, dtype, on_device(codes.device))
        segment.write(slice(0, segment.outputs), parts)
        return segment

    @classmethod
    def plain(cls, values: Tensor, bias: Tensor | None = None) -> "Segment":
        """Wraps an unquantised weight, without a copy."""
        return cls(PLAIN, (values,), values.shape[-2], values.shape[-1], bias=bias)

    @property
    def experts(self) -> int:
        """The number of experts, if this segment has an expert axis."""
        return self.tensors[0].shape[0]

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        """The bytes that a matmul reads."""
        return sum(tensor.nbytes for tensor in (*self.tensors, self.order, self.bias) if tensor is not None)

    def tensor(self, name: str) -> Tensor | None:
        """Returns the tensor of the part with this name, or None if the codec has no such part."""
        names = self.codec.part_names
        return self.tensors[names.index(name)] if name in names else None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Segment":
        """Applies a function to every tensor, for example to move it."""
        optional = {"order": self.order, "bias": self.bias, "rounded_scales": self.rounded_scales}
        changed = {name: function(tensor) for name, tensor in optional.items() if tensor is not None}
        return self._replace(tensors=tuple(map(function, self.tensors)), **changed)  # type: ignore[arg-type]

    def of_experts(self, which: int | slice | Tensor) -> "Segment":
        return self.map(lambda tensor: tensor[which])

    def _parts(self) -> Iterator[tuple[str, Part, Tensor]]:
        # The model's dtype changes only the dtype of a float part, which its tensor has.
        for (name, part), tensor in zip(self.codec.parts(torch.float32).items(), self.tensors, strict=True):
            yield name, part._replace(dtype=tensor.dtype) if part.dtype.is_floating_point else part, tensor

    def read(self, rows: slice | Tensor = slice(None)) -> Parts:
        """Returns the parts of a range of rows, or of the rows with these indices."""
        rows = slice(*rows.indices(self.outputs)[:2]) if isinstance(rows, slice) else rows
        return {name: part.layout.read(tensor, rows, part.width(self.columns)) for name, part, tensor in self._parts()}

    def write(self, rows: slice, parts: Parts) -> None:
        """Repacks the parts of a range of rows into this segment's tensors."""
        for name, part, tensor in self._parts():
            part.layout.write(tensor, rows, parts[name].to(part.dtype))
            if name == "scales" and self.rounded_scales is not None:
                part.layout.write(self.rounded_scales, rows, parts[name].to(part.dtype).to(self.rounded_scales.dtype))

    def decode(self, rows: slice | Tensor = slice(None), dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weights of these rows as [..., rows, columns], computed in `dtype`. `order` is not applied."""
        return self.codec.decode(self.read(rows), dtype)


class Weight(NamedTuple):
    """A layer's weight. It has several segments if it merges modules that the checkpoint stores in different ways."""

    segments: tuple[Segment, ...]  # in the order of their rows

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)

    @property
    def only(self) -> Segment:
        """The segment of a weight that has just one."""
        if len(self.segments) != 1:
            raise ValueError(f"The weight has {len(self.segments)} segments, and this use takes only one.")
        return self.segments[0]

    def of_experts(self, which: int | slice | Tensor) -> "Weight":
        return Weight(tuple(segment.of_experts(which) for segment in self.segments))

    def with_bias(self, bias: Tensor | None) -> "Weight":
        """Gives each segment its rows of the layer's bias."""
        if bias is None:
            return self
        if len(self.segments) == 1:
            return Weight((self.segments[0]._replace(bias=bias),))
        pieces = zip(self.segments, bias.split([segment.outputs for segment in self.segments], -1), strict=True)
        return Weight(tuple(segment._replace(bias=piece.contiguous()) for segment, piece in pieces))
