"""Turns an adapter's tensors into updates, and refuses any tensor that would otherwise be ignored."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch

from sglang_xpu.adapters.experts import expert_updates
from sglang_xpu.adapters.layout import Layout, SavedWeight, canonical
from sglang_xpu.adapters.options import Options
from sglang_xpu.adapters.refusal import MERGE, Refusal
from sglang_xpu.adapters.update import Update

# A live model's state_dict() still has the adapter's name, "default", in its keys.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.default)?(?:\.weight)?")
_BASE_COPY = re.compile(r"(?P<module>(?:.+\.)?(?:embed_tokens|lm_head))(?:\.base_layer)?\.weight")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_ROWS_PER_COMPARISON = 2048


def read_updates(tensors: Mapping[str, torch.Tensor], options: Options, layout: Layout) -> list[Update]:
    updates, expert_factors = [], {}
    for module, (a, b) in _factors(tensors, layout).items():
        if "experts" in module.split("."):
            expert_factors[module] = (a, b)
        elif options.selection.has(module):
            updates.append(options.update(module, a, b))
        else:
            raise Refusal(
                f"it has factors for {module}, which target_modules, exclude_modules and layers_to_transform leave "
                "out. Use the configuration that was saved with these weights."
            )
    if options.selection.tied:
        _check_tying(updates, layout)
    return updates + expert_updates(expert_factors, options, layout)


def _factors(tensors: Mapping[str, torch.Tensor], layout: Layout) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns each module's (lora_A, lora_B) on the CPU."""
    sides: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in _DTYPES:
            found = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise Refusal(f"{key} holds {found}. Save the adapter in float32, float16 or bfloat16.")
        name = key.removeprefix("base_model.model.")
        _check_gathered(name, tensor)
        if match := _FACTOR.fullmatch(name):
            if match["side"] in sides[match["module"]]:
                raise Refusal(f"it has two lora_{match['side']} for {match['module']}. Save one adapter at a time.")
            sides[match["module"]][match["side"]] = tensor.detach().cpu()
        elif match := _BASE_COPY.fullmatch(name):
            _check_base_copy(match["module"], tensor.detach(), layout)
        else:
            what = "a trained bias (the option `bias`)" if name.endswith(".bias") else "not a LoRA factor"
            raise Refusal(f"the tensor {key} is {what}. {MERGE}")
    if not sides:
        raise Refusal("it has no LoRA factors. Save it again, after gathering the weights if training was sharded.")
    for module, pair in sides.items():
        if missing := {"A", "B"} - pair.keys():
            raise Refusal(f"{module} has no lora_{missing.pop()}. Save the adapter again.")
    return {module: (pair["A"], pair["B"]) for module, pair in sides.items()}


def _check_gathered(name: str, tensor: torch.Tensor) -> None:
    """Refuses a weight that was saved while it was still sharded for training."""
    is_matrix = _FACTOR.fullmatch(name) or _BASE_COPY.fullmatch(name) or name.endswith("flat_param")
    if is_matrix and (tensor.ndim < 2 or not tensor.numel()):
        raise Refusal(
            f"{name} is {'flattened' if tensor.numel() else 'empty'}, as DeepSpeed's ZeRO-3 and FSDP leave a weight "
            "that is spread over GPUs. Gather the weights, and save the adapter again."
        )


def _check_tying(updates: list[Update], layout: Layout) -> None:
    """Refuses a tied model's adapter unless the factors of lm_head are the embedding's, transposed.

    With `ensure_weight_tying`, peft uses those factors for lm_head, whatever the file holds.
    """
    bases = [target.base.address for target in layout.targets if target.base]
    named = {canonical(update.name): update for update in updates}
    embedding, head = named.get("embed_tokens"), named.get("lm_head")
    if len(bases) != 2 or bases[0] != bases[1] or not (embedding or head):
        return
    if not (embedding and head and torch.equal(head.a, embedding.b.T) and torch.equal(head.b, embedding.a.T)):
        raise Refusal(
            "ensure_weight_tying is set, but the factors of lm_head are not those of embed_tokens. "
            "To serve them as they were saved, set it to false."
        )


def _check_base_copy(module: str, saved: torch.Tensor, layout: Layout) -> None:
    """Refuses a saved copy of the embedding or head that differs from the served model's.

    peft saves these weights beside their factors, and loads them over the base model's. A server cannot do that, as all
    requests share the base model.
    """
    slices = layout.find(module)
    if slices is None and layout.on_other_stage(module):
        return
    incomparable = Refusal(
        f"it carries its own {module}, which cannot be compared with this model's. If training left that weight "
        f"alone, save the adapter with save_embedding_layers=False. Otherwise: {MERGE}"
    )
    if slices is None or slices.target.base is None:
        raise incomparable
    sizes = [slices.outputs, slices.target.inputs]
    expected = sizes if canonical(module) == "lm_head" else sizes[::-1]
    if list(saved.shape) != expected:
        raise Refusal(
            f"its {module} has shape {list(saved.shape)} and the model's {expected}: the vocabulary was resized, "
            f"or it was trained on another base model. {MERGE}"
        )
    if not _equal_within_rounding(saved, slices.target.base):
        if slices.target.base.quantised:
            raise incomparable
        raise Refusal(
            f"it carries its own {module}, which differs from the model's: that weight was trained, "
            f"or it was trained on another base model. {MERGE}"
        )


def _equal_within_rounding(saved: torch.Tensor, base: SavedWeight) -> bool:
    """Compares with a tolerance, as training and serving may have rounded the checkpoint to different dtypes."""
    finfos = [torch.finfo(saved.dtype), torch.finfo(base.rows.dtype)]
    relative = max(item.eps for item in finfos)
    absolute = max(item.eps * item.tiny for item in finfos)  # the smallest subnormal
    saved = saved[base.start : base.start + len(base.rows)]
    for first in range(0, len(base.rows), _ROWS_PER_COMPARISON):
        rows = slice(first, first + _ROWS_PER_COMPARISON)
        copy, served = saved[rows].cpu(), base.rows[rows].cpu()
        if torch.equal(copy.to(served.dtype), served):
            continue
        moved = 0 if base.error is None else base.error[rows].cpu()
        served = served.float()
        # A quantised weight is rounded once more on its way here, hence the second share of `relative`.
        allowed = moved + absolute + relative * (served.abs() + moved) * (1 if base.error is None else 2)
        if not ((copy.float() - served).abs() <= allowed).all():
            return False
    return True
