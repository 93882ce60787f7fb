"""Pools an embedding as the model's own files for sentence-transformers ask, and from the whole of its text."""

import logging
from typing import Any

from sglang_xpu import configuration
from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import Seam

logger = logging.getLogger(__name__)

FEATURE = Feature("embeddings that are right", lambda launch: not launch.model.is_generation, found_in=("1.0.1",))

MODES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}  # by SGLang's names


def _asked(model_config: Any) -> configuration.Pooling | None:
    if model_config.is_generation or model_config.is_embedding_gemma:  # for which SGLang reads those files itself
        return None
    asked = configuration.pooling(model_config.model_path, model_config.revision)
    if asked and (asked.others or len(asked.modes) != 1 or asked.modes[0] not in MODES):
        wants = f"a {asked.others[0]} module" if asked.others else f"pooling_mode {' and '.join(asked.modes)}"
        raise ValueError(
            f"sglang-xpu: this model's modules.json asks for {wants}, which SGLang would leave out. It pools in one of "
            f"these ways, and may then normalise: {', '.join(MODES)}."
        )
    return asked


def resolve_arguments(launch: Launch) -> None:
    """A cached prefix or an earlier chunk has not seen the rest of the text, and leaves no hidden states to pool."""
    model, asked = launch.model, _asked(launch.model)
    encoder = model.embedding_model_spec.bidirectional_attention or "bert" in model.hf_config.model_type
    if not model.is_generation and (encoder or (asked and asked.modes != ("lasttoken",))):
        logger.info("sglang-xpu: this model needs each text whole, so the radix cache and chunked prefill are off.")
        launch.args.disable_radix_cache, launch.args.chunked_prefill_size = True, -1


def _follow(model: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.layers.pooler import Pooler, PoolingType
    from sglang.srt.runtime_context import get_model

    if asked := _asked(model_config):
        for pooler in (module for module in model.modules() if isinstance(module, Pooler)):
            pooler.pooling_type = PoolingType[MODES[asked.modes[0]]]
            pooler.normalize = asked.normalised and not get_model().disable_normalize_embedding


SEAMS = (
    Seam(
        "sglang.srt.model_loader.loader._initialize_model",
        "model_config, load_config, quant_config",
        "after",
        reason="SGLang pools by the architecture, though most checkpoints of BERT were trained for the mean.",
        until="SGLang reads modules.json.",
        hook=_follow,
    ),
)
