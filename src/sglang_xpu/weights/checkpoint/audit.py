"""Records where the engine's own loader puts each of a checkpoint's tensors.

Loaders rename, split, shard and merge tensors in ways that differ by model, and skip those that they do not know. Every
path ends in a torch op that writes a parameter, so the audit intercepts torch's ops. It identifies a tensor by its
storage, which all its views share. It changes no value and keeps no tensor alive.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from sglang_xpu.weights.checkpoint.coverage import Coverage
from sglang_xpu.weights.loading.window import Copies, Window

aten = torch.ops.aten
CONSTANT = -1  # marks the cells of a `Coverage` that were filled with a constant
FILL_OPS = (aten.copy_, aten.fill_, aten.zero_)
PAD_OPS = (aten.constant_pad_nd, aten.pad)
CHUNK_ELEMENTS = 1 << 20  # the most elements to compare at once

# A context manager that suspends the audit during our own conversions, which it would only slow down.
unwatched = _disable_current_modes


@dataclass(eq=False)
class Target:
    """A destination of the load: a parameter, a buffer, or the weight that a `Slot` holds."""

    name: str
    meta: Tensor  # its shape, strides and offset, on the meta device
    coverage: Coverage
    may_pad: bool  # whether a part that the loader fills with a constant, such as padding, counts as loaded
    replaced: bool = False  # whether the loader replaced it with another tensor

    def cells(self) -> numpy.ndarray:
        return self.coverage.of(self.meta)


@dataclass(eq=False)
class Source:
    """One of the checkpoint's tensors, or a quantised module."""

    name: str
    number: int  # counted from 1; it marks the cells that this source writes
    shape: torch.Size
    # Maps each view that was read, by its offset, shape and strides, to its number of elements.
    reads: dict[tuple[Any, ...], int] = field(default_factory=dict)
    target: Target | None = None  # the first target that it was written to
    padded: bool = False  # whether the loader padded or broadcast it on the way to a target

    @property
    def elements_read(self) -> int:
        return sum(self.reads.values())


class Origin(NamedTuple):
    """The sources from which the values in a storage came."""

    sources: tuple[Source, ...]
    is_source: bool = False  # whether the storage is the source's own, and not computed from it
    padded: bool = False


