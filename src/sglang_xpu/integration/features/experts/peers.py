"""SGLang's Triton expert runner, Marlin on CUDA, and Intel's wheel. Each is timed on SiLU experts with no adapter."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import sgl_kernel as wheel
import torch
from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm
from sglang.kernels.ops.quantization.gptq_marlin_repack import gptq_marlin_repack
from sglang.srt import runtime_context
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts
from sglang.srt.layers.quantization.marlin_utils import marlin_moe_permute_scales
from sglang.srt.server_args import ServerArgs
from torch import Tensor

from sglang_xpu import device
from sglang_xpu.integration.core import marlin, stand_in
from sglang_xpu.integration.core.peers import Call, Peer
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.experts.layout import SILU, Hooks, Nonlinearity
from sglang_xpu.ops.quant.layout import PLAIN, Format, Weight
from sglang_xpu.providers import serve

MARLIN_BLOCKS = (8, 16, 32, 48, 64)


def _for(formats: tuple[Format, ...], prepare: Callable[..., Call]) -> Callable[..., Call | None]:
    def if_suited(
        gate_up: Weight, down: Weight, function: Nonlinearity, hooks: Hooks | None = None, **rest: Any
    ) -> Call | None:
        plain = function == SILU and hooks is None and gate_up.bias is None and down.bias is None
        whole = all(each.columns % (each.format.group or 1) == 0 for each in (gate_up, down))
        suited = plain and whole and gate_up.format == down.format and down.format in formats
        return prepare(gate_up=gate_up, down=down, **rest) if suited else None

    return if_suited


@functools.cache
def _context() -> Any:
    """The runner reads a server's flags."""
    return runtime_context.create_context(ServerArgs(model_path="dummy"), role="scheduler")


def _triton(x: Tensor, routes: Tensor, weights: Tensor, gate_up: Weight, down: Weight, scale: float = 1.0) -> Call:
    count, context, alone = len(down.codes), _context(), SimpleNamespace(world_size=1)
    config = MoeRunnerConfig(num_experts=count, num_local_experts=count, inplace=False, routed_scaling_factor=scale)
    packed: dict[str, Any] = {}
    if gate_up.scales is not None and down.scales is not None:
        scales = {"w1_scale": gate_up.scales.mT.contiguous(), "w2_scale": down.scales.mT.contiguous()}
        packed = scales | {"use_int4_w4a16": True, "block_shape": [0, down.format.group]}

    def call() -> Tensor:
        with runtime_context.use_context(context), context.parallel.override(tp_group=alone):
            return fused_experts(x, gate_up.codes, down.codes, (weights, routes, None), config, **packed)

    return call


def _for_marlin(weight: Weight) -> tuple[Tensor, Tensor]:
    """Our codes, read as words and transposed, are GPTQ's."""
    sizes, unordered = (weight.columns, weight.outputs), weight.codes.new_empty(0, dtype=torch.int32)
    codes = [gptq_marlin_repack(each.view(torch.int32).T.contiguous(), unordered, *sizes, 4) for each in weight.codes]
    return torch.stack(codes), marlin_moe_permute_scales(weight.scales, *sizes, weight.format.group)


def _marlin(x: Tensor, routes: Tensor, weights: Tensor, gate_up: Weight, down: Weight, scale: float = 1.0) -> Call:
    """Its two products at SGLang's settings. Our align, activation and sum stand for those of NVIDIA's sgl_kernel."""
    count, pairs, top_k = len(down.codes), routes.numel(), routes.shape[1]
    block = next((size for size in MARLIN_BLOCKS if pairs < 0.9 * count * size), MARLIN_BLOCKS[-1])
    blocks = min(pairs, cdiv(pairs, block) + count)
    aligned = routes.new_empty(blocks * block), routes.new_empty(blocks), routes.new_empty(1)
    locks = routes.new_zeros(4 * device.module().get_device_properties(x.device).multi_processor_count)
    first, second = _for_marlin(gate_up), _for_marlin(down)

    def product(rows: Tensor, packed: tuple[Tensor, Tensor], outputs: int, last: bool) -> Tensor:
        return moe_wna16_marlin_gemm(
            rows, rows.new_empty(pairs, outputs), packed[0], None, packed[1], None, None, None, None,
            locks, *aligned, weights,
            moe_block_size=block, top_k=1 if last else top_k, mul_topk_weights=last, is_ep=False, b_q_type=marlin.INT4,
            size_m=len(rows), size_n=outputs, size_k=rows.shape[1],
            use_atomic_add=True, use_fp32_reduce=True, expert_ids_are_sorted=True,
        )  # fmt: skip

    def call() -> Tensor:
        inner, out = x.new_empty(pairs, down.columns), torch.empty_like(x)
        serve("moe.align")(routes, count, block, *aligned)
        serve("activation")(product(x, first, gate_up.outputs, last=False), inner, "silu")
        serve("moe.sum")(product(inner, second, down.outputs, last=True).unflatten(0, routes.shape), out, scale)
        return out

    return call


def _wheel(x: Tensor, routes: Tensor, weights: Tensor, gate_up: Weight, down: Weight, scale: float = 1.0) -> Call:
    inputs = x, gate_up.codes, down.codes, weights, routes
    return functools.partial(wheel.fused_experts, *inputs, activation="silu", routed_scaling_factor=scale)


def peers() -> Iterator[Peer]:
    int4 = Format("int4", 64), Format("int4", 128)
    yield Peer("experts", "triton", _for((PLAIN, Format("int4", 32), *int4), _triton))
    if device.current().kind == "cuda":
        yield Peer("experts", "marlin", _for(int4, _marlin))
    if not stand_in.installed():
        yield Peer("experts", "intel_xpu", _for((PLAIN,), _wheel))
