"""SGLang's own kernels behind our ops' arguments, to be timed beside them."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.lora.backend.lora_registry import get_backend_from_name
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from sglang_xpu.host import stand_in
from sglang_xpu.ops.lora.routing import Routing

Call = Callable[[], object]
Peer = Callable[..., Call]  # takes an op's arguments, prepares as the engine would, and returns the call to time


def _lora(
    backend_name: str,
    base: Callable[[], Tensor],
    x: Tensor,
    a: Tensor,
    b: Tensor,
    edges: tuple[int, ...],
    routing: Routing,
) -> Call:
    runs, decode = routing.runs, all(run.rows == 1 for run in routing.runs)
    ranks, scales = [0] * len(a), [0.0] * len(a)
    for run in runs:
        ranks[run.slot], scales[run.slot] = run.rank, run.scale
    lengths = [run.rows for run in runs]
    batch = SimpleNamespace(
        forward_mode=ForwardMode.DECODE if decode else ForwardMode.EXTEND,
        batch_size=len(runs),
        extend_num_tokens=len(x),
        extend_seq_lens_cpu=lengths,
        extend_seq_lens=torch.tensor(lengths, dtype=torch.int32, device=x.device),
        is_prefill_only=False,
        return_logprob=False,
    )
    backend = get_backend_from_name(backend_name)(max_device_loras=len(a), device=x.device)
    backend.prepare_lora_batch(batch, [run.slot for run in runs], ranks, scales, False)
    shared = {"output_offset": torch.tensor(edges, dtype=torch.int32, device=x.device), "base_output": base()}
    if len(edges) == 2:
        return lambda: backend.run_lora_b_sgemm(backend.run_lora_a_sgemm(x, a), b, **shared)
    if len(edges) == 3 and edges[2] == 2 * edges[1]:
        return lambda: backend.run_gate_up_lora(x, a, b, **shared)
    widest = max(end - start for start, end in itertools.pairwise(edges))
    return lambda: backend.run_qkv_lora(x, a, b, max_qkv_out_dim=widest, n_slices=len(edges) - 1, **shared)


def _from_wheel() -> dict[str, Peer]:
    import sgl_kernel as wheel

    def rms(x: Tensor, weight: Tensor, eps: float, shift: float) -> Call:
        return functools.partial(wheel.gemma_rmsnorm if shift else wheel.rmsnorm, x, weight, eps)

    def add_rms(x: Tensor, residual: Tensor, weight: Tensor, eps: float, shift: float) -> Call:
        norm = wheel.gemma_fused_add_rmsnorm if shift else wheel.fused_add_rmsnorm
        return functools.partial(norm, x, residual, weight, eps)

    def store(**tensors: Any) -> Call:
        return functools.partial(wheel.store_cache_xpu, *map(tensors.get, ("k", "v", "k_cache", "v_cache", "slots")))

    return {
        "norm.rms": rms,
        "norm.add_rms": add_rms,
        "activation": lambda x, out, function: functools.partial(getattr(wheel, f"{function}_and_mul"), x, out),
        "kv_cache": store,
        "lora.linear": functools.partial(_lora, "intel_xpu"),
    }


def of(op: str) -> dict[str, Peer]:
    """By SGLang's name for the back end."""
    peers: dict[str, Peer] = {"triton": functools.partial(_lora, "triton")} if op == "lora.linear" else {}
    if not stand_in.installed() and (intel := _from_wheel().get(op)):
        peers["intel_xpu"] = intel
    return peers
