"""Prepares a model's quantised layers for loading. `checkpoints.loading` then hands them the weights."""

from sglang.srt.configs.load_config import LoadFormat

from sglang_xpu.integration.core import events
from sglang_xpu.integration.features.quantisation.config import Config
from sglang_xpu.integration.features.quantisation.experts import QuantisedExperts
from sglang_xpu.integration.features.quantisation.linear import QuantisedLinear
from sglang_xpu.weights.refusal import Refusal

# Other load formats bypass `load_weights`, or reuse a tensor's memory for the next.
LOAD_FORMATS = (LoadFormat.AUTO, LoadFormat.SAFETENSORS, LoadFormat.PT, LoadFormat.MISTRAL, LoadFormat.DUMMY)


def _prepare(build: events.Build) -> None:
    model, _, load_config, quant_config = build
    if not isinstance(quant_config, Config):
        return
    if load_config.load_format not in LOAD_FORMATS:
        raise Refusal(f"--load-format {load_config.load_format.value} cannot read quantised weights. Leave it out.")
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), QuantisedLinear | QuantisedExperts):
            method.wrap_loaders(module)
            for slot in method.slots:
                slot.dummy = load_config.load_format == LoadFormat.DUMMY


SEAMS = (
    events.AFTER_BUILD.subscribe(
        _prepare,
        reason="A model may wrap or replace a layer's loader as it is built, so ours goes around it afterwards.",
        until="A quantisation method is told when its model is built.",
        serves="quant",
    ),
)
