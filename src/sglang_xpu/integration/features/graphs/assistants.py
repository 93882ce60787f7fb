"""Captures the draft steps of Gemma 4's assistants on an XPU. SGLang does so only on CUDA."""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative.frozen_kv_mtp_cuda_graph_runner import FrozenKVMTPCudaGraphRunner

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.graphs.default import capture_draft


def _capture_on_xpu(draft: Any) -> None:
    if get_exec().graph.cuda_graph_config.decode.backend != Backend.DISABLED and draft.speculative_num_steps > 0:
        draft.cuda_graph_runner = FrozenKVMTPCudaGraphRunner(draft)


def _capture(sglang_capture: Callable[[Any], None], draft: Any) -> None:
    capture_draft(_capture_on_xpu if draft.target_worker.device == "xpu" else sglang_capture, draft)


SEAMS = (
    Seam(
        "sglang.srt.speculative.frozen_kv_mtp_worker_v2.FrozenKVMTPDraftWorker._capture_cuda_graphs",
        "self",
        "around",
        reason="SGLang runs an assistant's draft steps eagerly on an XPU.",
        until="SGLang captures them on an XPU.",
        hook=_capture,
    ),
)
