"""Runs torch's functions on "xpu" tensors on the CPU, and enforces a real device's rules on where operands may be.

A tensor's *place* is the index of its simulated GPU, or `HOST` for the CPU.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from sglang_xpu.simulator import addresses, cards, custom_ops, faults, graphs, memory, onednn
from sglang_xpu.simulator.memory import HOST, place_name, place_of, storage_of, tensors_in

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_CPU = torch.device("cpu")
_DEVICES = [torch.device("xpu", index) for index in range(cards.COUNT)]
_CONSTRUCTORS = _device_constructors()
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_FROM_SIZES = {torch.empty, torch.zeros, torch.ones, torch.full}


def _tensor_members(names: str) -> list[Any]:
    members = [getattr(Tensor, name) for name in names.split()]
    return [member if callable(member) else member.__get__ for member in members]


# These functions read metadata or make a view, so they need no device check and allocate nothing.
_PASS_THROUGH = {torch.device, torch._has_compatible_shallow_copy_type, torch._C._nn._parse_to, Tensor.data.__set__}  # type: ignore[attr-defined]
_PASS_THROUGH.update(_tensor_members("shape dtype ndim size stride dim numel is_contiguous element_size __len__"))
_PASS_THROUGH.update(
    _tensor_members("is_cuda is_meta requires_grad untyped_storage storage_offset is_floating_point __hash__")
)
_PASS_THROUGH.update(
    _tensor_members("view view_as expand expand_as unsqueeze squeeze transpose t permute detach data is_set_to")
)

_INDEXING = {Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put_, Tensor.index_put}
# These functions take only a shape or split points from their second tensor, which may be on any device.
_MIXED_DEVICES_ALLOWED = {Tensor.reshape_as, Tensor.resize_as_, Tensor.tensor_split, torch.tensor_split}


def _overrides_functions(kind: Any) -> bool:
    return kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl


class Simulation(TorchFunctionMode):
    """The torch function mode that sees every torch call, checks where its operands are, and places its results."""

    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        if any(map(_overrides_functions, types)) and torch._C._is_torch_function_enabled():
            return NotImplemented  # torch then calls the subclass's own override, and this mode sees what that does
        kwargs = kwargs or {}
        if func in _PASS_THROUGH:
            return func(*args, **kwargs)
        if handler := _HANDLERS.get(func):
            return handler(func, *args, **kwargs)
        if func in _CONSTRUCTORS or "device" in kwargs or "pin_memory" in kwargs:
            return _create(func, args, dict(kwargs))
        operands = tensors_in((*args, *kwargs.values()))
        places = [place_of(operand) for operand in operands]
        if max(places, default=HOST) == HOST:
            return func(*args, **kwargs)
        if implementation := custom_ops.xpu_implementation(func):
            with self:
                return implementation(*args, **kwargs)
        return _run_on(
            onednn.IMITATIONS.get(func, func),
            args,
            kwargs,
            operands,
            _result_place(func, args, kwargs, operands, places),
        )


def _result_place(func: Function, args: Arguments, kwargs: Keywords, operands: list[Tensor], places: list[int]) -> int:
    """Returns the place of the result. Raises as torch does if the operands' devices cannot be mixed."""
    if graphs.capturing() and func in (Tensor.__getitem__, Tensor.__setitem__):
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        if any(isinstance(part, list) for part in parts):
            graphs.forbid_in_capture("Uploading a list of indices")
    if min(places) == max(places):
        return places[0]
    if func in _MIXED_DEVICES_ALLOWED:
        return places[0]
    if func is torch._foreach_copy_:
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        graphs.check_transfer(operands, blocking=not non_blocking)
        return places[0]
    if func in _INDEXING:
        graphs.check_transfer([operand for operand in operands if operand.ndim], blocking=True)
        indices = [index for index in tensors_in(args[1:2]) if index.ndim]
        if not indices:  # slices and numbers only: a view, or a copy into one
            return places[0]
        for index in indices:
            if place_of(index) not in (HOST, places[0]):
                raise RuntimeError(
                    f"indices should be either on cpu or on the same device as the indexed tensor "
                    f"({place_name(places[0])}), but got {place_name(place_of(index))}"
                )
        operands = [operands[0], *tensors_in(args[2:])]
    # torch treats a zero-dimensional CPU tensor as a scalar, which any device accepts.
    found = {place_of(operand) for operand in operands if operand.ndim or place_of(operand) != HOST}
    if len(found) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{place_name(max(found))} and {place_name(min(found))}! (in {getattr(func, '__name__', func)})"
        )
    return max(found)


def _run_on(func: Function, args: Arguments, kwargs: Keywords, operands: list[Tensor], place: int) -> Any:
    """Calls `func` on the CPU, and marks the tensors that it returns as being on `place`.

    A result that shares its storage with a CPU tensor among `operands` stays on the CPU.
    """
    result = graphs.call_on_device(func, args, kwargs)
    if place != HOST:
        for tensor in tensors_in((result,)):
            if place_of(tensor) != HOST or not any(storage_of(tensor) is storage_of(other) for other in operands):
                memory.set_place(tensor, place)
    return result


