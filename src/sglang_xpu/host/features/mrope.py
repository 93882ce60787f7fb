"""Multimodal rope in one launch."""

from typing import Any

from torch import Tensor

from sglang_xpu.host.seam import Seam
from sglang_xpu.providers import serve


def _forward(
    self: Any, positions: Tensor, query: Tensor, key: Tensor, fused_set_kv_buffer_arg: None = None
) -> tuple[Tensor, Tensor]:
    if self.axis_map is None:
        return self.forward_native(positions, query, key, fused_set_kv_buffer_arg)
    if fused_set_kv_buffer_arg is not None:
        raise NotImplementedError("This model asks rope to write the KV cache too, which SGLang offers only on CUDA.")
    q, k = (x if x.dim() == 2 else x.view(len(x), -1) for x in (query, key))
    positions = positions if positions.dim() == 2 else positions.expand(3, -1)
    serve("mrope")(q, k, positions, self.axis_map, self.cos_sin_cache, self.head_size, self.is_neox_style)
    return query, key


SEAMS = (
    Seam(
        "sglang.srt.layers.rotary_embedding.mrope.MRotaryEmbedding.forward_xpu",
        "self, positions, query, key, fused_set_kv_buffer_arg",
        "replace",
        reason="SGLang needs sgl_kernel for it, rounds the cos/sin cache to 16 bits, and leaves plain text to torch.",
        until="A platform with the XPU's enum can register an op's forward.",
        hook=_forward,
        family="mrope",
    ),
)
