"""Holds one weight of a layer. It is allocated in its codec's layout, and filled a few rows at a time."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from sglang_xpu.weights.codec import Codec, Parts
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.loading.columns import Arrangement, arrange
from sglang_xpu.weights.loading.placement import Placement, covering
from sglang_xpu.weights.loading.window import Copies, Window
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.readers.rounding import rounded
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.weight import Allocate, Segment, Weight, on_device, row_chunks

CHUNK_ELEMENTS = 1 << 22  # the most weights to convert at once; each needs up to 16 bytes of temporaries
_CONVERSION_LOCK = threading.Lock()  # some models load from many threads


class Slot:
    """One weight of a layer. Its tensors are registered as the layer's parameters, so that they move with it.

    The parameter called `name` is the one that a model's loader looks for. It holds the first quantised codes.
    """

    def __init__(
        self,
        layer: Module,
        name: str,
        shape: Sequence[int],
        segments: Sequence[tuple[int, Placement]],
        dtype: torch.dtype,
        allocate: Allocate | None = None,
        needs_rounded_scales: Callable[[Codec], bool] = lambda codec: False,
    ) -> None:
        """`shape` is this rank's 16-bit shard, [(experts,) outputs, inputs], and `segments` divides its rows.

        Weights are converted on torch's default device. They are kept there too, unless `allocate` is given.
        `needs_rounded_scales` says which codecs get `Segment.rounded_scales`, if their scales are not in `dtype`.
        """
        self.layer, self.name, self.shape, self.dtype = layer, name, tuple(shape), dtype
        self.device = torch.empty(0).device
        self.allocate, self.needs_rounded_scales = allocate or on_device(self.device), needs_rounded_scales
        self.dummy = False  # true under --load-format dummy, where no checkpoint is loaded
        self.finished = False  # true once the tensors are final. Graphs may hold them, so an update must fit them.
        self._hidden: dict[str, Parameter | None] | None = None  # the parameters, while `as_one_parameter` hides them
        main = next((index for index, (_, place) in enumerate(segments) if place.codec != PLAIN), 0)
        self._segments = [
            _HeldSegment(self, name if index == main else f"{name}_{index}", outputs, placement)
            for index, (outputs, placement) in enumerate(segments)
        ]

    @property
    def parameters(self) -> Any:
        """The layer's parameters by name, or only this weight's while `as_one_parameter` hides them."""
        return self.layer._parameters if self._hidden is None else self._hidden

    @property
    def names(self) -> list[str]:
        """The names of all the weight's parameters. A parameter that a segment does not need is None."""
        return [name for held in self._segments for name in held.names]

    @property
    def codecs(self) -> tuple[Codec, ...]:
        return tuple(held.codec for held in self._segments)

    def weight(self, bias: Tensor | None = None) -> Weight:
        return Weight(tuple([held.segment() for held in self._segments])).with_bias(bias)

    @contextlib.contextmanager
    def as_one_parameter(self) -> Iterator[None]:
        """Hides every parameter but `name`, because some models complain of parameters that they did not load."""
        self._hidden = hidden = {name: self.parameters[name] for name in self.names}
        self.layer._parameters.update(dict.fromkeys(hidden.keys() - {self.name}))
        try:
            yield
        finally:
            self.layer._parameters.update(hidden)
            self._hidden = None

    def window(self) -> Window:
        """Returns a data-less 16-bit view of this weight, which records the copies that a loader makes into it."""
        return Window.whole(Copies(self), self.shape, self.dtype)

    def codecs_under(self, target: Window) -> set[Codec]:
        """Returns the codecs of the segments that a view of `window()` overlaps."""
        return {held.codec for held, _, _ in self._overlaps(target)}

    def _overlaps(self, target: Window) -> Iterator[tuple["_HeldSegment", int, slice]]:
        """Yields (a segment, the overlap's first row in it, the overlap's rows in `target`) for each overlap."""
        first = int(target.storage_offset()) // self.shape[-1] % self.shape[-2]  # counted from the segment's start
        for held in self._segments:
            if (start := max(-first, 0)) < (stop := min(held.outputs - first, target.shape[-2])):
                yield held, first + start, slice(start, stop)
            first -= held.outputs

    def put(self, target: Window, source: Tensor) -> None:
        """Copies `source` into `target`, a view of whole rows of `window()`. A 16-bit source is quantised first."""
        if target.ndim == 3:
            for expert in range(len(target)):
                self.put(target[expert], source[expert])  # type: ignore[arg-type]
            return
        expert = int(target.storage_offset()) // (self.shape[-2] * self.shape[-1])
        with _CONVERSION_LOCK:
            for held, first, rows in self._overlaps(target):
                held.put(expert, first, source if rows == slice(0, len(source)) else source[rows])

    def holds(self, target: Window, source: Tensor) -> bool:
        """Returns whether `put` would change nothing, as when a checkpoint stores a tied weight twice."""
        if len(self.shape) != 2 or target.shape != source.shape:
            return False
        overlaps = self._overlaps(target)
        return self.device.type == "meta" or all(held.holds(first, source[rows]) for held, first, rows in overlaps)

    def finish_loading(self) -> None:
        """Frees unused zero points, order and padding, or makes dummy weights. Later loads reuse the tensors."""
        for held in self._segments:
            held.orders.clear()
            if not self.finished:
                held.randomise() if self.dummy else held.trim()
        self.finished = True


