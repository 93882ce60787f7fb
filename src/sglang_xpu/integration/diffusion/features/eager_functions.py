"""As for language models, functions under `torch.compile` run as plain torch unless the user has asked to compile."""

from typing import Any

from sglang_xpu.integration.core.feature import Feature
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.diffusion import RUNTIME
from sglang_xpu.integration.fixes.eager_functions import allow_compilation

FEATURE = Feature("requests that need no torch.compile")


def _follow_flags(server_args: Any, payload: Any) -> None:
    allow_compilation(server_args.enable_torch_compile)


SEAMS = (
    Seam(
        f"{RUNTIME}.managers.worker_bootstrap.ServerArgsPayload.materialize",
        "self",
        "after",
        reason="Every worker gets its flags from here.",
        until="SGLang compiles nothing on an XPU unless it is asked to.",
        hook=_follow_flags,
    ),
)
