"""Where public reports give reason to trust torch's graphs on an Intel GPU. docs/graphs.md sums them up."""

from typing import Any

import torch

from sglang_xpu import settings

LEAST_TORCH = "2.14"  # from which graphs are recorded by Level Zero
CARDS = ("20.1.", "20.2.", "12.60.", "12.61.")  # the IP versions of the Arc B-series and of the Max series

WITH_TP = (
    "decode graphs with tensor parallelism have given wrong answers and hangs on Intel GPUs: a captured all-reduce "
    "can replay as NaN. `--cuda-graph-backend-decode disabled` avoids that."
)


def against(flags: Any) -> str | None:
    """Why graphs should not be the default for this launch."""
    if flags.tp_size * flags.pp_size * flags.dp_size > 1:
        return "graphs are not known to be right on several cards"
    if flags.speculative_algorithm:
        return "graphs are not known to be right with speculation"
    if flags.disaggregation_mode != "null" or flags.dllm_algorithm or flags.enable_lora_overlap_loading:
        return "we cannot check graphs with disaggregation, diffusion language models or overlapped adapter loading"
    if settings.device_kind() != "xpu":
        return None  # the NVIDIA rig takes a B-series card's path
    if torch.__version__ < LEAST_TORCH:  # torch's version compares as a version
        return f"graphs need torch {LEAST_TORCH} or later"
    gpu = torch.xpu.get_device_properties(flags.base_gpu_id)
    return None if gpu.version.startswith(CARDS) else f"graphs are not known to be right on {gpu.name}"
