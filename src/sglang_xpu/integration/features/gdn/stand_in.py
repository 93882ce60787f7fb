"""Supplies the `sgl_kernel` convolutions that a gated delta net calls.

In prefill and verify, SGLang's x ends in [channels, tokens] and ours in [tokens, channels], so we transpose it.
"""

from torch import Tensor

from sglang_xpu.providers import serve

__all__ = ["causal_conv1d_fn_xpu", "causal_conv1d_update_verify_xpu", "causal_conv1d_update_xpu"]

OPS = ("conv.decode", "conv.prefill", "conv.verify")  # the ops that these functions call

IS_SILU = {None: False, "silu": True, "swish": True}


def causal_conv1d_fn_xpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: list[int] | None,  # unused: query_start_loc holds the same lengths
) -> Tensor:
    sequences = cache_indices, query_start_loc, has_initial_state
    return serve("conv.prefill")(x.T, conv_states, *sequences, weight, bias, IS_SILU[activation]).T


def causal_conv1d_update_xpu(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    *,
    conv_state_indices: Tensor,
) -> Tensor:
    return serve("conv.decode")(x, conv_state, conv_state_indices, weight, bias, IS_SILU[activation])


def causal_conv1d_update_verify_xpu(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    intermediate_conv_window: Tensor,
    intermediate_state_indices: Tensor,
    retrieve_next_token: Tensor | None,
    retrieve_next_sibling: Tensor | None,
    retrieve_parent_token: Tensor | None,
    *,
    bias: Tensor | None,
    activation: str | None,
    cache_indices: Tensor,
) -> Tensor:
    scratch = intermediate_conv_window, intermediate_state_indices
    tree = retrieve_next_token, retrieve_next_sibling, retrieve_parent_token
    return serve("conv.verify")(x.mT, conv_state, cache_indices, weight, bias, IS_SILU[activation], *scratch, *tree).mT
