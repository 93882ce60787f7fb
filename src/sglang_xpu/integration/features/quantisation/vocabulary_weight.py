"""Defines `VocabularyWeight`, a quantised head or embedding that SGLang can use as if it were a 16-bit parameter.

SGLang asks a quantisation method about linear layers, but it uses these two weights directly. Models tie them by
assigning `weight`, drafts borrow and slice them, LoRA's wrapper multiplies by them, and many models build them with no
quantisation config. So the parameter itself knows that it is quantised, and every holder of it shares one copy.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sglang_xpu.integration.features.quantisation import linear
from sglang_xpu.ops.embedding import fallback
from sglang_xpu.ops.matmul.fallback import WEIGHTS_AT_ONCE
from sglang_xpu.providers import serve
from sglang_xpu.providers.onednn import needs_rounded_scales
from sglang_xpu.weights.checkpoint import audit
from sglang_xpu.weights.loading.placement import Placement
from sglang_xpu.weights.loading.slot import Slot
from sglang_xpu.weights.loading.window import Window
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.weight import Segment, row_chunks

logger = logging.getLogger(__name__)

# The functions that read only a tensor's metadata. The getters of properties, such as `shape`, are named `__get__`.
METADATA = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "element_size", "is_floating_point"}
METADATA |= {"stride", "storage_offset", "untyped_storage", "is_contiguous", "get_device", "requires_grad_"}
METADATA |= {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}


class Stored(NamedTuple):
    """What all the views of one weight share."""

    label: str  # the module's name, for messages
    slot: Slot
    rounds: bool  # whether it takes 16-bit values and rounds them. Otherwise it takes a checkpoint's own codes.


class VocabularyWeight(Tensor):
    """Some rows of a quantised weight, with the shape, dtype and device that they would have in 16 bits.

    A lookup or a matmul runs our op on the codes. Slices, transposes and casts are again views. A copy into a view
    loads those rows. Any other function runs on dequantised values, and a write that we cannot perform raises.

    The tensor's own storage is one NaN, so code that reads it behind torch's back cannot give a plausible result.
    """

    _is_param = True  # makes it an instance of Parameter, so that a module registers it

    stored: Stored
    rows: range
    transposed: bool
    _like: Tensor

    @staticmethod
    def __new__(cls: Any, stored: Stored, rows: range, like: Tensor, transposed: bool = False) -> "VocabularyWeight":
        """`like` is the NaN, expanded to this view's shape."""
        self = like.as_subclass(cls)
        self.stored, self.rows, self.transposed, self._like = stored, rows, transposed, like
        return self

    @classmethod
    def allocate(
        cls, label: str, shape: tuple[int, ...], held: Placement, dtype: torch.dtype, rounds: bool
    ) -> "VocabularyWeight":
        """Returns a weight of zeros on torch's default device. Its tensors belong to no module of the model."""
        outputs, segments = shape[0], [(shape[0], held)]
        slot = Slot(torch.nn.Module(), "weight", shape, segments, dtype, needs_rounded_scales=needs_rounded_scales)
        return cls(Stored(label, slot, rounds), range(outputs), torch.full((), torch.nan, dtype=dtype).expand(shape))

    @property
    def segment(self) -> Segment:
        """The whole weight, whichever rows this view has."""
        return self.stored.slot.weight().only

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The device memory that the whole weight takes."""
        return sum(tensor.nbytes for tensor in self.stored.slot.layer.parameters())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"VocabularyWeight({self.stored.label}, {list(self.shape)}, {self.segment.codec})"

    def data_ptr(self) -> int:
        raise RuntimeError(f"A kernel asked for the 16-bit memory of {self.stored.label}, which is quantised.")

    # Views

    def detach(self) -> "VocabularyWeight":
        return type(self)(self.stored, self.rows, self._like, self.transposed)

    def contiguous(self, *args: Any, **kwargs: Any) -> "VocabularyWeight":
        return self

    def t(self) -> "VocabularyWeight":
        return type(self)(self.stored, self.rows, self._like.t(), self.ndim == 2 and not self.transposed)

    T = mT = property(t)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A cast among floats is a view, whose ops compute in that dtype. A move to another device dequantises."""
        moved = self._like.new_empty(0).to(*args, **kwargs)
        if moved.device != self.device or moved.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return self.dequantised().to(*args, **kwargs)
        if moved.dtype == self.dtype:
            return self
        return type(self)(self.stored, self.rows, moved.new_full((), torch.nan).expand(self.shape), self.transposed)

    def float(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to(torch.float32)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.dequantised().cpu()

    def __getitem__(self, index: Any) -> Tensor:
        if self.ndim == 2 and not self.transposed:
            if isinstance(index, int):
                return type(self)(self.stored, range(self.rows[index], self.rows[index] + 1), self._like[index])
            if isinstance(index, slice) and index.step in (None, 1):
                return type(self)(self.stored, self.rows[index], self._like[index])
            if isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64):
                return _embedding(index.to(self.device) % len(self), self)
        return self.dequantised()[index]

    @property
    def data(self) -> "VocabularyWeight":
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Allows only the weight's own data, which SGLang assigns to it again after a load."""
        if not (isinstance(values, VocabularyWeight) and values.stored is self.stored and values._like is self._like):
            raise self._read_only()

    def select_rows(self, ids: Tensor) -> "VocabularyWeight":
        """Returns a new weight that has these rows, with their codes unchanged."""
        source, (label, slot, rounds) = self.segment, self.stored
        with torch.device(self.device):
            held = Placement(source.codec, source.columns)
            selected = self.allocate(label, (len(ids), slot.shape[-1]), held, slot.dtype, rounds)
        target, ids = selected.segment, ids.to(self.device).long() + self.rows.start
        for rows in self._chunks(len(ids)):
            target.write(rows, source.read(ids[rows]))
        if source.order is not None and target.order is not None:
            target.order.copy_(source.order)
        selected.stored.slot.finished = True
        return selected

    # Writes

    def copy_(self, source: Tensor, non_blocking: bool = False) -> "VocabularyWeight":
        """Loads these rows. The loads of a model's own `weight_loader` arrive here."""
        label, slot, rounds = self.stored
        if self.transposed or source.shape != self.shape:
            raise RuntimeError(f"A tensor of shape {list(source.shape)} does not fit {self}.")
        if isinstance(source, VocabularyWeight):
            source = source.dequantised()
        if not (isinstance(source, Window) or rounds):
            raise Refusal(f"{label} arrives as {source.dtype} without scales, but holds {self.segment.codec}.")
        if self.rows:
            target, source = self._window(), source if source.ndim == 2 else source[None]
            target.copy_(source)  # moves nothing, but shows the load to the audit
            with audit.unwatched():
                slot.put(target, source)
        return self

    def fill_(self, value: Any) -> "VocabularyWeight":
        """A loader clears the padding at the end of the vocabulary, which has been zero since it was allocated."""
        if value != 0 or self.rows.stop != self.segment.outputs:
            raise self._read_only()
        if self.rows:
            self._window().fill_(0)  # shows the audit that these rows are filled
        return self

    def uniform_(self, *args: Any, **kwargs: Any) -> "VocabularyWeight":
        """Under --load-format dummy, the slot has made its own random weights."""
        if not self.stored.slot.dummy:
            raise self._read_only()
        return self

    def _window(self) -> Any:
        return self.stored.slot.window()[self.rows.start : self.rows.stop]

    def _read_only(self) -> RuntimeError:
        return RuntimeError(f"SGLang changes {self.stored.label} in place, which it cannot do to quantised weights.")

    # Reads

    def dequantised(self) -> Tensor:
        """Returns this view as an ordinary tensor."""
        segment, values = self.segment, self._like.new_empty(len(self.rows), self.stored.slot.shape[-1])
        ids = torch.arange(self.rows.start, self.rows.stop, device=self.device)
        for rows in self._chunks(len(ids)):
            values[rows] = fallback.lookup(ids[rows], segment, self.dtype)
        return values.T if self.transposed else values.view(self.shape)

    def _chunks(self, count: int) -> Any:
        return row_chunks(count, max(WEIGHTS_AT_ONCE // self.stored.slot.shape[-1], 1))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in OPS and (result := OPS[func](*args, **kwargs)) is not None:
            return result
        in_place = name in ("__setitem__", "__iadd__", "__imul__") or (name.endswith("_") and not name.endswith("__"))
        if isinstance(written := kwargs.get("out", args[0] if args and in_place else None), cls):
            raise written._read_only()

        def dequantise(weight: VocabularyWeight) -> Tensor:
            _warn_of_dequantising(weight.stored.label, name)
            return weight.dequantised()

        args, kwargs = tree_map_only(cls, dequantise, (args, kwargs))
        return func(*args, **kwargs)


@functools.cache
def _warn_of_dequantising(label: str, function: str) -> None:
    logger.warning(
        "sglang-xpu: SGLang calls %s on %s, which is dequantised for each such call. That is slow.", function, label
    )


def _embedding(
    ids: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(weight, VocabularyWeight) or weight.transposed or max_norm is not None:
        return None
    return serve("embedding")(ids + weight.rows.start if weight.rows.start else ids, weight.segment, weight.dtype)


def _linear(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    """For a slice of the weight, this multiplies by all rows and slices the result. Most slices drop only padding."""
    if isinstance(x, VocabularyWeight) or weight.transposed or weight.ndim != 2 or x.dtype != weight.dtype:
        return None
    out = linear.matmul(x, weight.segment)
    if len(weight.rows) < out.shape[-1]:
        out = out[..., weight.rows.start : weight.rows.stop].contiguous()
    return out if bias is None else out.add_(bias)


def _matmul(x: Tensor, other: Any, out_dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor | None:
    if not isinstance(other, VocabularyWeight):
        return None
    result = _linear(x.to(out_dtype), other.t().to(out_dtype)) if out_dtype else _linear(x, other.t())
    return result if out is None or result is None else out.copy_(result)


# The functions that run on the codes. Each returns None for arguments that it does not take.
OPS: dict[Any, Callable[..., Tensor | None]] = {
    F.embedding: _embedding,
    F.linear: _linear,
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _matmul),
}
