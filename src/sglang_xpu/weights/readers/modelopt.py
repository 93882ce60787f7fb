"""NVIDIA's ModelOpt. A checkpoint names one algorithm, or under MIXED_PRECISION one for each module.

NVFP4 has weight, weight_scale and weight_scale_2, which is the global scale. fp8 has compressed-tensors' tensors.
"""

import fnmatch
import functools

from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.nvfp4 import Nvfp4
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers import _nvfp4
from sglang_xpu.weights.readers._config import Config, group_size
from sglang_xpu.weights.readers.compressed_tensors import UNPACKED
from sglang_xpu.weights.refusal import unsupported
from sglang_xpu.weights.stored import Packing, Scheme

METHOD, OWN_FILE = "modelopt", "hf_quant_config.json"
NVFP4 = Packing(
    functools.partial(_nvfp4.read, codes_suffix="weight", global_suffix="weight_scale_2", divides=False),
    ("weight", "weight_scale", "weight_scale_2"),
)


def wrote(config: Config) -> bool:
    """Returns whether ModelOpt wrote this configuration. SGLang replaces its `quant_method`, going by the algorithm."""
    method = config.get("quant_method")
    return str(method).startswith(METHOD) or ("quant_algo" in config and method in (None, "w4afp8", "mxfp8"))


def _scheme(fields: Config) -> Scheme:
    algorithm = fields["quant_algo"].upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Scheme(NVFP4, Nvfp4(group_size(fields.get("group_size") or Nvfp4().group)))
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Scheme(UNPACKED, Fp8())
    raise unsupported(f"weights in ModelOpt's {algorithm} format")


def _plan(config: Config) -> Plan:
    if config["quant_algo"] == "MIXED_PRECISION":
        plan = Plan(None)
        for name, fields in config["quantized_layers"].items():
            plan.add(name, _scheme(fields))
        return plan
    groups = [group["weights"] for group in (config.get("config_groups") or {}).values()]  # config.json's form
    plan = Plan(_scheme({**groups[0], **config} if groups else config))
    for name in config.get("exclude_modules") or config.get("ignore") or ():
        plan.add("^" + fnmatch.translate(name) if "*" in name else name, None)
    return plan


METHODS = {METHOD: _plan}
