"""Rewrites updates in the one form that the pool holds: one rank, one scale, and whole fused modules."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from sglang_xpu.adapters.layout import Layout, Place, Target
from sglang_xpu.adapters.refusal import OTHER_MODEL, Refusal
from sglang_xpu.adapters.update import Update

_THREADS = 4  # the scheduler serves nothing during a load, and gives torch one thread


@dataclass(frozen=True)
class Packed:
    """For each target, a [..., slices * rank, inputs] and b [..., outputs, rank], on the CPU in the model's type.

    Slice s of the target's output gains scale * b[rows of s] @ a[s * rank : (s + 1) * rank]. Lower ranks and the
    slices that the adapter leaves alone are filled with zeros.
    """

    rank: int
    scale: float
    factors: dict[Target, tuple[torch.Tensor, torch.Tensor]]


def pack(updates: Sequence[Update], layout: Layout, max_rank: int | None) -> Packed:
    placed: dict[Target, list[tuple[Update, Place]]] = defaultdict(list)
    served = []
    for update in updates:
        if place := _place(update, layout):
            placed[place.target].append((update, place))
            if place.target.keys_as_values and (place.first, place.last) == (1, 2):
                placed[place.target].append((update, Place(place.target, 2, 3)))
        if place or layout.elsewhere(update.name):
            served.append(update)
    if not served:
        raise Refusal(f"none of its modules, such as {updates[0].name}, can take LoRA in this model. {OTHER_MODEL}")
    widest = max(served, key=lambda update: update.rank)
    if max_rank is not None and widest.rank > max_rank:
        raise Refusal(
            f"{widest.name} has rank {widest.rank}, and the pool holds {max_rank}. "
            f"Start the server with --max-lora-rank {widest.rank}."
        )
    # The kernels apply this scale in float32. Only a module with another one has its b multiplied, and never enlarged.
    scale = max((update.scale for update in served), key=abs) or 1.0
    if abs(scale) > torch.finfo(layout.dtype).max:
        raise Refusal(f"lora_alpha gives it a scale of {scale:g}, which is too large for {layout.dtype}. Correct it.")
    factors = {target: _allocate(target, widest.rank, layout.dtype) for target in placed}
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(lambda target: _fill(*factors[target], placed[target], scale), placed))
    return Packed(widest.rank, scale, factors)


def _place(update: Update, layout: Layout) -> Place | None:
    place = layout.find(update.name)
    if place is None:
        # Training on text leaves the b of a vision tower at zero, and such an update does nothing.
        if layout.elsewhere(update.name) or (not update.b.any() and _finite(update.a)):
            return None
        raise layout.refusal(update.name)
    expected = _shapes(place.target, update.rank, place.outputs, update.rank)
    found = list(update.a.shape), list(update.b.shape)
    if found != expected:
        raise Refusal(
            f"the factors of {update.name} have shapes {found[0]} and {found[1]}, where this model needs "
            f"{expected[0]} and {expected[1]}. {OTHER_MODEL}"
        )
    return place


def _allocate(target: Target, rank: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = _shapes(target, len(target.widths) * rank, sum(target.widths), rank)
    return torch.empty(a, dtype=dtype, device="cpu"), torch.empty(b, dtype=dtype, device="cpu")


def _shapes(target: Target, rows: int, outputs: int, rank: int) -> tuple[list[int], list[int]]:
    experts = [target.experts] if target.experts else []
    return [*experts, rows, target.inputs], [*experts, outputs, rank]


@torch.inference_mode()  # a thread does not inherit the mode in which a and b were made
def _fill(a: torch.Tensor, b: torch.Tensor, parts: list[tuple[Update, Place]], scale: float) -> None:
    slices = [index for _, place in parts for index in range(place.first, place.last)]
    if len(slices) != len(set(slices)):
        raise Refusal(f"{' and '.join(update.name for update, _ in parts)} overlap. Save one adapter at a time.")
    rank = b.shape[-1]
    if len(slices) * rank < a.shape[-2] or any(update.rank < rank for update, _ in parts):
        a.zero_()
        b.zero_()
    for update, place in parts:
        for index in range(place.first, place.last):
            a[..., index * rank : index * rank + update.rank, :] = update.a
        start = sum(place.target.widths[: place.first])
        rescaled = update.b if update.scale == scale else update.b.float() * (update.scale / scale)
        b[..., start : start + place.outputs, : update.rank] = rescaled
    if place.target.order is not None:
        b.copy_(b[..., place.target.order, :])
    # SGLang multiplies an expert's b by the scale in the model's type.
    if _finite(a) and _finite(b * scale if place.target.experts else b):
        return
    for update, _ in parts:
        if not (_finite(update.a) and _finite(update.b)):
            raise Refusal(f"{update.name} has NaN or infinity in it. Training diverged: use an earlier checkpoint.")
    raise Refusal(f"the factors of {place.target.module} are too large for {a.dtype}. Serve with --dtype bfloat16.")


def _finite(factor: torch.Tensor) -> bool:
    # A sum is the cheapest pass that no NaN or infinity survives. It can also overflow, hence the second look.
    return math.isfinite(factor.sum().item()) or bool(factor.isfinite().all())
