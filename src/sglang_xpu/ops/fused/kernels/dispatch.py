"""Launches the kernels of the fused decode step. `reference` says what each op computes.

A projection has a matmul, a LoRA shrink (a @ x), and an epilogue that sums the matmul's split-K parts and adds the LoRA
expand. To save launches, the shrink and the epilogue run inside neighbouring kernels:

| Projection | Its matmul | Its shrink runs in | Its epilogue runs in |
|---|---|---|---|
| Before the norm | Ours | Extra programs of the matmul kernel | The norm kernel |
| Before the norm | External | A launch of its own | The norm kernel |
| After the norm | Our row kernel | The norm kernel | One kernel with the matmul, and rope or SwiGLU |
| After the norm | Our tile kernel, or external | The norm kernel | The rope or SwiGLU kernel |
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.fused.kernels import plans
from sglang_xpu.ops.fused.layout import RANK_LIMIT, TOKEN_LIMIT, Linear, RmsNorm, Rotation
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.ops.quant.kernels import dispatch as quant
from sglang_xpu.ops.quant.kernels import plans as quant_plans
from sglang_xpu.ops.quant.kernels.plans import arguments
from sglang_xpu.weights.weight import Segment

Pair = tuple[Tensor, Tensor]
_NO_WEIGHT = (None,) * 5  # in place of `arguments(weight)`, which is codes, scales, zeros, order and bias


class Update(NamedTuple):
    """The tensors of a layer's LoRA update. `low` is the workspace that the shrink writes and the expand reads."""

    a: Tensor | None = None
    b: Tensor | None = None
    low: Tensor | None = None
    rows: Tensor | None = None  # `Routing.rows`
    max_rank: int = 0  # 0 if there is no update
    slices: int = 0

    @property
    def for_expand(self) -> tuple[Tensor | None, ...]:
        return self.b, self.low, self.rows


_NO_UPDATE = Update()


