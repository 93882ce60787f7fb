"""Every peft adapter is served as peft computes it, or refused when it loads."""

from collections.abc import Callable
from typing import Any

from sglang_xpu.adapters.layout import layer_of
from sglang_xpu.host import adapter_loading
from sglang_xpu.host.adapter_layout import layout_of
from sglang_xpu.host.seam import Seam

MANAGER = "sglang.srt.lora.lora_manager.LoRAManager"
UNTIL = "SGLang honours or refuses every option and tensor of an adapter."


def _sizes(
    get_hidden_dim: Callable[..., Any],
    module_name: str,
    config: Any,
    base_model: Any,
    layer_idx: int,
    lora_added_vocab_size: int = 0,
) -> Any:
    kind, routed = module_name.removesuffix("_moe"), module_name.endswith("_moe")
    alike = [item for item in layout_of(base_model).targets if item.kind == kind and bool(item.experts) == routed]
    if not alike:
        return get_hidden_dim(module_name, config, base_model, layer_idx, lora_added_vocab_size)
    # The pool asks about layers that lack the module too, and never reads those buffers.
    target = next((item for item in alike if layer_of(item.module) == layer_idx), alike[0])
    return target.inputs, sum(target.widths)


SEAMS = (
    Seam(
        f"{MANAGER}.init_state",
        "self, max_lora_rank, target_modules, lora_paths",
        "around",
        reason="Reads the model's layout, and checks the adapters of --lora-paths against the pool.",
        until=UNTIL,
        hook=adapter_loading.start,
    ),
    Seam(
        f"{MANAGER}._load_lora_adapter",
        "self, lora_ref",
        "replace",
        reason="Reads an adapter's files, and loads them as tensors.",
        until=UNTIL,
        hook=adapter_loading.load_from_path,
    ),
    Seam(
        f"{MANAGER}._load_lora_adapter_from_tensors",
        "self, lora_ref, tensors, config_dict, added_tokens_config",
        "around",
        reason="SGLang ignores rsLoRA, the patterns and unknown tensors, and meets a wrong shape at the first request.",
        until=UNTIL,
        hook=adapter_loading.load_from_tensors,
    ),
    Seam(
        "sglang.srt.lora.lora.LoRAAdapter._normalize_weights",
        "self",
        "replace",
        reason="Our weights arrive fused, and it would repeat them.",
        until=UNTIL,
        hook=lambda adapter: None,
    ),
    Seam(
        "sglang.srt.lora.utils.get_hidden_dim",
        "module_name, config, base_model, layer_idx, lora_added_vocab_size",
        "around",
        reason="Sizes the pool from the modules that adapters are checked against, not from a formula.",
        until="The pool reads its sizes from the model.",
        hook=_sizes,
    ),
)
