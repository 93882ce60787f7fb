"""The fp8 checkpoints that Qwen and DeepSeek publish. Their tensors are those of compressed-tensors' fp8."""

from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.plan import Plan
from sglang_xpu.weights.readers._config import Config, add_skipped_modules, group_size
from sglang_xpu.weights.readers.compressed_tensors import UNPACKED
from sglang_xpu.weights.stored import Scheme


def _plan(config: Config) -> Plan:
    block, group = config.get("weight_block_size") or (1, 0)
    return add_skipped_modules(Plan(Scheme(UNPACKED, Fp8(group_size(group)), block)), config)


METHODS = {"fp8": _plan}