class Audit:
    """The record of one load. Register the targets, and pass each tensor through `add_source` while `watching`."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.targets: list[Target] = []
        self.clashes: list[tuple[Source, Source]] = []  # pairs in which the second source changed the first's values
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        self._targets: weakref.WeakKeyDictionary[Any, Target] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    def add_target(self, name: str, tensor: Tensor, may_pad: bool = True) -> Target:
        memory = _storage_key(tensor)
        size = tensor.nbytes if isinstance(tensor, Window) else memory.nbytes()
        shared = self._targets.get(memory)
        target = Target(name, _meta_view(tensor), shared.coverage if shared else Coverage(size), may_pad)
        self._targets.setdefault(memory, target)
        self.targets.append(target)
        return target

    def add_source(self, name: str, tensor: Tensor) -> Tensor:
        """Registers one of the checkpoint's tensors, and returns the tensor to hand to the loader in its place."""
        with self._lock:
            if not isinstance(tensor, Window) and _storage_key(tensor) in self._origins:
                # A .bin file's tensors may share a storage. Slicing the storage gives each its own key, without a copy.
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                alias = tensor.new_empty(0).set_(tensor.untyped_storage()[:], *layout)
                vars(alias).update(vars(tensor))
                tensor = alias
            self.sources.append(source := Source(name, len(self.sources) + 1, tensor.shape))
            self._origins[_storage_key(tensor)] = Origin((source,), is_source=True)
        return tensor

    def source_of(self, tensor: Tensor) -> Source | None:
        origin = self._origins.get(_storage_key(tensor))
        return origin.sources[0] if origin else None

    def note_kept(self, tensor: Tensor, target: Target | None) -> None:
        """Notes a tensor that the model holds after loading. `target` is what had its name before, if anything did.

        A loader may assign a tensor or tie two parameters, which no op shows. The target then counts as replaced.
        """
        origin, other = self._record_read(tensor), self._targets.get(_storage_key(tensor))
        if target and (origin or (other and other.coverage is not target.coverage)):
            target.replaced = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Audits the ops in the `with` block, and in thread-pool tasks that it submits, as some loaders do."""
        submit = ThreadPoolExecutor.submit

        def run(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _AuditMode(self):
                return task(*args, **kwargs)

        def submit_watched(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
            if isinstance(_get_current_dispatch_mode(), _AuditMode):
                args = run, *args
            return submit(pool, *args, **kwargs)

        ThreadPoolExecutor.submit = submit_watched  # type: ignore[method-assign, assignment]
        try:
            with _AuditMode(self):
                yield
        finally:
            ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an op that may read or write values, and records what it does."""
        written: Any = kwargs.get("out", args[0]) if op._schema.is_mutable else None
        operands = [tensor for tensor in _tensors((*args, *kwargs.values())) if tensor is not written]
        if op.is_view:  # in inference mode, ops such as `to` and `reshape` arrive as views, and may copy
            result = op(*args, **kwargs)
            if all(_storage_key(tensor) is _storage_key(args[0]) for tensor in _tensors([result])):
                return result
        with self._lock:
            origins = list(filter(None, map(self._record_read, operands)))
            origin = None
            if origins:
                padded = op.overloadpacket in PAD_OPS or (
                    op.overloadpacket is aten.cat and len(origins) < len(operands)
                )
                sources = dict.fromkeys(source for each in origins for source in each.sources)
                origin = Origin(tuple(sources), padded=padded or any(each.padded for each in origins))
            target = (
                self._targets.get(_storage_key(written)) if isinstance(written, Tensor) and written.numel() else None
            )
            if target and origin:
                self._record_write(target, written, origin, args[1] if op.overloadpacket is aten.copy_ else None)
            elif target and target.may_pad and op.overloadpacket in FILL_OPS:
                cells = target.coverage.of(written)
                cells[cells == 0] = CONSTANT
        if not op.is_view:
            result = op(*args, **kwargs)
        if origin and not target:
            with self._lock:
                for tensor in _tensors([result]):
                    self._origins.setdefault(_storage_key(tensor), origin)
        return result

    def _record_read(self, tensor: Tensor) -> Origin | None:
        """Counts a read of `tensor` if it is a view of a source, and returns the origin of its values."""
        origin = self._origins.get(_storage_key(tensor))
        if origin and origin.is_source:
            origin.sources[0].reads[tensor.storage_offset(), tensor.shape, tensor.stride()] = tensor.numel()
        return origin

    def _record_write(self, target: Target, view: Tensor, origin: Origin, copied: Tensor | None) -> None:
        """Marks `view` of `target` as written, and notes a clash if `copied` changes another source's values."""
        for source in origin.sources:
            source.target = source.target or target
            source.padded |= origin.padded or (copied is not None and copied.numel() < view.numel())
        source, cells = origin.sources[0], target.coverage.of(view)
        if copied is not None and (earlier := cells.max()) > 0:
            first = self.sources[earlier - 1]
            if first is not source and not (first.name == source.name or _already_holds(view, copied)):
                self.clashes.append((first, source))
        cells[...] = source.number


class _AuditMode(TorchDispatchMode):
    def __init__(self, audit: Audit) -> None:
        super().__init__()
        self.audit = audit

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func.is_view and not torch.is_inference_mode_enabled()) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs or {})
        return self.audit.run(func, args, kwargs or {})


def _storage_key(tensor: Tensor) -> Any:
    """Returns an object that all the views of a tensor share."""
    if isinstance(tensor, Window):
        return tensor.onto.slot if isinstance(tensor.onto, Copies) else tensor.onto
    return tensor.untyped_storage()


def _meta_view(tensor: Tensor) -> Tensor:
    extent = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)) + 1
    memory = torch.empty(int(tensor.storage_offset()) + extent, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _already_holds(view: Tensor, values: Tensor) -> bool:
    """Returns whether copying `values` would leave `view` unchanged, as when a tied weight is stored twice."""
    if isinstance(view, Window):
        return bool(_storage_key(view).holds(view, values))
    if view.numel() != values.numel():
        return False
    if view.is_meta:
        return True
    view = torch.atleast_1d(view)
    values = (values.dequantised() if isinstance(values, Window) else values).reshape(view.shape)
    rows = max(CHUNK_ELEMENTS * len(view) // view.numel(), 1)
    pairs = zip(view.split(rows), values.split(rows), strict=True)
    return all(torch.equal(held.cpu(), new.cpu().to(held.dtype)) for held, new in pairs)