class _HeldSegment:
    """One segment of a slot, with what its modules have needed so far."""

    def __init__(self, slot: Slot, name: str, outputs: int, placement: Placement) -> None:
        self.slot, self.name, self.outputs = slot, name, outputs
        self.names: tuple[str, ...] = ()  # of its parameters: one for each part, the order and the rounded scales
        self.orders: dict[int, tuple[str, Tensor]] = {}  # for each expert, its column order and the module that set it
        self._stored_codecs: set[Codec] = set()  # those of the modules that have been loaded
        self._uses_order, self._used_columns = False, 0  # what `trim` must keep
        shape = (*slot.shape[:-2], outputs, placement.columns)
        self._register(Segment.allocate(placement.codec, shape, slot.dtype, slot.allocate))

    def segment(self) -> Segment:
        *tensors, order, rounded_scales = map(self.slot.parameters.__getitem__, self.names)
        return Segment(self.codec, tuple(tensors), self.outputs, self.columns, order, None, rounded_scales)

    def _register(self, segment: Segment) -> None:
        """Makes the segment's tensors the layer's parameters, in place of any earlier ones."""
        slot, self.codec, self.columns = self.slot, segment.codec, segment.columns
        rounded_scales, scales = None, segment.tensor("scales")
        if scales is not None and self.codec.scale_dtype and slot.needs_rounded_scales(self.codec):
            rounded_scales = slot.allocate(scales.shape, slot.dtype).copy_(scales)
        suffixes = (*self.codec.part_names[1:], "order", "rounded_scales")
        earlier, self.names = self.names, (self.name, *(f"{self.name}_{suffix}" for suffix in suffixes))
        tensors = dict(zip(self.names, (*segment.tensors, segment.order, rounded_scales), strict=True))
        for name, tensor in (dict.fromkeys(earlier) | tensors).items():
            if tensor is not None and slot.parameters.get(name) is not None:
                slot.parameters[name].data = tensor  # keeps the attributes that the model has given the parameter
            else:
                slot.parameters[name] = None if tensor is None else Parameter(tensor, requires_grad=False)

    def _chunks(self, count: int, experts: int = 1) -> Iterator[slice]:
        """A chunk is at most an eighth of the weight, to keep its temporaries in proportion, but at least 8 rows."""
        shape = self.slot.shape
        return row_chunks(count, max(min(CHUNK_ELEMENTS, math.prod(shape) // 8) // (experts * shape[-1]), 8))

    def put(self, expert: int, first: int, source: Tensor) -> None:
        """Copies `source` into this segment's rows from `first` on."""
        if isinstance(source, Window) and self.codec != PLAIN:
            assert isinstance(source.onto, Matrix)
            self._accept(source.onto)
        if self.slot.device.type == "meta":  # `sglang-xpu check` traces a load without converting anything
            return
        segment = self.segment().of_experts(expert) if len(self.slot.shape) == 3 else self.segment()
        convert = self._converter(source, segment, expert)
        for rows in self._chunks(len(source)):
            segment.write(slice(first + rows.start, first + rows.stop), convert(rows))

    def holds(self, first: int, source: Tensor) -> bool:
        segment = self.segment()
        convert = self._converter(source, segment, expert=0)
        for rows in self._chunks(len(source)):
            new, held = convert(rows), segment.read(slice(first + rows.start, first + rows.stop))
            if not all(name in new and torch.equal(new[name].to(part), part) for name, part in held.items()):
                return False
        return True

    def _accept(self, matrix: Matrix) -> None:
        """Checks that this segment can hold `matrix`. On the first load, it also fits its scales' dtype to it."""
        codec, stored = self.codec, matrix.codec
        if stored.name not in (codec.name, *codec.widens) or (stored.zeros and not codec.zeros):
            raise Refusal(f"{matrix.name} does not fit its layer, which holds {codec}.")
        if self.slot.finished or stored in self._stored_codecs:
            return
        self._stored_codecs.add(stored)
        needed = covering(self._stored_codecs, self.slot.dtype)
        assert needed
        codec = dataclasses.replace(codec, scale_dtype=None)
        if (scale_dtype := needed.parts(self.slot.dtype)["scales"].dtype) != self.slot.dtype:
            codec = codec.with_scales_in(scale_dtype)
        if codec != self.codec:
            self._recode(codec, self.columns)

    def _converter(self, source: Tensor, segment: Segment, expert: int) -> Callable[[slice], Parts]:
        """Returns a function that converts a range of the rows of `source` to this segment's parts."""
        device, dtype = self.slot.device, self.slot.dtype
        if self.codec == PLAIN:
            values = source.dequantised() if isinstance(source, Window) else source
            return lambda rows: {"codes": values[rows]}
        if not isinstance(source, Window):
            return lambda rows: rounded(source[rows].to(device).to(dtype), self.codec)
        matrix, corner = source.onto, source.corner()
        assert isinstance(matrix, Matrix)
        if corner is None:
            raise Refusal(f"SGLang rearranges {matrix.name} in this model, which it cannot do to quantised weights.")
        top, left = corner
        arrangement = arrange(matrix, slice(left, left + source.shape[1]), self.codec, self.columns)
        if segment.order is not None:
            self._share_order(arrangement, segment.order, expert)
        return functools.partial(self._read_exactly, arrangement, top)

    def _read_exactly(self, arrangement: Arrangement, top: int, rows: slice) -> Parts:
        """Refuses an update whose scales would be rounded. The first load chooses a dtype that holds its own."""
        parts = arrangement.read(slice(top + rows.start, top + rows.stop), self.slot.device)
        if self.slot.finished:
            scales, held = parts["scales"], self.codec.parts(self.slot.dtype)["scales"].dtype
            if scales.dtype != held and not torch.equal(scales.to(held).to(scales.dtype), scales):
                name = arrangement.matrix.name
                raise Refusal(f"{name} has scales in {scales.dtype}, which its layer holds in {held} and would round.")
        return parts

    def _share_order(self, arrangement: Arrangement, order: Tensor, expert: int) -> None:
        """Stores a module's column order, which the others in this segment must share, and notes if it is needed."""
        name = arrangement.matrix.name
        other, shared = self.orders.setdefault(expert, (name, arrangement.order))
        if not torch.equal(shared, arrangement.order):
            raise Refusal(f"{name} and {other} make one layer, but their act-orders differ.")
        order.copy_(shared)
        used = (~arrangement.padding).nonzero()[:, 0]
        whole_groups = math.ceil((int(used[-1]) + 1) / self.codec.group) * self.codec.group
        self._used_columns = max(self._used_columns, min(whole_groups, self.columns))
        identity = torch.arange(len(used))
        self._uses_order |= not (torch.equal(used, identity) and torch.equal(shared[used].long(), identity))

    def trim(self) -> None:
        zeros = any(codec.zeros for codec in self._stored_codecs)
        codec = dataclasses.replace(self.codec, zeros=zeros, ordered=self._uses_order)
        columns = self._used_columns if self._uses_order else self.slot.shape[-1]
        if (codec, columns) != (self.codec, self.columns):
            self._recode(codec, columns)

    def _recode(self, codec: Codec, columns: int) -> None:
        """Moves the first `columns` columns to a codec with fewer parts, or with another dtype for its scales."""
        slot, old = self.slot, self.segment()
        experts, old_parts, tensors = slot.shape[:-2], self.codec.parts(slot.dtype), []
        for name, part in codec.parts(slot.dtype).items():
            tensor, old_part = old.tensor(name), old_parts[name]
            assert tensor is not None
            if part != old_part or columns != old.columns:
                earlier, tensor = tensor, slot.allocate(*part.storage((*experts, self.outputs, columns)))
                for rows in self._chunks(self.outputs, math.prod(experts)):
                    values = old_part.layout.read(earlier, rows, old_part.width(old.columns))
                    part.layout.write(tensor, rows, values[..., : part.width(columns)].to(part.dtype))
            tensors.append(tensor)
        order = old.order[..., :columns].contiguous() if codec.ordered and old.order is not None else None
        self._register(Segment(codec, tuple(tensors), self.outputs, columns, order))

    def randomise(self) -> None:
        """Fills the segment with random weights, scaled so that inputs of unit variance give outputs of about 1."""
        segment, inputs = self.segment(), self.slot.shape[-1]
        for tensor in segment.tensors:
            tensor.normal_() if tensor.is_floating_point() else tensor.view(torch.uint8).random_(256)
        self.codec.make_plausible(dict(zip(self.codec.part_names, segment.tensors, strict=True)), inputs)
        if segment.order is not None:
            segment.order.random_(inputs)
        self._register(segment)  # refreshes `rounded_scales`
