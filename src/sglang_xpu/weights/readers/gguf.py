"""Reads the quantization_config of the folder that `weights.gguf` writes for a GGUF file.

It lists each quantised module with its type. The first expert stands for all the experts of a layer.
"""

from collections.abc import Mapping

from sglang_xpu.weights.gguf import blocks
from sglang_xpu.weights.matrix import Matrix
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers._config import Config
from sglang_xpu.weights.refusal import Refusal
from sglang_xpu.weights.stored import Packing, Scheme, StoredModule

METHOD = "ggml"  # SGLang drops a quantization_config whose method is "gguf"


def _refuse_tensors(module: StoredModule) -> Matrix:
    """A GGUF file's modules reach the loader as matrices, so no tensors are ever gathered for them."""
    raise Refusal(f"{module.name} is stored as GGUF blocks, which are read only from a GGUF file.")


PACKING = Packing(_refuse_tensors, ("blocks",))


def config(modules: Mapping[str, tuple[str, int]]) -> Config:
    """Returns the quantization_config for modules that each have a type and a `run`, as `blocks.codec` takes them."""
    return {"quant_method": METHOD, "modules": {name: list(stored) for name, stored in modules.items()}}


def _plan(config: Config) -> Plan:
    plan, modules = Plan(None), config["modules"]
    for name, (kind, run) in modules.items():
        plan.add(name, Scheme(PACKING, blocks.codec(kind, run)))
    plan.read_tensor_names(f"{name}.blocks" for name in modules)
    return plan


METHODS = {METHOD: _plan}
