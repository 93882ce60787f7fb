"""Where a tensor lives. All memory is the host's; a mark on the storage says whose it stands for, so views share it."""

import math
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.simulator import cards

HOST = -1  # a place is this or a GPU's index, as in `Tensor.get_device`

_LAZY_FROM_BYTES = 1 << 24

storage_of: Callable[[Tensor], Any] = torch._C.TensorBase.untyped_storage
_storage_from_pointer: Callable[..., Any] = torch._C._construct_storage_from_data_pointer


def place_of(tensor: Tensor) -> int:
    try:
        return storage_of(tensor).__dict__.get("simulated_place", HOST)
    except NotImplementedError:  # sparse tensors have no storage
        return HOST


def put(tensor: Tensor, place: int) -> None:
    if tensor.dtype in (torch.float64, torch.complex128):
        cards.need_float64()
    storage_of(tensor).__dict__["simulated_place"] = place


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


def storage_at(address: int, device: torch.device, size: int) -> Any:
    """A storage over memory that another owns."""
    place = place_named(device)
    storage = _storage_from_pointer(address, device if place == HOST else torch.device("cpu"), size)
    storage.__dict__.update(simulated_place=place, simulated_alias=True)
    return storage


def is_alias(tensor: Tensor) -> bool:
    return "simulated_alias" in storage_of(tensor).__dict__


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


def zeros(*args: Any, **kwargs: Any) -> Tensor:
    """`torch.zeros`, except that a large one takes memory only where it is written: SGLang fills a card with cache."""
    if kwargs.keys() <= {"size", "dtype", "device"}:
        described: dict[str, Any] = kwargs | {"device": "meta"}
        like = torch.empty(*args, **described)
        if like.nbytes >= _LAZY_FROM_BYTES:
            pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
            return torch.frombuffer(pages, dtype=like.dtype, count=math.prod(like.shape)).view(like.shape).detach()
    return torch.zeros(*args, **kwargs)
