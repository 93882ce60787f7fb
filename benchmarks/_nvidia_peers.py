"""The peers that run only on NVIDIA GPUs: Marlin's int4 matmuls, and a gated delta kernel that SGLang has for CUDA."""

from functools import partial

import torch
from sglang.kernels.ops.attention.triton_gdn_fused_proj import fused_qkvzba_causal_conv1d_update_contiguous
from sglang.kernels.ops.gemm.gptq_marlin import gptq_marlin_gemm
from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm
from sglang.kernels.ops.quantization.gptq_marlin_repack import gptq_marlin_repack
from sglang.srt.layers.quantization.marlin_utils import marlin_moe_permute_scales, marlin_permute_scales

from benchmarks._marlin_type import INT4
from sglang_xpu import device
from sglang_xpu.integration.peers import Peer, experts, gdn
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.providers import serve
from sglang_xpu.weights.codecs.int4 import Int4

MARLIN_BLOCKS = (8, 16, 32, 48, 64)


def _repack(codes, columns, outputs):
    """Converts one matrix to Marlin's layout. The codes are packed into GPTQ's words first."""
    codes = (codes[:, ::2] | (codes[:, 1::2] << 4)).contiguous()
    no_permutation = codes.new_empty(0, dtype=torch.int32)
    return gptq_marlin_repack(codes.view(torch.int32).T.contiguous(), no_permutation, columns, outputs, 4)


def _marlin_linear(x, weight):
    if weight.codec != Int4(128) or weight.bias is not None:
        return None
    sizes, locks = (weight.columns, weight.outputs), x.new_zeros(device.current().cores, dtype=torch.int32)
    parts = weight.read()
    codes, scales = _repack(parts["codes"], *sizes), marlin_permute_scales(parts["scales"].mT, *sizes, 128)
    packed = codes, scales, None, None, None, None, locks
    return partial(gptq_marlin_gemm, x, None, *packed, INT4, len(x), *sizes[::-1], use_fp32_reduce=True)


def _repack_experts(weight):
    sizes, parts = (weight.columns, weight.outputs), weight.read()
    codes = torch.stack([_repack(each, *sizes) for each in parts["codes"]])
    return codes, marlin_moe_permute_scales(parts["scales"].mT, *sizes, weight.codec.group)


def _marlin_experts(x, routes, weights, gate_up, down, scale=1.0):
    """Runs Marlin's two matmuls at SGLang's settings. Our align, activation and sum replace NVIDIA's sgl_kernel."""
    count, pairs, top_k = down.experts, routes.numel(), routes.shape[1]
    block = next((size for size in MARLIN_BLOCKS if pairs < 0.9 * count * size), MARLIN_BLOCKS[-1])
    blocks = min(pairs, cdiv(pairs, block) + count)
    aligned = routes.new_empty(blocks * block), routes.new_empty(blocks), routes.new_empty(1)
    locks = routes.new_zeros(4 * device.module().get_device_properties(x.device).multi_processor_count)
    first, second = _repack_experts(gate_up), _repack_experts(down)

    def matmul(rows, packed, outputs, last):
        return moe_wna16_marlin_gemm(
            rows, rows.new_empty(pairs, outputs), packed[0], None, packed[1], None, None, None, None,
            locks, *aligned, weights,
            moe_block_size=block, top_k=1 if last else top_k, mul_topk_weights=last, is_ep=False, b_q_type=INT4,
            size_m=len(rows), size_n=outputs, size_k=rows.shape[1],
            use_atomic_add=True, use_fp32_reduce=True, expert_ids_are_sorted=True,
        )  # fmt: skip

    def call():
        inner, out = x.new_empty(pairs, down.columns), torch.empty_like(x)
        serve("moe.align")(routes, count, block, *aligned)
        serve("activation")(matmul(x, first, gate_up.outputs, last=False), inner, "silu")
        serve("moe.sum")(matmul(inner, second, down.outputs, last=True).unflatten(0, routes.shape), out, scale)
        return out

    return call


def _split_and_convolve_in_one_launch(qkvz, ba, history, weight, slots, heads, value_size, key_size):
    sizes = {"qkv_dim": len(weight), "v_dim": heads * value_size, "num_v_heads": heads, "head_v_dim": value_size}
    return fused_qkvzba_causal_conv1d_update_contiguous(
        qkvz, ba, history, weight, None, slots, **sizes, activation="silu"
    )


PEERS = [
    Peer("quant.int4", "marlin", _marlin_linear),
    Peer("experts", "marlin", experts.only_for((Int4(64), Int4(128)), _marlin_experts)),
    *(
        Peer("gdn.step", f"fused conv, {name}", partial(gdn.step, make_rule, _split_and_convolve_in_one_launch))
        for name, make_rule in gdn.RULES.items()
    ),
]


def of(op):
    return [peer for peer in PEERS if peer.op == op and device.current().kind == "cuda"]
