"""Every peft adapter is served as peft computes it, or refused when it loads.

SGLang's LoRAManager gets only adapters that are checked, and already in the pool's own form.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from sglang_xpu.adapters import Packed, Refusal, Target, convert, files, read_folder
from sglang_xpu.adapters.layout import layer_of
from sglang_xpu.adapters.refusal import MERGE
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.lora.layout import layout_of, read_layout


def start(
    init_state: Callable[..., None],
    manager: Any,
    max_lora_rank: int | None = None,
    target_modules: Any = None,
    lora_paths: Any = None,
) -> None:
    """The adapters of --lora-paths load before the pool exists, so they are checked against it afterwards."""
    read_layout(manager.base_model, manager.dtype)
    manager.max_lora_rank = max_lora_rank
    init_state(manager, max_lora_rank, target_modules, lora_paths)
    for lora_id, adapter in manager.loras.items():
        try:
            _check_pool(manager, adapter.xpu_targets)
        except Refusal as refusal:
            raise Refusal(_explain(manager.lora_refs[lora_id], refusal)) from None


def load_from_path(manager: Any, lora_ref: Any) -> Any:
    try:
        saved = read_folder(_folder(lora_ref.lora_path, manager.load_config.download_dir))
    except Refusal as refusal:
        return manager.create_lora_update_result(False, _explain(lora_ref, refusal))
    return manager._load_lora_adapter_from_tensors(lora_ref, saved.tensors, saved.config, saved.added_tokens)


def load_from_tensors(
    load: Callable[..., Any],
    manager: Any,
    lora_ref: Any,
    tensors: Any,
    config_dict: Any,
    added_tokens_config: Any = None,
) -> Any:
    try:
        packed = convert(config_dict, tensors, layout_of(manager.base_model), manager.max_lora_rank)
        if hasattr(manager, "memory_pool"):
            _check_pool(manager, packed.factors)
    except Refusal as refusal:
        return manager.create_lora_update_result(False, _explain(lora_ref, refusal))
    weights = {
        f"{target.module}.lora_{side}.weight": factor
        for target, factors in packed.factors.items()
        for side, factor in zip("AB", factors, strict=True)
    }
    result = load(manager, lora_ref, weights, _plain_config(packed), added_tokens_config)
    if result.success:
        manager.loras[lora_ref.lora_id].xpu_targets = list(packed.factors)
    return result


def _explain(lora_ref: Any, refusal: Refusal) -> str:
    return f"LoRA adapter {lora_ref.lora_name!r} is refused: {refusal}"


def _folder(path: str, download_dir: str | None) -> Path:
    if Path(path).is_dir():
        return Path(path)
    try:
        folder = Path(snapshot_download(path, cache_dir=download_dir, allow_patterns=["*.json", files.WEIGHTS[0]]))
        if not (folder / files.WEIGHTS[0]).exists():
            snapshot_download(path, cache_dir=download_dir, allow_patterns=[files.WEIGHTS[1]])
    except Exception as error:
        raise Refusal(
            f"{path} is not a folder on the server, and the Hugging Face Hub did not supply it ({error}). "
            "Give the folder that peft's save_pretrained() wrote."
        ) from error
    return folder


def _kinds(targets: Iterable[Target]) -> set[str]:
    # SGLang adapts routed experts only if both of their projections are targets.
    return {kind for target in targets for kind in (("gate_up_proj", "down_proj") if target.experts else [target.kind])}


def _plain_config(packed: Packed) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "r": packed.rank,
        "lora_alpha": packed.scale * packed.rank,
        "target_modules": sorted(_kinds(packed.factors)),
    }


def _check_pool(manager: Any, targets: Iterable[Target]) -> None:
    """Every update must land in a module that SGLang has wrapped, since it skips the others."""
    if missing := _kinds(targets) - manager.target_modules:
        raise Refusal(
            f"it adapts {', '.join(sorted(missing))}, and the pool holds only "
            f"{', '.join(sorted(manager.target_modules))}. Start the server with --lora-target-modules all."
        )
    wrapped = {name for layer in manager.lora_modules for name in layer}
    vocabulary = {"embed_tokens": manager.embed_tokens_module, "lm_head": manager.lm_head_module}
    for target in targets:
        module = target.module.rpartition(".")[0] if target.experts else target.module
        if module not in wrapped and vocabulary.get(target.kind) is None:
            raise Refusal(f"it adapts {target.module}, which SGLang cannot apply LoRA to in this model. {MERGE}")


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


MANAGER = "sglang.srt.lora.lora_manager.LoRAManager"
UNTIL = "SGLang honours or refuses every option and tensor of an adapter."
SEAMS = (
    Seam(
        f"{MANAGER}.init_state",
        "self, max_lora_rank, target_modules, lora_paths",
        "around",
        reason="Reads the model's layout, and checks the adapters of --lora-paths against the pool.",
        until=UNTIL,
        hook=start,
    ),
    Seam(
        f"{MANAGER}._load_lora_adapter",
        "self, lora_ref",
        "replace",
        reason="Reads an adapter's files, and loads them as tensors.",
        until=UNTIL,
        hook=load_from_path,
        body="f5ca8ab933",
    ),
    Seam(
        f"{MANAGER}._load_lora_adapter_from_tensors",
        "self, lora_ref, tensors, config_dict, added_tokens_config",
        "around",
        reason="SGLang ignores rsLoRA, the patterns and unknown tensors, and meets a wrong shape at the first request.",
        until=UNTIL,
        hook=load_from_tensors,
    ),
    Seam(
        "sglang.srt.lora.lora.LoRAAdapter._normalize_weights",
        "self",
        "replace",
        reason="Our weights arrive fused, and it would repeat them.",
        until=UNTIL,
        hook=lambda adapter: None,
        body="ea36cf03ea",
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
