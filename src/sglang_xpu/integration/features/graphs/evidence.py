"""Decides from public reports on torch's graphs on Intel GPUs whether they should be the default for a launch."""

from typing import Any

import torch

from sglang_xpu import driver, hardware, settings

MIN_TORCH = "2.14"  # the first release in which Level Zero itself records graphs

CHECKED_ALGORITHMS = ("NGRAM", "NEXTN", "EAGLE", "EAGLE3", "DFLASH", "FROZEN_KV_MTP")  # the last is Gemma 4's
UNCHECKED_FLAGS = (
    "speculative_adaptive",
    "speculative_use_rejection_sampling",
    "speculative_ngram_external_corpus_path",
    "enable_multi_layer_eagle",
    "enable_hierarchical_cache",  # the check's prompts would be written out
    "enable_lmcache",
)

TP_WARNING = (
    "decode graphs with tensor parallelism have given wrong answers and hangs on Intel GPUs: a captured all-reduce "
    "can replay as NaN. `--cuda-graph-backend-decode disabled` avoids that."
)


class Fixable(str):
    """A reason that the user can fix. It is logged as a warning, because eager steps are several times slower."""


def _unchecked_speculation(flags: Any) -> str | None:
    """Returns the algorithm or the flag whose rounds `speculation_check` cannot follow, if the launch has one."""
    if (algorithm := flags.speculative_algorithm.upper()) not in CHECKED_ALGORITHMS:
        return algorithm
    return next((f"--{name.replace('_', '-')}" for name in UNCHECKED_FLAGS if getattr(flags, name)), None)


def why_not_default(flags: Any, model: Any) -> str | None:
    """Returns why graphs should not be the default for this launch, or None if they should be."""
    if flags.tp_size * flags.pp_size * flags.dp_size > 1:
        return "graphs are not known to be right on several cards"
    if flags.speculative_algorithm and (what := _unchecked_speculation(flags)):
        return f"we cannot check the graphs of speculation with {what}"
    if flags.disaggregation_mode != "null" or flags.dllm_algorithm or flags.enable_lora_overlap_loading:
        return "we cannot check graphs with disaggregation, diffusion language models or overlapped adapter loading"
    if model.is_encoder_decoder:
        return "we cannot check graphs for a model with an encoder"
    if settings.device_kind() != "xpu":
        return None  # an NVIDIA GPU, which we use for testing, gets the same default as an Arc B-series card
    gpu = torch.xpu.get_device_properties(flags.base_gpu_id)
    if not hardware.series(gpu).records_graphs:
        return f"graphs are not known to be right on {gpu.name}"
    if torch.__version__ < MIN_TORCH:  # `torch.__version__` compares by version number, not as text
        return Fixable(f"graphs need torch {MIN_TORCH} or later")
    if not gpu.platform_name.endswith("V2"):
        return Fixable("graphs need Level Zero's V2 adapter, which SYCL_UR_USE_LEVEL_ZERO_V2=0 turns off")
    if driver.older_than(gpu.driver_version, driver.RECORDS_GRAPHS):
        release = f"release {driver.RECORDS_GRAPHS} or later of Intel's driver"
        return Fixable(f"graphs need {release}, and this one is {gpu.driver_version}")
    return None
