"""Reads what each quantisation tool writes: its `quantization_config` into a `Plan`, and a layer into a `Matrix`.

Each public module here is one tool's reader. Its `METHODS` maps a `quant_method` to the function that makes the
plan, and the plan's schemes name the `Packing` that reads each layer's tensors.
"""

import importlib
import re
from collections.abc import Callable
from typing import Any

from sglang_xpu import discovery
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import modelopt
from sglang_xpu.weights.readers._config import Config
from sglang_xpu.weights.refusal import Refusal, unsupported

READERS: dict[str, Callable[[Config], Plan]] = {
    method: reader
    for module in discovery.submodules(__name__)
    for method, reader in getattr(importlib.import_module(module), "METHODS", {}).items()
}


# The files beside config.json in which old AutoGPTQ and AutoAWQ, and ModelOpt, save their configuration.
OWN_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json", modelopt.OWN_FILE)


def from_own_file(config: Config) -> dict[str, Any] | None:
    """Converts the contents of one of `OWN_FILES` to a quantization_config, or to None if it quantises no weights."""
    if isinstance(nested := config.get("quantization", config), dict) and "quant_algo" in nested:
        return {**nested, "quant_method": modelopt.METHOD} if nested["quant_algo"] else None
    return {"quant_method": "awq" if "w_bit" in config or "zero_point" in config else "gptq", **config}


def method_of(config: Config) -> str:
    """Returns a quantization_config's method, spelt as in `READERS`."""
    return modelopt.METHOD if modelopt.wrote(config) else str(config.get("quant_method")).lower().replace("_", "-")


def read(config: Config) -> Plan:
    """Returns the plan that a quantization_config describes. Raises `Refusal` for an unsupported format."""
    method = method_of(config)
    if method not in READERS:
        raise unsupported(f"weights in the {method} format")
    for field in "transform_config", "rotation_config", "spinquant_config":
        if config.get(field):
            raise unsupported(f"a {field}, which rotates each layer's inputs")
    try:
        return READERS[method](config)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise Refusal(f"its quantization_config is incomplete or malformed ({error!r}).") from None
