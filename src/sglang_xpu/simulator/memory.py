"""Where a tensor lives. All memory is the host's; a mark on the storage says whose it stands for, so views share it."""

import math
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.simulator import allocator, cards

HOST = -1  # a place is this or a GPU's index, as in `Tensor.get_device`

_LARGE = 1 << 20  # elements
_LAZY_FROM_BYTES: dict[Any, int] = {torch.zeros: 1 << 24, torch.empty: 1 << 30}
_MAP_NORESERVE = 0x4000  # or Linux would refuse more than the machine has

storage_of: Callable[[Tensor], Any] = torch._C.TensorBase.untyped_storage
host_address: Callable[[Any], int] = torch.UntypedStorage.data_ptr
_resize: Callable[[Any, int], Any] = torch.UntypedStorage.resize_
_storage_from_pointer: Callable[..., Any] = torch._C._construct_storage_from_data_pointer


def place_of(tensor: Tensor) -> int:
    try:
        return storage_of(tensor).__dict__.get("simulated_place", HOST)
    except NotImplementedError:  # sparse tensors have no storage
        return HOST


def place_of_storage(storage: Any) -> int:
    return storage.__dict__.get("simulated_place", HOST)


def put(tensor: Tensor, place: int) -> None:
    if tensor.dtype in (torch.float64, torch.complex128):
        cards.need_float64()
    _count(storage_of(tensor), place)


def _count(storage: Any, place: int) -> None:
    marks = storage.__dict__
    counted = marks.get("simulated_allocation")
    if (counted is None or counted.size != storage.nbytes()) and "simulated_alias" not in marks:
        marks["simulated_allocation"] = allocator.Allocation(place, storage.nbytes())
    marks["simulated_place"] = place


def stop_counting(storage: Any) -> None:
    storage.__dict__.pop("simulated_allocation", None)


def resize_storage(storage: Any, size: int) -> Any:
    _resize(storage, size)
    if (place := place_of_storage(storage)) != HOST:
        _count(storage, place)
    return storage


def is_pinned(tensor: Tensor) -> bool:
    return "simulated_pin" in storage_of(tensor).__dict__


def pin(tensor: Tensor) -> Tensor:
    storage_of(tensor).__dict__["simulated_pin"] = True
    return tensor


def place_named(device: Any) -> int:
    """The place that a `device` argument stands for. Devices that we do not imitate count as the host."""
    if isinstance(device, int):
        return cards.checked(device)
    device = torch.device(device)
    if device.type != "xpu":
        return HOST
    return cards.selected.index if device.index is None else cards.checked(device.index)


def storage_at(address: int, place: int, size: int) -> Any:
    """A storage over memory that another owns, by its address on the host."""
    storage = _storage_from_pointer(address, torch.device("cpu"), size)
    storage.__dict__.update(simulated_place=place, simulated_alias=True)
    return storage


def is_alias(storage: Any) -> bool:
    return "simulated_alias" in storage.__dict__


def name_of(place: int) -> str:
    return "cpu" if place == HOST else f"xpu:{place}"


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value:
            found += tensors_in(value)
    return found


def construct(function: Callable[..., Tensor], place: int, *args: Any, **kwargs: Any) -> Tensor:
    """`torch.zeros` and its kin, which fail before they touch memory that the card does not have.

    SGLang fills a card with cache, so a large tensor of zeros takes real memory only where it is written.
    """
    shape = kwargs.get("size", args[0] if args and isinstance(args[0], (tuple, list)) else args)
    if math.prod(shape) >= _LARGE and kwargs.keys() <= {"size", "fill_value", "dtype", "device"}:
        like = function(*args, **kwargs | {"device": "meta"})
        allocator.require(place, like.nbytes)
        if like.nbytes >= _LAZY_FROM_BYTES.get(function, math.inf):
            pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return torch.frombuffer(pages, dtype=like.dtype, count=math.prod(like.shape)).view(like.shape).detach()
    return function(*args, **kwargs)
