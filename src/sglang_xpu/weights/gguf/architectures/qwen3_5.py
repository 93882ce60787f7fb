"""Qwen3.5 to 3.8, with their MoE and their MTP layer.

Each of the delta net's K key heads has r value heads. transformers puts value head j of key head k at k r + j, and the
converter moves it to j K + k. The converter also stores -exp(A_log), and adds 1 to every norm but the delta net's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf.architectures._decoder import Decoder, Heads, Layer, minus_one
from sglang_xpu.weights.refusal import Refusal


class DeltaNet(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel: int  # of the convolution

    @classmethod
    def read(cls, model: Decoder) -> "DeltaNet":
        size = model.metadata.size
        key_heads, value_heads, inner = size("ssm.group_count"), size("ssm.time_step_rank"), size("ssm.inner_size")
        if value_heads % key_heads or inner % value_heads:
            raise model.metadata.wrong("ssm.time_step_rank", f"a multiple of {key_heads} that divides {inner}")
        return cls(key_heads, value_heads, size("ssm.state_size"), inner // value_heads, size("ssm.conv_kernel"))

    def fields(self) -> Fields:
        return {
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_size,
            "linear_value_head_dim": self.value_size,
            "linear_conv_kernel_dim": self.kernel,
        }

    def by_key_head(self, values: Tensor) -> Tensor:
        """Restores transformers' order of the value heads, along the first dimension."""
        return (
            values.unflatten(0, (self.value_heads // self.key_heads, self.key_heads, -1)).transpose(0, 1).flatten(0, 2)
        )

    def v_by_key_head(self, qkv: Tensor) -> Tensor:
        qk_rows = 2 * self.key_heads * self.key_size
        return torch.cat([qkv[:qk_rows], self.by_key_head(qkv[qk_rows:])])

    def add_to(self, layer: Layer) -> None:
        hidden, heads, inner = layer.model.hidden, self.value_heads, self.value_heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + inner
        net = layer._replace(name=f"{layer.name}.linear_attn")
        qkv = net.piece("in_proj_qkv.weight", channels, hidden)._replace(rows=self.v_by_key_head)
        z = net.piece("in_proj_z.weight", inner, hidden)._replace(rows=self.by_key_head)
        b, a = (net.piece(f"in_proj_{part}.weight", heads, hidden)._replace(rows=self.by_key_head) for part in "ba")
        net.add_group("attn_qkv_gate", {"attn_qkv": qkv, "attn_gate": z})
        net.add_group("ssm_beta_alpha", {"ssm_beta": b, "ssm_alpha": a})
        convolution = net.piece("conv1d.weight", channels, 1, self.kernel)
        net.add("ssm_conv1d.weight", convolution._replace(rows=self.v_by_key_head))
        net.add("ssm_dt.bias", net.piece("dt_bias", heads)._replace(rows=self.by_key_head))
        net.add("ssm_a", net.piece("A_log", heads)._replace(rows=self.by_key_head, undo=lambda rate: (-rate).log()))
        net.norms(self.value_size, ssm_norm="norm")
        output = net.piece("out_proj.weight", hidden, inner)
        if heads != self.key_heads:
            output = output._replace(columns=self.by_key_head, run=self.value_size)
        net.add("ssm_out.weight", output)


def _full_attention(layer: Layer, heads: Heads) -> None:
    layer.attention(heads, gated=True)
    layer.head_norms(heads, minus_one)


def _draft_layer(model: Decoder) -> Layer:
    """Adds the modules around the MTP layer, which the file holds as one more block. Returns that layer."""
    around = Layer(model, f"blk.{model.depth}.nextn", "mtp")
    around.linear("eh_proj", "fc", model.hidden, 2 * model.hidden)
    around.norms(undo=minus_one, enorm="pre_fc_norm_embedding", hnorm="pre_fc_norm_hidden", shared_head_norm="norm")
    return Layer(model, f"blk.{model.depth}", "mtp.layers.0")


def _mixers(model: Decoder) -> tuple[list[Layer], Fields]:
    """Adds all of each layer but its MLP. Returns the layers, with the MTP layer if there is one."""
    metadata, heads, delta_net = model.metadata, model.heads(), DeltaNet.read(model)
    if (drafts := metadata.size("nextn_predict_layers", 0, least=0)) >= min(2, model.depth):
        raise metadata.wrong("nextn_predict_layers", "0 or 1, and less than the number of blocks")
    model.depth -= drafts
    interval = metadata.size("full_attention_interval", 4)
    linear = [(index + 1) % interval > 0 for index in range(model.depth)]
    metadata.expect("attention.recurrent_layers", linear + [False] * drafts)  # SGLang reads only the interval
    layers = []
    # A file that holds only the MTP layer, with the embedding and the head, is served as a draft model.
    if not drafts or any(name.startswith("blk.0.") for name in model.catalogue.entries):
        layers = list(model.layers())
    for layer, is_linear in zip(layers, linear, strict=False):
        delta_net.add_to(layer) if is_linear else _full_attention(layer, heads)
    if drafts:
        layers.append(_draft_layer(model))
        _full_attention(layers[-1], heads)
    for layer in layers:
        layer.norms(undo=minus_one, attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
    rope = model.rope(heads, partial=True)
    sections = metadata.sizes("rope.dimension_sections", 4)
    if sections[3] or 2 * sum(sections) != round(rope["partial_rotary_factor"] * heads.size):
        raise Refusal(
            f"{metadata.prefix}.rope.dimension_sections is {sections}, which does not fit the rotated columns."
        )
    fields = {
        "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
        "full_attention_interval": interval,
        "mtp_num_hidden_layers": drafts,
        "rope_parameters": rope | {"mrope_section": sections[:3], "mrope_interleaved": True},
    }
    return layers, heads.fields() | delta_net.fields() | fields


def dense(model: Decoder) -> Fields:
    (layers, fields), width = _mixers(model), model.metadata.size("feed_forward_length")
    for layer in layers:
        layer.mlp(width)
    return model.ends("Qwen3_5ForCausalLM", "qwen3_5_text", minus_one) | fields | {"intermediate_size": width}


def moe(model: Decoder) -> Fields:
    (layers, fields), (count, used) = _mixers(model), model.expert_counts()
    width = model.metadata.size("expert_feed_forward_length")
    shared_width = model.metadata.size("expert_shared_feed_forward_length")
    for layer in layers:
        layer.linear("ffn_gate_inp", "mlp.gate", count, model.hidden)
        layer.experts(count, width)
        layer.linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, model.hidden)
        layer.mlp(shared_width, "mlp.shared_expert", "_shexp")
    fields |= {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width}
    fields |= {"shared_expert_intermediate_size": shared_width}
    return model.ends("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", minus_one) | fields


ARCHITECTURES = {"qwen35": dense, "qwen35moe": moe}
