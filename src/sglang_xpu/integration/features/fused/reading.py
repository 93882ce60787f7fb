"""Converts SGLang's norms and linear layers into the arguments that the ops of the fused decode step take."""

import functools
import itertools
from typing import Any, NamedTuple

from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from sglang.srt.lora import layers as wrappers

from sglang_xpu import providers
from sglang_xpu.integration.core.layers import unwrapped
from sglang_xpu.integration.core.seam import Seam, relies_on
from sglang_xpu.integration.features.lora.backend import XpuLoRABackend
from sglang_xpu.integration.features.quantisation.linear import QuantisedLinear, op_name
from sglang_xpu.ops.fused.layout import RANK_LIMIT, Linear, RmsNorm
from sglang_xpu.ops.fused.spec import Projection

_WRAPPERS = {
    QKVParallelLinear: wrappers.QKVParallelLinearWithLoRA,
    MergedColumnParallelLinear: wrappers.MergedColumnParallelLinearWithLoRA,
    RowParallelLinear: wrappers.RowParallelLinearWithLoRA,
}


class CannotFuse(Exception):
    """The model cannot use the fused decode step. The message is a clause that completes "because ..."."""


class LinearLayer(NamedTuple):
    linear: Linear
    spec: Projection
    wrapper: Any  # SGLang's LoRA wrapper of the layer, or None


def require_type(module: Any, *kinds: type) -> Any:
    """Returns the module if it has exactly one of these types. A subclass is refused, as it may compute anything."""
    if type(module) not in kinds:
        raise CannotFuse(f"the model has a {type(module).__name__}")
    return module


def read_norm(norm: Any) -> RmsNorm:
    shifted = type(require_type(norm, RMSNorm, GemmaRMSNorm)) is GemmaRMSNorm
    if not shifted and (norm.variance_size_override or norm.cast_x_before_out_mul or norm.fp32_residual):
        raise CannotFuse("the model's norms are not plain RMS norms")
    return RmsNorm(norm.weight, norm.variance_epsilon, float(shifted))


def read_linear(layer: Any, size: int, *widths: int) -> LinearLayer:
    """`size` becomes `Projection.size`. `widths` are the widths that the layer's output slices must have."""
    base = require_type(unwrapped(layer), *_WRAPPERS)
    if base.skip_bias_add or tuple(getattr(base, "output_partition_sizes", [base.output_size])) != widths:
        raise CannotFuse(f"the model's {type(base).__name__} has an unusual output layout")
    method, form = base.quant_method, None
    weight: Any = functools.partial(method.apply, base, bias=base.bias)
    if isinstance(method, QuantisedLinear) and len(method.slot.codecs) == 1:
        quantised = method.slot.weight(base.bias).only
        if providers.choice(op_name(quantised.codec)).provider == "triton" and quantised.columns == base.input_size:
            weight, form = quantised, quantised.codec
    biased = base.bias is not None
    if layer is base or not require_type(layer, _WRAPPERS[type(base)]).set_lora:
        return LinearLayer(Linear(weight, biased), Projection(size, form, biased), None)
    if not isinstance(layer.lora_backend, XpuLoRABackend):
        raise CannotFuse(f"the LoRA backend is {layer.lora_backend.name}")
    if (rank := layer.lora_b.shape[2]) > RANK_LIMIT:
        raise CannotFuse(f"the LoRA pool's rank is over {RANK_LIMIT}")
    if tuple(layer.lora_offsets) != (0, *itertools.accumulate(widths)):
        raise CannotFuse("LoRA covers only a part of one layer")
    return LinearLayer(Linear(weight, biased, layer.lora_a, layer.lora_b), Projection(size, form, biased, rank), layer)


def replaced_seams(prefix: str, digests: dict[str, str]) -> tuple[Seam, ...]:
    """Returns hookless seams for the functions that the fused step bypasses, so that a change in them is noticed."""
    reason = "The fused decode step does its work."
    return tuple(
        relies_on(f"{prefix}.{name}", None, reason, serves="fused", digest=digest) for name, digest in digests.items()
    )


SEAMS = replaced_seams(
    "sglang.srt",
    {
        "layers.layernorm.RMSNorm.forward_xpu": "2b9f7b83ae",
        "layers.linear.ColumnParallelLinear.forward": "2d4228fda6",
        "layers.linear.RowParallelLinear.forward": "c22c92e3e4",
        "lora.layers.ColumnParallelLinearWithLoRA.forward": "ae4f445202",
        "lora.layers.MergedColumnParallelLinearWithLoRA.forward": "ae4f445202",
        "lora.layers.RowParallelLinearWithLoRA.forward": "f46c024567",
    },
)
