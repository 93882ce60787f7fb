"""Describes the layers of Qwen3.5, dense or with experts, to the fused step."""

import functools
from typing import Any

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.models import qwen2_moe, qwen3_5
from torch import Tensor

from sglang_xpu.integration.features.fused.architecture import SIGNATURE, Architecture, marked_layers
from sglang_xpu.integration.features.fused.blocks import Attention, GatedDeltaNet, Layer, Moe, Unfused
from sglang_xpu.integration.features.fused.reading import (
    CannotFuse,
    Reader,
    has_plain_rope,
    read_norm,
    replaced_seams,
    require_type,
)
from sglang_xpu.integration.features.gdn.step import decode_in_one_launch, takes_one_launch


def _delta_rule(block: Any, qkvz: Tensor, ba: Tensor, batch: Any) -> Tensor:
    """Runs a gated delta net from the results of its input projections to the input of its output projection."""
    if takes_one_launch(block, batch):
        return decode_in_one_launch(block, qkvz, ba, batch)
    qkv, z = qkvz.split((block.conv_dim, block.value_dim), 1)
    b, a = ba.chunk(2, 1)
    out = block.attn(batch, mixed_qkv=qkv, a=a, b=b)
    return block.norm(out.reshape(-1, block.head_v_dim), z.reshape(-1, block.head_v_dim)).view(z.shape)


def _gated_delta_net(read: Reader, block: Any) -> GatedDeltaNet:
    require_type(block, qwen3_5.Qwen3_5GatedDeltaNet)
    qkvz_proj = read.linear(block.in_proj_qkvz, block.key_dim, block.key_dim, block.value_dim, block.value_dim)
    ba_proj = read.linear(block.in_proj_ba, block.num_v_heads, block.num_v_heads, narrow=True)
    return GatedDeltaNet(qkvz_proj, ba_proj, functools.partial(_delta_rule, block), read.linear(block.out_proj))


def _attention(read: Reader, layer: Any) -> Attention | Unfused:
    """The layer itself holds the attention block's modules."""
    if not has_plain_rope(layer):
        return Unfused(lambda x, positions, batch: layer.self_attention(positions, x, batch))
    output_gate = functools.partial(qwen3_5.fused_sigmoid_mul, inplace=True) if layer.attn_output_gate else None
    return read.attention(layer, qk_norm=True, output_gate=output_gate)


def _moe(read: Reader, block: Any) -> Moe | Unfused:
    if block.enable_shared_expert_fusion:  # the shared expert is one more routed expert

        def forward(x: Tensor, positions: Tensor, batch: Any) -> Tensor:
            with get_global_expert_distribution_recorder().with_current_layer(block.layer_id):
                return block(x, batch)

        return Unfused(forward)
    if block.shared_expert is None:
        return read.moe(block)
    gate_up_proj, down_proj = read.mlp(require_type(block.shared_expert, qwen2_moe.Qwen2MoeMLP))
    gate = require_type(block.shared_expert_gate, torch.nn.Linear)
    if gate.bias is not None or down_proj.linear.biased:
        raise CannotFuse("the shared expert has a bias")
    return read.moe(block)._replace(shared_proj=gate_up_proj, shared_gate=gate.weight, out_proj=down_proj)


def _read_layer(read: Reader, layer: Any) -> Layer:
    require_type(layer, qwen3_5.Qwen3_5LinearDecoderLayer, qwen3_5.Qwen3_5AttentionDecoderLayer)
    has_linear_attention = type(layer) is qwen3_5.Qwen3_5LinearDecoderLayer
    attention = _gated_delta_net(read, layer.linear_attn) if has_linear_attention else _attention(read, layer)
    block = require_type(layer.mlp, qwen2_moe.Qwen2MoeMLP, qwen2_moe.Qwen2MoeSparseMoeBlock)
    mlp = read.mlp(block) if type(block) is qwen2_moe.Qwen2MoeMLP else _moe(read, block)
    return Layer(read_norm(layer.input_layernorm), attention, read_norm(layer.post_attention_layernorm), mlp)


_HYBRID = Architecture(qwen3_5.Qwen3_5ForCausalLM, _read_layer, marked_layers)
read_specs = _HYBRID.read_specs

_DIGESTS = {
    "qwen3_5.Qwen3_5LinearDecoderLayer.forward": "274350fa8f",
    "qwen3_5.Qwen3_5AttentionDecoderLayer.forward": "7f99f1f4e3",
    "qwen3_5.Qwen3_5AttentionDecoderLayer.self_attention": "2dd3ad7245",
    "qwen3_5.Qwen3_5AttentionDecoderLayer.forward_prepare_fused_gate": "ff23d1d890",
    "qwen3_5.Qwen3_5AttentionDecoderLayer.forward_prepare_native": "03a1cb55d0",
    "qwen3_5.Qwen3_5GatedDeltaNet.forward": "115a2a6f01",
    "qwen3_5.Qwen3_5GatedDeltaNet.fix_query_key_value_ordering": "c2c41d0f32",
    "qwen2_moe.Qwen2MoeMLP.forward": "b5e84d99ca",
    "qwen2_moe.Qwen2MoeSparseMoeBlock.forward": "df665b7feb",
}
SEAMS = (
    _HYBRID.seam(f"{SIGNATURE}, input_deepstack_embeds", digest="64d4bd26a7"),
    *replaced_seams("sglang.srt.models", _DIGESTS),
)
