"""Qwen3.5's decode step between its projections, in one launch instead of four."""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.gdn.backend import GatedDeltaKernel, ring
from sglang_xpu.providers import serve

LAYER = "sglang.srt.models.qwen3_5.Qwen3_5GatedDeltaNet"
BACKEND = "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend"
UNTIL = "The back end is handed the whole step, gated norm included."
SILU = ("silu", "swish")


def _forward(unfused: Callable[..., Tensor], self: Any, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    layer, norm = self.attn, self.norm
    if not (forward_batch.forward_mode.is_decode() and layer.activation in SILU and norm.activation in SILU):
        return unfused(self, hidden_states, forward_batch)
    backend = getattr(get_attn_backend(), "linear_attn_backend", None)  # two-batch overlap wraps it once more
    if backend is None or not isinstance(backend.kernel_dispatcher.decode_kernel, GatedDeltaKernel):
        return unfused(self, hidden_states, forward_batch)
    qkvz, ba = self._forward_input_proj(hidden_states)
    cache, batch = backend.state_layer_cache(layer.layer_id), backend.forward_metadata
    history, states, slots = cache.conv[0], cache.temporal, batch.mamba_cache_indices
    cursors = batch.replayssm_write_pos, batch.replayssm_force_flush
    waiting = ring(cache.replayssm_d, cache.replayssm_k, cache.replayssm_g, *cursors)
    weights = layer.conv_weights, layer.A_log, layer.dt_bias, norm.weight, norm.eps
    out = serve("gdn.step")(qkvz, ba, history, *weights, states, slots, waiting)
    backend._track_mamba_state_decode(forward_batch, history, states, slots, layer.layer_id)
    return self.out_proj(out)[0]


SEAMS = (
    Seam(
        f"{LAYER}.forward",
        "self, hidden_states, forward_batch",
        "around",
        reason="Fuses the split, the convolution, the delta rule and the gated norm of a decode step.",
        until=UNTIL,
        hook=_forward,
        body="115a2a6f01",
        serves="gdn.step",
    ),
    Seam(
        f"{LAYER}._forward_input_proj",
        "self, hidden_states",
        "rely",
        reason="The fused step starts from these two projections, with any adapters in them.",
        until=UNTIL,
    ),
    Seam(
        f"{BACKEND}._track_mamba_state_decode",
        "self, forward_batch, conv_states, ssm_states, cache_indices, layer_id",
        "rely",
        reason="Takes the radix cache's snapshots, once the fused step has committed the state.",
        until=UNTIL,
    ),
)
