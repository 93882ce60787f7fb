"""Graphs that replay as a device's do: the same work on the same addresses with the same numbers, and no Python.

Capture records torch's primitive ops and Triton's launches, and changes no memory that existed before it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sglang_xpu.simulator import memory
from sglang_xpu.simulator.memory import HOST, place_of, storage_of, tensors_in

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_holders = torch._C._storage_Use_Count
_UNFILLED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class _Thread(threading.local):
    recorder: "Recorder | None" = None


_thread = _Thread()


def capturing() -> "Recorder | None":
    return _thread.recorder


def refuse(what: str) -> None:
    if _thread.recorder:
        raise RuntimeError(f"{what} makes the host wait for the device, which is not allowed during graph capture.")


def note_transfer(operands: list[Tensor], blocking: bool) -> None:
    """A graph can hold a copy between host and device only if it is non-blocking and the host's side is pinned."""
    if _thread.recorder:
        for operand in operands:
            if place_of(operand) == HOST and (blocking or not memory.is_pinned(operand)):
                refuse("A blocking or unpinned copy between host and device")


def on_device(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function whose work is the device's, and so belongs in the graph being captured."""
    recorder = _thread.recorder
    if recorder is None:
        return function(*args, **kwargs)
    recorder.device_calls += 1
    try:
        return function(*args, **kwargs)
    finally:
        recorder.device_calls -= 1


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.device_calls = 0
        self.pool: dict[int, torch.UntypedStorage] = {}  # what was allocated during capture lives with the graph
        self._counted: dict[int, torch.UntypedStorage] = {}  # the part of the pool that a tensor may still use
        self.borrowed: dict[StorageWeakRef, str] = {}  # the rest is its owner's to keep alive

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares importing it

    def add(self, function: Callable[..., Any], *args: Any) -> None:
        with torch._C._DisableTorchDispatch():
            self.steps.append(functools.partial(function, *tree_map_only(Tensor, self._address, args)))

    def borrow(self, storage: Any, name: str) -> None:
        if id(storage) not in self.pool and not memory.is_alias(storage):
            self.borrowed[StorageWeakRef(storage)] = name

    def release(self) -> None:
        """A device reuses a temporary's memory once its tensor has gone. We have to keep it, but stop counting it."""
        for key in [key for key, storage in self._counted.items() if _holders(storage._cdata) == 1]:
            memory.stop_counting(self._counted.pop(key))

    def _address(self, tensor: Tensor) -> Tensor:
        """The memory that `tensor` views now, whatever becomes of the Python object."""
        storage = storage_of(tensor)
        if id(storage) not in self.pool and place_of(tensor) == HOST and not memory.is_pinned(tensor):
            return tensor.clone()  # a number, passed by value
        self.borrow(storage, f"{tensor.dtype} {list(tensor.shape)}")
        storage = memory.storage_at(memory.host_address(storage), HOST, storage.nbytes())
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            operands = tensors_in((*args, *kwargs.values()))
            if not self.device_calls and all(place_of(operand) == HOST for operand in operands):
                return op(*args, **kwargs)
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default:
                return op(*args, **kwargs)
            if _synchronises(op, args, kwargs) and any(self._on_device(operand) for operand in operands):
                refuse(str(op))
            return self._record(op, args, kwargs)

    def _on_device(self, tensor: Tensor) -> bool:
        return place_of(tensor) != HOST or id(storage_of(tensor)) in self.pool

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace == "c10d":  # every rank captures it, so it can run, and its caller needs the handle
            if op.overloadpacket in (torch.ops.c10d.send, torch.ops.c10d.recv_):
                raise NotImplementedError("The simulator cannot capture a send or a receive in a graph.")
            written = tensors_in(args)
        elif op._schema.is_mutable and op._schema.name.endswith("_") and len(op._schema.returns) <= 1:
            self.add(_replay, op, args, kwargs, [])
            return args[0] if op._schema.returns else None
        else:
            given = dict(zip((item.name for item in op._schema.arguments), args, strict=False)) | kwargs
            written = tensors_in(given.get(item.name) for item in op._schema.arguments if item.is_write)
        before = [tensor.clone() for tensor in written]
        result = _for_its_shapes(op, args, kwargs)
        for tensor, values in zip(written, before, strict=True):
            if tensor.shape == values.shape:
                tensor.copy_(values)
        made = [] if written else tensors_in((result,))
        self.release()
        for storage in map(storage_of, made):
            self.pool[id(storage)] = self._counted[id(storage)] = storage
        if op.overloadpacket in _UNFILLED:
            storage_of(result).fill_(0)  # it may index another tensor before anything has been written to it
        else:
            self.add(_replay, op, args, kwargs, made)
        return result


def _synchronises(op: Any, args: Any, kwargs: Any) -> bool:
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        masked = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        fills = op.overloadpacket is not aten.index and len(args[1]) == 1 and args[2].numel() == 1
        return masked and not (fills and place_of(args[2]) == HOST)  # torch turns that one into masked_fill_
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _for_its_shapes(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return _to_its_end(op, args, kwargs)
    except (IndexError, RuntimeError):  # its inputs have no values yet; a true fault is raised again, or at replay
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, lambda tensor: torch.zeros_like(tensor, device="cpu"), op(*args, **kwargs))


def _to_its_end(op: Any, args: Any, kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    if op.namespace == "c10d":  # gloo works in the background
        (result[-1] if isinstance(result, tuple) else result).wait()
    return result


def _replay(op: Any, args: Any, kwargs: Any, made: list[Tensor]) -> None:
    result = _to_its_end(op, args, kwargs)
    for target, values in zip(made, tensors_in((result,)), strict=False):
        target.copy_(values)


class XPUGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._recorder: Recorder | None = None
        self._pool: Any = None

    def capture_begin(self, pool: Any = None) -> None:
        if _thread.recorder:
            raise RuntimeError("A graph is already being captured.")
        self._pool = pool or (0, id(self))
        _thread.recorder = Recorder().__enter__()

    def capture_end(self) -> None:
        if _thread.recorder is None:
            raise RuntimeError("No graph is being captured.")
        self._recorder, _thread.recorder = _thread.recorder, None
        self._recorder.__exit__(None, None, None)
        self._recorder.release()

    def replay(self) -> None:
        if self._recorder is None or _thread.recorder:
            raise RuntimeError("A graph can be replayed only after its capture, and not during another's.")
        if freed := [name for storage, name in self._recorder.borrowed.items() if storage.expired()]:
            raise RuntimeError(f"This graph uses device memory that has been freed since its capture: {freed}.")
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for step in self._recorder.steps:
                step()

    def reset(self) -> None:
        self._recorder = None

    def pool(self) -> Any:
        return self._pool
