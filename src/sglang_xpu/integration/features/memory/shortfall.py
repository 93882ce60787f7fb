"""When a model does not fit in GPU memory, raises an error that says by how much, and which flags would help."""

import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_parallel, get_schedule
from sglang.srt.utils import get_available_gpu_memory

from sglang_xpu import device, settings
from sglang_xpu.integration.core import sglang_provider, vocabulary
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.memory.budget import GIB
from sglang_xpu.weights.plan import KEEP_IN_16_BITS
from sglang_xpu.weights.readers.rounding import HEAD, ROUNDED

MIN_CACHE_GIB = 0.25  # the smallest useful KV cache, which holds a few thousand tokens
# The share of a 16-bit weight's bytes that each value of --quantization saves, for a typical layer.
SAVED_SHARE = {
    flag: 1 - codec.nbytes((4096, 4096), torch.float16) / (2 * 4096 * 4096) for flag, codec in sorted(ROUNDED.items())
}


class DoesNotFit(ValueError):
    def __init__(self, free: float, weights: float, savings: dict[str, float]) -> None:
        """The arguments are in GiB. `free` is the GPU's free memory before the weights were loaded."""
        reserve = free * (1 - get_schedule().mem_fraction_static)
        missing = weights + reserve + MIN_CACHE_GIB - free
        # We double the cards until the weights would fit, up to eight times as many.
        cards = get_parallel().tp_size * 2 ** math.ceil(math.log2(weights / max(weights - missing, weights / 8)))
        advice = [
            f"--quantization {format_name} rounds the weights to {weights - saved:.1f} GiB as they load."
            for format_name, saved in savings.items()
            if saved >= missing
        ]
        advice += [
            f"--tp-size {cards} spreads the weights over {cards} cards.",
            f"--cpu-offload-gb {math.ceil(missing)} keeps that much of them in main memory, and is much slower.",
        ]
        if missing < reserve - 1:  # the reserve can give up the missing memory, and still keep 1 GiB
            fraction = math.ceil(100 * (weights + MIN_CACHE_GIB) / free) / 100
            advice.append(
                f"--mem-fraction-static {fraction} with --chunked-prefill-size 512 may just fit, for short requests."
            )
        super().__init__(
            f"sglang-xpu: this model needs {missing:.1f} GiB more than {device.current().name} has free. "
            f"Of its {free:.1f} GiB, the weights take {weights:.1f}, running them {reserve:.1f}, and the least "
            f"useful cache {MIN_CACHE_GIB}. " + " ".join(advice)
        )


def free_gib() -> float:
    return float(get_available_gpu_memory(settings.device_kind(), device.module().current_device()))


def savings_gib(model: Any, model_config: Any) -> dict[str, float]:
    """Returns the GiB that each value of --quantization would save."""
    if model_config.quantization or sglang_provider.left_to_sglang("quant"):
        return {}
    layers = [
        module
        for name, module in model.named_modules()
        if isinstance(module, LinearBase | FusedMoE) and not KEEP_IN_16_BITS.search(name)
    ]
    size = sum(weight.nbytes for layer in layers for weight in layer.parameters())
    heads = vocabulary.heads(model) if model_config.is_generation else []
    of_heads = sum(head.nbytes - HEAD.codec.nbytes(head.shape, head.dtype) for head in heads)
    return {flag: (size * share + of_heads) / GIB for flag, share in SAVED_SHARE.items()}


def _construct(construct: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Builds the model. If that fails and the weights cannot fit, raises `DoesNotFit` instead."""
    free_before = free_gib()
    try:
        return construct(model_config, *args, **kwargs)
    except RuntimeError:  # a driver that is out of memory does not always raise OutOfMemoryError
        # We size the model only after a failure, because building it on the meta device leaves meta tensors in
        # SGLang's caches.
        with torch.device("meta"):
            model = construct(model_config, *args, **kwargs)
        weights = sum(weight.nbytes for weight in model.parameters()) / GIB
        if weights > free_before * get_schedule().mem_fraction_static:
            raise DoesNotFit(free_before, weights, savings_gib(model, model_config)) from None
        raise


def _size_cache(measure: Callable[..., int], configurator: Any, pre_model_load_memory: float) -> int:
    try:
        return measure(configurator, pre_model_load_memory)
    except ValueError:
        weights = pre_model_load_memory - free_gib()
        if weights + MIN_CACHE_GIB > pre_model_load_memory * get_schedule().mem_fraction_static:
            savings = savings_gib(configurator.model, configurator.model_config)
            raise DoesNotFit(pre_model_load_memory, weights, savings) from None
        raise


UNTIL = "SGLang says how much memory is missing."

SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "around",
        reason="Weights that do not fit end in the allocator's error, which names only the last tensor.",
        until=UNTIL,
        hook=_construct,
    ),
    Seam(
        "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes",
        "self, pre_model_load_memory",
        "around",
        reason="SGLang advises a higher --mem-fraction-static even where that would leave no room for activations.",
        until=UNTIL,
        hook=_size_cache,
    ),
)
