"""Keeps layerwise offload within its budget of pinned memory.

On CUDA, SGLang pins each store at its exact size. On an XPU it takes them from torch's pinned pool, which rounds every
block up to a power of two, and through which torch also stages each asynchronous copy from memory that is not pinned.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from sglang_xpu.integration.core.seam import PUBLIC, Seam, relies_on
from sglang_xpu.integration.diffusion import RUNTIME
from sglang_xpu.ops.core.tiles import next_power_of_2

MANAGER = f"{RUNTIME}.managers.memory_managers.layerwise_offload.LayerwiseOffloadManager"
Sizes = dict[int, int]


def _pool_bytes(size: int) -> int:
    return size and next_power_of_2(size)


def _layer_costs(original: Callable[..., tuple[Sizes, Sizes]], manager: Any, layer_groups: Any) -> tuple[Sizes, Sizes]:
    """Each layer's cost if pinned, and how much of that it would save by staying on the checkpoint's mapping."""

    def cost(dtype: torch.dtype, weights: list[Any]) -> int:
        # A layer has one store for the contiguous weights of each type, and one for each other weight.
        flat = [item for item in weights if manager._to_local_tensor(item[1]).is_contiguous()]
        others = [[item] for item in weights if not manager._to_local_tensor(item[1]).is_contiguous()]
        return sum(_pool_bytes(original(manager, {0: {dtype: store}})[0][0]) for store in (flat, *others))

    exact, mapped = original(manager, layer_groups)
    if not manager.pin_cpu_memory:
        return exact, mapped
    costs = {layer: sum(cost(*group) for group in groups.items()) for layer, groups in layer_groups.items()}
    return costs, {layer: size and size + costs[layer] - exact[layer] for layer, size in mapped.items()}


def _book_rounding(_: None, budget: Any, storage: torch.UntypedStorage) -> None:
    """SGLang is about to give back all that it booked beyond the storage's own size."""
    rounding = _pool_bytes(storage.nbytes()) - storage.nbytes()
    budget.committed_bytes += rounding
    weakref.finalize(storage, budget.release, rounding)


def _prefetch(original: Callable[..., None], manager: Any, layer_idx: int, non_blocking: bool = True) -> None:
    """The CPU runs many layers ahead of the GPU, so staged copies would end by pinning all of them."""
    stores = (manager._consolidated_cpu_weights, manager._strided_cpu_weights)
    pinned = all(tensor.is_pinned() for store in stores for tensor in store.get(layer_idx, {}).values())
    original(manager, layer_idx, non_blocking and pinned)


EXACT = "SGLang pins memory at its exact size on an XPU."

SEAMS = (
    Seam(
        f"{MANAGER}._layer_byte_totals",
        "self, layer_groups",
        "around",
        reason="It charges the budget 1.2 GiB for a layer that pins 2 GiB.",
        until=EXACT,
        hook=_layer_costs,
    ),
    Seam(
        f"{RUNTIME}.managers.memory_managers.host_memory_budget.HostPinBudget.track_storage",
        "self, storage",
        "after",
        reason="The rounding must stay booked for as long as the store lives.",
        until=EXACT,
        hook=_book_rounding,
    ),
    Seam(
        f"{MANAGER}.prefetch_layer",
        "self, layer_idx, non_blocking",
        "around",
        reason="A layer that the budget left unpinned must be copied synchronously, as CUDA's driver does anyway.",
        until="SGLang asks for an asynchronous copy only from pinned memory.",
        hook=_prefetch,
    ),
    relies_on(f"{MANAGER}._to_local_tensor", "tensor", "Gives this rank's share of a weight."),
    Seam(f"{MANAGER}._consolidated_cpu_weights", None, "attribute", "We ask whether these are pinned.", PUBLIC),
    Seam(f"{MANAGER}._strided_cpu_weights", None, "attribute", "We ask whether these are pinned.", PUBLIC),
)
