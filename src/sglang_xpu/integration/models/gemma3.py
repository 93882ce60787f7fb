"""Gemma 3's images, as transformers computes and saves them."""

import re
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import Seam


def wanted(launch: Launch) -> bool:
    return launch.name == "Gemma3ForConditionalGeneration"


FEATURE = Feature("Gemma 3's vision tower", wanted)


def _follow_hidden_act(result: None, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    from transformers.activations import ACT2FN

    for layer in model.vision_tower.vision_model.encoder.layers:
        layer.mlp.act = ACT2FN[config.vision_config.hidden_act]


def _under_older_names(load: Callable[..., Any], model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    newer = re.compile(r"^vision_tower\.(?!vision_model\.)")
    return load(model, ((newer.sub("vision_tower.vision_model.", name), weight) for name, weight in weights))


def _with_text_requests(prepare: Callable[..., None], model: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
    media = batch.mm_inputs
    batch.mm_inputs = [each or SimpleNamespace(mm_items=()) for each in media]
    try:
        prepare(model, batch, *args, **kwargs)
    finally:
        batch.mm_inputs = media


_MODEL = "sglang.srt.models.gemma3_mm.Gemma3ForConditionalGeneration"

SEAMS = (
    Seam(
        f"{_MODEL}.__init__",
        "self, config, quant_config, prefix",
        "after",
        reason="The tower uses quick GELU, whatever its configuration says.",
        until="SGLang's SigLIP reads hidden_act.",
        hook=_follow_hidden_act,
    ),
    Seam(
        f"{_MODEL}.load_weights",
        "self, weights",
        "around",
        reason="transformers 5 saves the tower's weights without `vision_model` in their names.",
        until="SGLang reads both spellings.",
        hook=_under_older_names,
    ),
    Seam(
        f"{_MODEL}.prepare_attn_masks",
        "self, forward_batch, input_ids, mask_dtype",
        "around",
        reason="The server dies when a request with an image shares its prefill with one that has none.",
        until="SGLang skips the requests that have no media.",
        hook=_with_text_requests,
    ),
)
