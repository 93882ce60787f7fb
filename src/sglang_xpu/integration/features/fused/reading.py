"""SGLang's norms and linear layers, as the fused ops take them."""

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
from sglang_xpu.integration.features.quantisation.linear import QuantisedLinear
from sglang_xpu.ops.fused.layout import MOST_RANK, Gain, Linear
from sglang_xpu.ops.fused.spec import Projection

_WRAPPERS = {
    QKVParallelLinear: wrappers.QKVParallelLinearWithLoRA,
    MergedColumnParallelLinear: wrappers.MergedColumnParallelLinearWithLoRA,
    RowParallelLinear: wrappers.RowParallelLinearWithLoRA,
}


class Unfit(Exception):
    """Why a model is not fused, to follow "because"."""


class Projected(NamedTuple):
    linear: Linear
    spec: Projection
    wrapper: Any  # LoRA's, or None


def exactly(module: Any, *kinds: type) -> Any:
    """A subclass may compute anything."""
    if type(module) not in kinds:
        raise Unfit(f"the model has a {type(module).__name__}")
    return module


def gain(norm: Any) -> Gain:
    shifted = type(exactly(norm, RMSNorm, GemmaRMSNorm)) is GemmaRMSNorm
    if not shifted and (norm.variance_size_override or norm.cast_x_before_out_mul or norm.fp32_residual):
        raise Unfit("the model's norms have a rule of their own")
    return Gain(norm.weight, norm.variance_epsilon, float(shifted))


def projected(layer: Any, size: int, *widths: int) -> Projected:
    """`size` is as in a `Projection`, and `widths` are those of the slices that the layer's outputs must have."""
    base = exactly(unwrapped(layer), *_WRAPPERS)
    if base.skip_bias_add or tuple(getattr(base, "output_partition_sizes", [base.output_size])) != widths:
        raise Unfit(f"the model's {type(base).__name__} has other outputs than usual")
    method, form = base.quant_method, None
    weight: Any = functools.partial(method.apply, base, bias=base.bias)
    if isinstance(method, QuantisedLinear) and providers.choice(method.op).provider == "triton":
        held = method.slot.weight(base.bias)
        if held.columns == base.input_size:
            weight, form = held, held.format
    biased = base.bias is not None
    if layer is base or not exactly(layer, _WRAPPERS[type(base)]).set_lora:
        return Projected(Linear(weight, biased), Projection(size, form, biased), None)
    if not isinstance(layer.lora_backend, XpuLoRABackend):
        raise Unfit(f"the LoRA back end is {layer.lora_backend.name}")
    if (rank := layer.lora_b.shape[2]) > MOST_RANK:
        raise Unfit(f"the LoRA pool's rank is over {MOST_RANK}")
    if tuple(layer.lora_offsets) != (0, *itertools.accumulate(widths)):
        raise Unfit("LoRA covers only a part of one layer")
    return Projected(Linear(weight, biased, layer.lora_a, layer.lora_b), Projection(size, form, biased, rank), layer)


def replaced(prefix: str, bodies: dict[str, str]) -> tuple[Seam, ...]:
    """Records of the functions whose work the fused ops do."""
    reason = "The fused decode step does its work."
    return tuple(
        relies_on(f"{prefix}.{name}", None, reason, serves="fused", body=body) for name, body in bodies.items()
    )


SEAMS = replaced(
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
