"""MiniCPM3 copies rope's result over rope's input, which torch refuses where rope has worked in place."""

from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam

NAME = "MiniCPM3ForCausalLM"
FEATURE = Feature("MiniCPM3's rope", lambda launch: launch.name == NAME)


def _copy_keys(result: None, runner: Any) -> None:
    if type(runner.model).__name__ == NAME:
        for rope in {module.rotary_emb for module in runner.model.modules() if getattr(module, "rotary_emb", None)}:
            rope.register_forward_hook(lambda rope, inputs, turned: (turned[0], turned[1].clone()))


SEAMS = (
    Seam(
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model",
        "self",
        "after",
        reason="The first request would fail.",
        until="MiniCPM3 allows for a rope that works in place.",
        hook=_copy_keys,
    ),
)
