"""--moe-dense-tp-size 1 gives each GPU whole dense MLPs and a share of the tokens, in the models that know the flag.

In the others SGLang shares out the tokens and still splits the MLPs, so each token meets only a part of the weights.
And LoRA knows nothing of the shares, nor of the padding that any value of the flag brings.
"""

import logging
from typing import Any

from sglang_xpu.integration.core.feature import Feature, Launch
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features import lora, moe

logger = logging.getLogger(__name__)

FEATURE = Feature(
    "a check of --moe-dense-tp-size",
    lambda launch: launch.args.moe_dense_tp_size is not None and launch.args.tp_size > 1,
    "Leave out --moe-dense-tp-size.",
    found_in=("1.0.1",),
)


def resolve_arguments(launch: Launch) -> None:
    args = launch.args
    if not FEATURE.wanted(launch) or args.attn_dp_size > 1 or args.enable_prefill_cp:
        return
    if lora.wanted(launch) or not moe.wanted(launch):
        cause = "LoRA cannot follow it" if moe.wanted(launch) else "this model has no experts"
        logger.warning("sglang-xpu: --moe-dense-tp-size is ignored, as %s. Dense MLPs are split by --tp-size.", cause)
        args.moe_dense_tp_size = None


def _refuse_split_mlps(result: None, runner: Any) -> None:
    from sglang.srt.layers.linear import RowParallelLinear
    from sglang.srt.runtime_context import get_parallel

    from sglang_xpu.adapters.layout import canonical, layer_of

    if get_parallel().moe_dense_tp_size != 1:
        return
    for name, module in runner.model.named_modules():
        dense = canonical(name) == f"layers.{layer_of(name)}.mlp.down_proj" and isinstance(module, RowParallelLinear)
        if dense and module.input_size_per_partition < module.input_size:
            raise ValueError(
                f"--moe-dense-tp-size 1 would give wrong answers: SGLang splits {name} of this model over the GPUs "
                "all the same. Leave the flag out."
            )


SEAMS = (
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model",
        "self",
        "after",
        reason="Refuses the flag for a model that has dense layers beside its experts, and splits them.",
        until="Every model builds its dense MLPs as the flag says.",
        hook=_refuse_split_mlps,
    ),
)
