"""Finds a checkpoint's quantisation format before any weight is downloaded, and refuses one that we do not read."""

import contextlib
from collections.abc import Callable
from typing import Any

from sglang.srt.model_loader.weight_utils import inspect_safetensors_tensor_names

from sglang_xpu import configuration
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.quantisation.config import NAMES, not_made_at_load
from sglang_xpu.weights import readers
from sglang_xpu.weights.readers import modelopt
from sglang_xpu.weights.readers.rounding import ROUNDED
from sglang_xpu.weights.refusal import unsupported


def _own_file(model_config: Any) -> dict[str, Any] | None:
    path, revision = model_config.model_path, model_config.revision
    with contextlib.suppress(OSError):  # the Hub cannot be reached. Quantised weights are then refused as they load.
        for name in readers.OWN_FILES:
            if found := configuration.small_file(path, name, revision):
                return readers.from_own_file(found)
    return None


def _stored_config(model_config: Any) -> Any:
    """Returns the checkpoint's quantisation config, from config.json or else from a separate file, or None."""
    for part in model_config.hf_config, model_config.hf_text_config:
        if stored := getattr(part, "quantization_config", None):
            if isinstance(stored, dict) and modelopt.wrote(stored):  # it may list the modules only in its own file
                return (_own_file(model_config) or {}) | stored
            return stored
    if getattr(model_config.hf_config, "compression_config", None):  # SGLang reads this key itself
        return None
    if not (stored := _own_file(model_config)) or modelopt.wrote(stored):  # SGLang would find ModelOpt's file anyway
        return stored
    # The file may be left over in a folder whose weights were converted back to 16 bits.
    if tensors := inspect_safetensors_tensor_names(model_config.model_path, model_config.revision):
        quantised = any(name.endswith(".qweight") for name in tensors)
    else:
        quantised = model_config.quantization not in ROUNDED
    return stored if quantised else None


def _verify(verify: Callable[[Any], None], model_config: Any) -> None:
    """Lets SGLang choose the method, but replaces its error for an unknown one, which lists methods that fail here."""
    if stored := _stored_config(model_config):
        model_config.hf_config.quantization_config = stored
    elif model_config.is_draft_model and not model_config.is_draft_quantization_explicit:
        # A draft inherits --quantization, which may merely name the format of the main model's files.
        model_config.quantization = model_config.quantization if model_config.quantization in ROUNDED else None
    try:
        verify(model_config)
    except ValueError:
        if model_config.quantization in (None, *NAMES):
            raise
    if model_config.quantization not in (None, *NAMES):
        raise unsupported(f"weights in the {model_config.quantization or 'unnamed'} format")
    if not stored and modelopt.wrote({"quant_method": model_config.quantization}):  # SGLang would start to calibrate
        raise not_made_at_load(model_config.quantization)
    if model_config.quantization and isinstance(stored, dict):
        readers.read({"quant_method": model_config.quantization} | stored)  # raises for options that we cannot serve


SEAMS = (
    Seam(
        "sglang.srt.configs.model_config.ModelConfig._verify_quantization",
        "self",
        "around",
        reason="SGLang accepts methods that fail on an XPU only once the weights have loaded.",
        until="A platform lists the quantisation methods that it serves.",
        hook=_verify,
        serves="quant",
    ),
)
