"""The feature that serves the ops which every model needs: norms, the gated activation, rope and KV cache writes."""

from sglang_xpu.integration.core.feature import Feature

FEATURE = Feature(
    "the norms, activations and rope", op_families=("norm", "activation", "rope", "qk_norm_rope", "kv_cache")
)