def _update(x: Tensor, layer: Linear | None, routing: Routing | None) -> Update:
    if layer is None or routing is None or layer.a is None or layer.b is None:
        return _NO_UPDATE
    if (max_rank := layer.b.shape[2]) > RANK_LIMIT:
        raise ValueError(f"The fused kernels take a rank of {RANK_LIMIT} at most, not {max_rank}.")
    routing.check(tokens := x.shape[0])
    low = x.new_empty((tokens, plans.SPLITS * (a_rows := layer.a.shape[1]) + plans.TAIL), dtype=torch.float32)
    return Update(layer.a, layer.b, low, routing.rows, max_rank, a_rows // max_rank)


def _uses_row_kernel(tokens: int) -> bool:
    return tokens <= quant_plans.limits()[0]


def _matmul(x: Tensor, layer: Linear, update: Update = _NO_UPDATE) -> tuple[Tensor, int]:
    """Runs the layer's matmul, and with an `update` its LoRA shrink too.

    Returns the result, and the number of float32 split-K parts that it consists of, or 0 if it is already summed.
    """
    weight, (tokens, inputs) = layer.weight, x.shape
    if not isinstance(weight, Segment):
        if update.max_rank:
            launch, jobs = plans.shrink(update.max_rank)
            launch((tokens * jobs,), x, update.a, update.rows, update.low, inputs)
        return weight(x), 0
    if inputs != weight.columns:
        raise ValueError(f"The weight has {weight.columns} columns, and its input {inputs}.")
    tiled, outputs = not _uses_row_kernel(tokens), weight.outputs
    if not (tiled or update.max_rank):
        return quant.linear(x, weight), 0
    launch, jobs, plan = plans.matmul(weight.codec, inputs, x.dtype, tiled, update.max_rank)
    blocks, jobs, shrink_args = cdiv(outputs, plan.outputs), jobs * tokens, (x, update.a, update.rows, update.low)
    if not tiled:
        out = x.new_empty((tokens, outputs))
        launch((jobs + tokens * blocks,), *shrink_args, out, *arguments(weight), outputs, plan.units, tokens, jobs)
        return out, 0
    parts = plan.splits(blocks)
    out = x.new_empty((parts, tokens, outputs), dtype=torch.float32)
    launch((jobs + parts * blocks,), *shrink_args, out, *arguments(weight), outputs, plan.units, tokens, parts)
    return out, parts


def _norm(
    x: Tensor,
    before: Linear | None,
    residual: Tensor | None,
    gain: RmsNorm,
    routing: Routing | None,
    after: Linear | None,
) -> tuple[Tensor, Tensor, Update, int]:
    """Runs the projection before the norm, and the norm kernel.

    Returns the norm's output, the new residual, the LoRA update of `after`, whose shrink is done, and the number of
    programs that shared each row.
    """
    if (tokens := x.shape[0]) > TOKEN_LIMIT:
        raise ValueError(f"The fused kernels take {TOKEN_LIMIT} tokens at most, not {tokens}.")
    x, previous, following = x.contiguous(), _update(x, before, routing), _update(x, after, routing)
    # If several programs share a row, they compute its RMS factor without the LoRA update, and the factor is corrected
    # after the next matmul. That needs a layer with no bias, and a dtype in which the row cannot overflow meanwhile.
    correctable = after is not None and not after.biased and x.dtype != torch.float16
    owners = plans.SPLITS if previous.max_rank and following.max_rank and correctable else 1
    width, max_rank = gain.weight.shape[0], previous.max_rank or following.max_rank
    projected, parts = (x, 0) if before is None else _matmul(x, before, previous)
    out, stream = x.new_empty((tokens, width)), x.new_empty((tokens, width))
    launch, programs = plans.norm(width, gain.shift, parts > 0, following.slices, max_rank, owners)
    rows = previous.rows if previous.max_rank else following.rows
    inputs = projected, previous.b, previous.low, rows, residual, gain.weight
    launch((tokens, programs), *inputs, out, stream, following.a, following.low, parts, gain.eps)
    return out, stream, following, owners


def _epilogue_inputs(x: Tensor, layer: Linear, may_matmul: bool) -> tuple[tuple[Any, ...], Any, int]:
    """Prepares the input of the rope or SwiGLU kernel, and runs the matmul first if that kernel will not include it.

    Returns the kernel's first arguments, the weight's format and columns if the kernel includes the matmul, and the
    number of split-K parts that it must sum.
    """
    weight = layer.weight
    if may_matmul and isinstance(weight, Segment) and _uses_row_kernel(x.shape[0]):
        return (x, *arguments(weight)), (weight.codec, weight.columns), 0
    projected, parts = _matmul(x, layer)
    return (projected, *_NO_WEIGHT), None, parts


def norm(x: Tensor, before: Linear | None, residual: Tensor | None, gain: RmsNorm, routing: Routing | None) -> Pair:
    return _norm(x, before, residual, gain, routing, None)[:2]


def qkv(
    x: Tensor,
    before: Linear | None,
    residual: Tensor | None,
    gain: RmsNorm,
    routing: Routing | None,
    after: Linear,
    rotation: Rotation,
) -> Pair:
    heads, kv_heads, positions, cache, neox, *norms = rotation  # `norms` is the QK norm's weights and eps
    x, residual, update, owners = _norm(x, before, residual, gain, routing, after)
    normed, size, all_heads = rotation.q_weight is not None, cache.shape[1], heads + 2 * kv_heads
    source, weight, parts = _epilogue_inputs(x, after, may_matmul=not normed)
    launch, units = plans.rope(weight, parts > 0, update.max_rank, owners, size, neox, normed)
    out, blocks = x.new_empty((x.shape[0], all_heads * size)), all_heads * cdiv(size // 2, launch.constants["PAIRS"])
    launch(
        (x.shape[0], blocks), *source, *update.for_expand, units, parts, out, heads, kv_heads, positions, cache, *norms
    )
    return out, residual


def swiglu(
    x: Tensor,
    before: Linear | None,
    residual: Tensor | None,
    gain: RmsNorm,
    routing: Routing | None,
    after: Linear,
    width: int,
) -> Pair:
    x, residual, update, owners = _norm(x, before, residual, gain, routing, after)
    source, weight, parts = _epilogue_inputs(x, after, may_matmul=True)
    launch, units = plans.swiglu(weight, parts > 0, update.max_rank, owners)
    out = x.new_empty((x.shape[0], width))
    launch((x.shape[0], cdiv(width, launch.constants["PAIRS"])), *source, *update.for_expand, units, parts, out, width)
    return out, residual
