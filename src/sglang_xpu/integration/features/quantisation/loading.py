"""Stands between a checkpoint and the model's own `load_weights`, to which every weight then looks like 16 bits."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_xpu.formats import stream
from sglang_xpu.formats.matrix import Matrix
from sglang_xpu.formats.plan import TOWERS, Plan
from sglang_xpu.formats.scheme import Refusal
from sglang_xpu.formats.window import Window
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.quantisation.config import Config
from sglang_xpu.integration.features.quantisation.experts import QuantisedExperts
from sglang_xpu.integration.features.quantisation.linear import QuantisedLinear

logger = logging.getLogger(__name__)

# The others bypass `load_weights`, or reuse a tensor's memory for the next.
LOAD_FORMATS = (LoadFormat.AUTO, LoadFormat.SAFETENSORS, LoadFormat.PT, LoadFormat.MISTRAL, LoadFormat.DUMMY)
NEEDED = re.compile(
    r"(proj\w*|layernorm|\b[qk]_norm|\bnorm|\bgate|router|conv1d|embed_tokens|lm_head)\.(weight|bias)$"
    r"|\.(w13_weight|w2_weight|A_log|dt_bias|sinks)(_bias)?$"
)

Tensors = Iterable[tuple[str, Tensor]]


def _prepare(model: Any, model_config: Any, load_config: Any, quant_config: Any = None) -> None:
    if not isinstance(quant_config, Config):
        return
    if load_config.load_format not in LOAD_FORMATS:
        raise Refusal(f"--load-format {load_config.load_format.value} cannot read quantised weights. Leave it out.")
    dummy = load_config.load_format == LoadFormat.DUMMY
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), QuantisedLinear | QuantisedExperts):
            method.attach(module)
            for slot in method.slots:
                slot.dummy = dummy
    # Gemma's later layers may read an earlier one's cache. Its checkpoints then leave out their keys and values.
    sharing = {f"{name}.": each for name, each in model.named_modules() if getattr(each, "is_kv_shared_layer", False)}
    for attention in sharing.values():
        if hasattr(attention, "qkv_proj") and isinstance(method := attention.qkv_proj.quant_method, QuantisedLinear):
            method.slot.clear(slice(method.sizes[0], None))
    # A draft borrows tensors from its target, and a model for embeddings has no head.
    whole = model_config.is_generation and not (dummy or model_config.is_draft_model)
    unloaded = list(_blanked(model, tuple(sharing))) if whole else []
    model.load_weights = functools.partial(_load, model.load_weights, quant_config.plan, model_config.dtype, unloaded)


def _blanked(model: Any, optional: tuple[str, ...]) -> Tensors:
    """Marks each row of the tensors that stay in 16 bits with a NaN, which loading must replace."""
    for name, parameter in model.named_parameters():
        needed = NEEDED.search(name) and not (TOWERS.search(name) or name.startswith(optional))
        if needed and parameter.is_floating_point():
            _marks(parameter).fill_(torch.nan)
            yield name, parameter


def _marks(parameter: Tensor) -> Tensor:
    return parameter.data[..., 0] if parameter.ndim > 1 else parameter.data


def _load(
    load: Callable[..., Any],
    plan: Plan,
    dtype: torch.dtype,
    unloaded: list[tuple[str, Tensor]],
    weights: Tensors,
    *args: Any,
    **kwargs: Any,
) -> Any:
    uses: dict[str, set[str]] = {}  # by quantised module
    latest = ""

    def disguised() -> Iterator[tuple[str, Tensor]]:
        nonlocal latest
        for latest, item in weights if plan.rounds else stream.gather(plan, weights):
            if isinstance(item, Matrix):
                uses[item.name], window = item.uses, Window.whole(item, item.shape, dtype)
                item = window.transpose(1, 2) if item.experts else window  # as gpt-oss stores 16 bits
            yield latest, item

    try:
        result = load(disguised(), *args, **kwargs)
    except (AssertionError, KeyError, RuntimeError) as error:
        error.add_note(f"sglang-xpu: the last tensor that was read is {latest}.")
        raise
    if missing := [name for name, parameter in unloaded if _marks(parameter).isnan().any()]:
        raise Refusal(f"all or part of {_some(missing)} is missing, or holds NaN.")
    unloaded.clear()
    _report(uses)
    return result


def _report(uses: dict[str, set[str]]) -> None:
    if expanded := [name for name, asked in uses.items() if "values" in asked]:
        logger.warning(
            "sglang-xpu: %s are quantised in the checkpoint but take 16 bits here. The model reads their weights "
            "itself, or fuses them with a module in another format.",
            _some(expanded),
        )
    layers = {name: found[0] for name in uses if (found := re.match(r".*layers\.\d+", name))}
    here = {layer for name, layer in layers.items() if uses[name]}  # not a draft's, or another GPU's
    extra = [name for name, layer in layers.items() if layer in here and not uses[name]]
    if extra := [name for name in extra if ".experts." not in name or get_parallel().moe_ep_size == 1]:
        logger.warning("sglang-xpu: the model has no place for the checkpoint's %s.", _some(extra))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "after",
        reason="Models skip tensors that they do not know, and each routes quantised tensors in its own way.",
        until="A quantisation config sees the checkpoint's tensors before the model does.",
        hook=_prepare,
        serves="quant",
    ),
)
