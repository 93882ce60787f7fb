"""For the experts that our op does not serve: the runner of SGLang's that needs no wheel."""

from typing import Any

from sglang_xpu.integration.core import stand_in
from sglang_xpu.integration.core.feature import Launch
from sglang_xpu.integration.core.seam import Seam


def _check_activation(method: Any, layer: Any, moe_runner_config: Any) -> None:
    if stand_in.installed() and (activation := moe_runner_config.activation) != "silu":
        raise ValueError(
            f"sglang-xpu cannot serve this model: its experts use {activation}, and on an XPU SGLang's Triton runner "
            "takes only silu. Leave out --moe-runner-backend, and set experts=triton in SGLANG_XPU_PROVIDER."
        )


SEAMS = (
    Seam(
        "sglang.srt.layers.quantization.unquant.UnquantizedFusedMoEMethod.create_moe_runner",
        "self, layer, moe_runner_config",
        "before",
        reason="Refuses at launch the activations that would otherwise end the server at its first request.",
        until="The Triton runner takes every activation on an XPU.",
        hook=_check_activation,
    ),
)


def resolve_arguments(launch: Launch) -> None:
    for field in "moe_runner_backend", "speculative_moe_runner_backend":
        if stand_in.installed() and getattr(launch.args, field) == "auto":  # on an XPU, auto means the wheel's runner
            setattr(launch.args, field, "triton")
