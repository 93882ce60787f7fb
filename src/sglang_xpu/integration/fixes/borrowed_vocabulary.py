"""Stops a draft model from allocating the embedding and lm_head that it shares with the target model.

SGLang allocates and loads both, and then swaps in the target's. For Qwen3.5-9B that is 3.8 GiB, which a 12 GB card
cannot spare. Which of the two a draft shares depends on its class and its checkpoint. So both are created on the meta
device, and whichever the draft still holds after the swap is allocated and loaded then.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Parameter

from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import Seam, relies_on


def wanted(launch: Launch) -> bool:
    return bool(launch.args.speculative_algorithm)


FEATURE = Feature(
    "a draft that allocates only its own weights",
    wanted,
    if_missing="a draft needs memory for a second embedding and head while it loads",
    found_in=("1.0.1",),
)

# These fill a parameter through its `weight_loader`. Others, such as "dummy", write to it directly, so it needs memory.
_DEFERRABLE_FORMATS = ("auto", "safetensors", "pt")
_building_a_draft = contextvars.ContextVar("building_a_draft", default=False)


def _defer_load(loads: list[Callable[[Any], None]], loader: Any, parameter: Any, *args: Any, **kwargs: Any) -> None:
    loads.append(lambda allocated: loader(allocated, *args, **kwargs))


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Parameter:
    return Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


def _create_on_meta(create: Callable[..., None], method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if not _building_a_draft.get():
        return create(method, layer, *args, **kwargs)
    with torch.device("meta"):
        create(method, layer, *args, **kwargs)
    weight = layer.weight
    weight.xpu_loader, weight.xpu_loads = weight.weight_loader, []
    # A feature that quantises the weight replaces this.
    weight.xpu_allocate = functools.partial(_zeros, weight.shape, weight.dtype)
    weight.weight_loader = functools.partial(_defer_load, weight.xpu_loads, weight.xpu_loader)
    return None


def _allocate(name: str, weight: Any, runner: Any) -> Parameter:
    """Returns a real parameter for a weight on the meta device, filled by the loads that were deferred."""
    attributes = dict(vars(weight))
    loads, loader = attributes.pop("xpu_loads"), attributes.pop("xpu_loader")
    with torch.device(runner.device):
        allocated = attributes.pop("xpu_allocate")()
    vars(allocated).update(attributes, weight_loader=loader)
    if not loads:
        raise ValueError(f"The draft's checkpoint has no {name}, and the draft cannot borrow the model's.")
    for load in loads:
        load(allocated)
    return allocated


def _build_draft(build: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_model, get_spec

    if (get_spec().speculative_draft_load_format or get_model().load_format) not in _DEFERRABLE_FORMATS:
        return build(worker, *args, **kwargs)
    token = _building_a_draft.set(True)
    try:
        build(worker, *args, **kwargs)
    finally:
        _building_a_draft.reset(token)
    if not worker.target_embed_and_head_shared:  # SGLang would share them only after sizing the KV cache
        worker._share_target_embed_and_head()
    model, allocated = worker.draft_runner.model, {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if hasattr(weight, "xpu_loads"):
            if weight not in allocated:  # a tied lm_head is the same parameter as the embedding
                allocated[weight] = _allocate(name, weight, worker.draft_runner)
            model.get_submodule(name.rpartition(".")[0]).weight = allocated[weight]
    return None


_WORKER = "sglang.srt.speculative.eagle_worker_v2.EagleDraftWorker"
_UNTIL = "SGLang builds a draft with the tensors that it shares."
SEAMS = (
    Seam(
        f"{_WORKER}.__init__",
        None,
        "around",
        reason="SGLang loads the draft with an embedding and an lm_head of its own.",
        until=_UNTIL,
        hook=_build_draft,
    ),
    relies_on(f"{_WORKER}._share_target_embed_and_head", "self", "Swaps in the target model's embedding and lm_head."),
    Seam(
        "sglang.srt.layers.quantization.unquant.UnquantizedEmbeddingMethod.create_weights",
        None,
        "around",
        reason="Puts a draft's embedding and head on the meta device.",
        until=_UNTIL,
        hook=_create_on_meta,
    ),
)
