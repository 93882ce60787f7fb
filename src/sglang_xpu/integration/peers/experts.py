"""SGLang's Triton MoE runner, and the expert kernel of Intel's wheel."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import sgl_kernel as wheel
from sglang.srt import runtime_context
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts
from sglang.srt.server_args import ServerArgs
from torch import Tensor

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.peers import Call, Peer
from sglang_xpu.ops.experts.layout import SILU, Hooks, Nonlinearity
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment


def only_for(formats: tuple[Codec, ...], prepare: Callable[..., Call]) -> Callable[..., Call | None]:
    """Restricts a peer to SiLU experts in one of these formats, with whole groups, no bias and no LoRA."""

    def prepare_if_supported(
        gate_up: Segment, down: Segment, function: Nonlinearity, hooks: Hooks | None = None, **rest: Any
    ) -> Call | None:
        plain = function == SILU and hooks is None and gate_up.bias is None and down.bias is None
        whole_groups = all(each.columns % (each.codec.group or 1) == 0 for each in (gate_up, down))
        supported = plain and whole_groups and gate_up.codec == down.codec and down.codec in formats
        return prepare(gate_up=gate_up, down=down, **rest) if supported else None

    return prepare_if_supported


@functools.cache
def _context() -> Any:
    """Returns a runtime context with default flags, because SGLang's runner reads a server's flags."""
    return runtime_context.create_context(ServerArgs(model_path="dummy"), role="scheduler")


def _triton(x: Tensor, routes: Tensor, weights: Tensor, gate_up: Segment, down: Segment, scale: float = 1.0) -> Call:
    experts, context, one_rank = down.experts, _context(), SimpleNamespace(world_size=1)
    config = MoeRunnerConfig(num_experts=experts, num_local_experts=experts, inplace=False, routed_scaling_factor=scale)
    int4_options: dict[str, Any] = {}
    codes = [weight.read()["codes"] for weight in (gate_up, down)]
    if down.codec != PLAIN:
        codes = [(each[..., ::2] | (each[..., 1::2] << 4)).contiguous() for each in codes]
        scales = {"w1_scale": gate_up.read()["scales"].contiguous(), "w2_scale": down.read()["scales"].contiguous()}
        int4_options = scales | {"use_int4_w4a16": True, "block_shape": [0, down.codec.group]}

    def call() -> Tensor:
        with runtime_context.use_context(context), context.parallel.override(tp_group=one_rank):
            return fused_experts(x, *codes, (weights, routes, None), config, **int4_options)

    return call


def _wheel(x: Tensor, routes: Tensor, weights: Tensor, gate_up: Segment, down: Segment, scale: float = 1.0) -> Call:
    inputs = x, *gate_up.tensors, *down.tensors, weights, routes
    return functools.partial(wheel.fused_experts, *inputs, activation="silu", routed_scaling_factor=scale)


def peers() -> Iterator[Peer]:
    int4 = (Int4(group) for group in (32, 64, 128))
    yield Peer("experts", "triton", only_for((PLAIN, *int4), _triton))
    if not stand_in.installed():
        yield Peer("experts", "intel_xpu", only_for((PLAIN,), _wheel))
