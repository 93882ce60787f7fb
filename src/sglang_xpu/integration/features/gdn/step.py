"""Runs a decode step of Qwen3.5's gated delta net, between its projections, in one kernel launch instead of four."""

from typing import Any

from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from sglang_xpu.device import planned
from sglang_xpu.integration.core import sglang_provider
from sglang_xpu.integration.core.seam import Seam
from sglang_xpu.integration.features.gdn.backend import GatedDeltaKernel, ring
from sglang_xpu.providers import serve

SILU = ("silu", "swish")
UNTIL = "The backend is handed the whole step, gated norm included."

TRACKING = Seam(
    "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend._track_mamba_state_decode",
    "self, forward_batch, conv_states, ssm_states, cache_indices, layer_id",
    "rely",
    reason="Takes the radix cache's snapshots, once our kernel has committed the state.",
    until=UNTIL,
)
SEAMS = (TRACKING,)


def takes_one_launch(block: Any, batch: Any) -> bool:
    """Returns whether `decode_in_one_launch` can serve this step of a `Qwen3_5GatedDeltaNet`."""
    if not (batch.forward_mode.is_decode() and block.attn.activation in SILU and block.norm.activation in SILU):
        return False
    backend = getattr(get_attn_backend(), "linear_attn_backend", None)  # two-batch overlap hides it in a wrapper
    is_ours = backend is not None and isinstance(backend.kernel_dispatcher.decode_kernel, GatedDeltaKernel)
    return is_ours and _is_allowed()


@planned
def _is_allowed() -> bool:
    return not sglang_provider.left_to_sglang("gdn.step") and TRACKING.problem() is None


def decode_in_one_launch(block: Any, qkvz: Tensor, ba: Tensor, batch: Any) -> Tensor:
    """Returns the input of the block's output projection, from the results of its input projections."""
    layer, norm, backend = block.attn, block.norm, get_attn_backend().linear_attn_backend
    cache, metadata = backend.state_layer_cache(layer.layer_id), backend.forward_metadata
    conv_states, states, slots = cache.conv[0], cache.temporal, metadata.mamba_cache_indices
    cursors = metadata.replayssm_write_pos, metadata.replayssm_force_flush
    ring_buffer = ring(cache.replayssm_d, cache.replayssm_k, cache.replayssm_g, *cursors)
    weights = layer.conv_weights, layer.A_log, layer.dt_bias, norm.weight, norm.eps
    out = serve("gdn.step")(qkvz, ba, conv_states, *weights, states, slots, ring_buffer)
    backend._track_mamba_state_decode(batch, conv_states, states, slots, layer.layer_id)
    return out