def _create(func: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Runs a function that may take a `device` or `pin_memory` argument, such as `torch.zeros`."""
    operands = tensors_in((*args, *kwargs.values()))
    device = kwargs.get("device")
    if device is None and func in _CONSTRUCTORS and torch._C._len_torch_function_stack():
        default = torch._C._get_function_stack_at(0)  # `with torch.device(...)` is always at the bottom
        device = default.device if isinstance(default, DeviceContext) else None
    source = args[0] if args and isinstance(args[0], Tensor) else kwargs.get("out")
    if device is not None:
        place = memory.parse_place(device)
    elif source is not None and (func not in _CONSTRUCTORS or func in _FROM_DATA or "out" in kwargs):
        place = place_of(source)
    else:
        place = HOST
    pinned = kwargs.pop("pin_memory", False)
    if place == HOST:
        if func in _FROM_DATA and any(place_of(operand) != HOST for operand in operands):
            graphs.forbid_in_capture("A copy to the host")
            return func(*args, **kwargs).clone()
        result = func(*args, **kwargs)
        return memory.pin(result) if pinned else result
    if pinned:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    kwargs["device"] = _CPU
    if func in _FROM_DATA and (source is None or func is Tensor.new_tensor or place_of(source) != place):
        graphs.forbid_in_capture("A blocking copy from the host")
        return _run_on(Tensor.clone, (func(*args, **kwargs),), {}, [], place)
    if func in _FROM_SIZES and not graphs.capturing():
        return _run_on(memory.construct, (func, place, *args), kwargs, [], place)
    return _run_on(func, args, kwargs, [], place)


def _to(func: Function, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    """Implements `Tensor.to`. A move between places is a copy on the CPU, marked with the new place."""
    target = args[0] if args else kwargs.get("other", kwargs.get("tensor"))
    if isinstance(target, int):
        args = (_DEVICES[cards.check_index(target)], *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = _DEVICES[cards.check_index(kwargs["device"])]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    origin = place = place_of(tensor)
    if isinstance(target, Tensor):
        place = place_of(target)
    elif device is not None:
        place = memory.parse_place(device)
    options: Keywords = {"device": device if place == HOST else _CPU, "dtype": dtype, "copy": copy or place != origin}
    if memory_format is not None:
        options["memory_format"] = memory_format
    if place == origin == HOST:
        return tensor.to(**options)
    if place == HOST:
        graphs.forbid_in_capture("A copy to the host")
        if not non_blocking:
            faults.wait()
        return tensor.to(**options)
    graphs.check_transfer([tensor], blocking=not non_blocking)
    return _run_on(Tensor.to, (tensor,), options, [], place)


def _xpu(func: Function, tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    return _to(func, tensor, "xpu" if device is None else device, non_blocking=non_blocking)


def _numpy(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("force"):
        tensor = _to(func, tensor, _CPU)
    if place_of(tensor) != HOST:
        raise TypeError(
            f"can't convert {place_name(place_of(tensor))} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return func(tensor, *args, **kwargs)


def _tolist(func: Function, tensor: Tensor) -> Any:
    if place_of(tensor) != HOST:
        graphs.forbid_in_capture("Tensor.tolist")
        faults.wait()
    return func(tensor)


def _pin(func: Function, tensor: Tensor, device: Any = None) -> Tensor:
    if place_of(tensor) != HOST:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())


def _repr(func: Function, tensor: Tensor, **kwargs: Any) -> str:
    text = func(tensor, **kwargs)
    return text if place_of(tensor) == HOST else f"{text[:-1]}, device='{place_name(place_of(tensor))}')"


def _copy(func: Function, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    operands = tensors_in((target, source))
    places = {place_of(operand) for operand in operands}
    if places == {HOST}:
        return func(target, source)
    graphs.check_transfer(operands, blocking=not non_blocking)
    return graphs.call_on_device(func, (target, source), {})


def _one_hot(func: Function, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Keeps `one_hot` usable during graph capture.

    The CPU's version reads its input to validate it, which would count as a synchronisation. A GPU's version reads the
    input only if `num_classes` is not given.
    """
    if num_classes < 0 or not graphs.capturing():
        return _run_on(func, (tensor, num_classes), {}, [], place_of(tensor))
    with Simulation():
        return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _device_attribute(value: Callable[[int], Any]) -> Function:
    """Makes a handler that returns `value(place)` for a tensor on a GPU, and torch's own answer for a CPU tensor."""
    return lambda func, tensor: func(tensor) if (place := place_of(tensor)) == HOST else value(place)


# Functions that need their own implementation. Each handler takes torch's function, and then the call's arguments.
_HANDLERS: dict[Any, Function] = {
    Tensor.device.__get__: _device_attribute(_DEVICES.__getitem__),
    Tensor.is_xpu.__get__: _device_attribute(lambda place: True),  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: _device_attribute(lambda place: False),  # type: ignore[attr-defined]
    Tensor.get_device: _device_attribute(int),
    Tensor.data_ptr: addresses.tensor_data_ptr,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cpu: lambda func, tensor, **kwargs: _to(func, tensor, _CPU, **kwargs),
    Tensor.xpu: _xpu,
    Tensor.copy_: _copy,
    torch.nn.functional.one_hot: _one_hot,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.tolist: _tolist,
    Tensor.__repr__: _repr,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: lambda func, tensor, device=None: memory.is_pinned(tensor),
}


def install() -> None:
    """Enters `Simulation` in this thread and in every new thread, because torch's modes are thread-local."""
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_simulated(thread: threading.Thread) -> None:
        with Simulation():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_simulated  # type: ignore[attr-defined]
    torch.UntypedStorage.resize_ = memory.resize_storage  # type: ignore[method-assign, assignment]
    addresses.install()
    custom_ops.install()
    Simulation().__enter__()
