"""Runs a model's decoder layers with the fused ops. `ops/fused/kernels/dispatch.py` lists each op's launches."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.integration.features.fused.blocks import Attention, Block, GatedDeltaNet, Layer, Mlp, Moe
from sglang_xpu.ops.fused.layout import Pending, RmsNorm
from sglang_xpu.ops.fused.spec import FusedBlockSpec, FusedGdn, FusedMoe, FusedNorm, FusedQkv, FusedSwiglu, Projection
from sglang_xpu.ops.lora.layout import Routing
from sglang_xpu.providers import serve


def run_layer(
    layer: Layer, pending: Pending, positions: Tensor, batch: Any, routing: Routing | None
) -> tuple[Pending, Tensor]:
    """Returns the layer's output, and its input as one tensor, which is what a draft model captures.

    Each op begins by finishing the block before it, so a block's output projection stays pending until the next op.
    """
    attention, norm = layer.attention, layer.attention_norm
    if isinstance(attention, Attention):
        qkv_proj, rope = attention.qkv_proj.linear, attention.rope()
        qkv, layer_input = serve("fused.qkv")(pending, norm, routing, qkv_proj, rope, _text_positions(positions))
        x = attention.attend(qkv, batch)
        pending = Pending(x, attention.out_proj.linear, layer_input)
    elif isinstance(attention, GatedDeltaNet):
        qkvz_proj, ba_proj = attention.qkvz_proj.linear, attention.ba_proj.linear
        qkvz, ba, layer_input = serve("fused.gdn")(pending, norm, routing, qkvz_proj, ba_proj)
        x = attention.delta_rule(qkvz, ba, batch)
        pending = Pending(x, attention.out_proj.linear, layer_input)
    else:
        x, layer_input = serve("fused.norm")(pending, norm, routing)
        pending = Pending(attention.forward(x, positions, batch), None, layer_input)

    mlp, norm = layer.mlp, layer.mlp_norm
    if isinstance(mlp, Mlp):
        x, residual = serve("fused.swiglu")(pending, norm, routing, mlp.gate_up_proj.linear)
        pending = Pending(x, mlp.out_proj.linear, residual)
    elif isinstance(mlp, Moe):
        x, logits, shared, residual = serve("fused.moe")(pending, norm, routing, mlp.router.linear, mlp.shared)
        routed = mlp.experts(x, logits)
        if mlp.out_proj:
            pending = Pending(shared, mlp.out_proj.linear, residual, routed)
        else:
            pending = Pending(routed, None, residual)
    else:
        x, residual = serve("fused.norm")(pending, norm, routing)
        pending = Pending(mlp.forward(x, positions, batch), None, residual)
    return pending, layer_input


def _text_positions(positions: Tensor) -> Tensor:
    """Returns one position for each token. A generated token is text, so multimodal rope's three axes agree on it."""
    return positions[0] if positions.dim() == 2 else positions


def run(
    layers: Sequence[Layer],
    final_norm: RmsNorm,
    embeddings: Tensor,
    positions: Tensor,
    batch: Any,
    routing: Routing | None,
    captured: Container[int],
) -> tuple[Tensor, list[Tensor]]:
    """Returns the model's normed output, and the inputs of the `captured` layers. No later op writes to those."""
    pending, captures = Pending(embeddings.contiguous()), []
    for index, layer in enumerate(layers):
        pending, layer_input = run_layer(layer, pending, positions, batch, routing)
        if index in captured:
            captures.append(layer_input)
    return serve("fused.norm")(pending, final_norm, routing)[0], captures


def specs(layers: Sequence[Layer], final_norm: RmsNorm, dtype: torch.dtype) -> Iterator[FusedBlockSpec]:
    """Yields the spec of each op that `run` calls."""
    out_proj, addends = None, 0
    for layer in layers:
        for norm, block in (layer.attention_norm, layer.attention), (layer.mlp_norm, layer.mlp):
            yield _spec(block, (dtype, len(norm.weight), norm.shift, out_proj, addends))
            out_proj = block.out_proj.spec if block.out_proj else None
            addends = 2 if isinstance(block, Moe) and out_proj else 1
    yield FusedNorm(dtype, len(final_norm.weight), final_norm.shift, out_proj, addends)


def _spec(block: Block, common: tuple[torch.dtype, int, float, Projection | None, int]) -> FusedBlockSpec:
    """`common` holds the fields of a `FusedBlockSpec`."""
    if isinstance(block, Attention):
        size, cache, neox, q_norm, _, gated = block.rope()
        qk_shift = q_norm.shift if q_norm else None
        return FusedQkv(*common, block.qkv_proj.spec, size, cache.shape[1], neox, qk_shift, gated, cache.dtype)
    if isinstance(block, GatedDeltaNet):
        return FusedGdn(*common, block.qkvz_proj.spec, block.ba_proj.spec)
    if isinstance(block, Mlp):
        return FusedSwiglu(*common, block.gate_up_proj.spec)
    if isinstance(block, Moe):
        return FusedMoe(*common, block.router.spec, block.shared_proj.spec if block.shared_proj else None)
    return FusedNorm(*common)
