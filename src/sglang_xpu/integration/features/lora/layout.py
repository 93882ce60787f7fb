"""Reads from a loaded model which modules can take LoRA, and their sizes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase, MergedColumnParallelLinear, QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.lora import utils as lora_utils

from sglang_xpu.adapters import Layout, SavedWeight, Target
from sglang_xpu.adapters.layout import canonical, layer_of


def read_layout(model: Any, dtype: torch.dtype) -> None:
    """Call it before SGLang wraps the modules for LoRA."""
    # With duplicates, since a tied lm_head is the embedding under a second name.
    modules = dict(model.named_modules(remove_duplicate=False))
    absent = tuple(f"{canonical(name)}." for name, module in modules.items() if isinstance(module, PPMissingLayer))
    targets = [*_vocabulary(modules), *_in_layers(model)]
    model.xpu_layout = Layout(targets, dtype, elsewhere=lambda name: f"{canonical(name)}.".startswith(absent))


def layout_of(model: Any) -> Layout:
    return model.xpu_layout


def _vocabulary(modules: dict[str, Any]) -> Iterator[Target]:
    for name, module in modules.items():
        kind = canonical(name)
        if kind not in ("embed_tokens", "lm_head") or not isinstance(module, VocabParallelEmbedding):
            continue
        # Where an embedding scales its own output peft scales the update too, and SGLang would not.
        if kind == "embed_tokens" and type(module).forward is not VocabParallelEmbedding.forward:
            continue
        if kind == "lm_head" and not isinstance(module, ParallelLMHead) and name != "lm_head":
            continue
        words, width = module.org_vocab_size, module.embedding_dim
        inputs, outputs = (words, width) if kind == "embed_tokens" else (width, words)
        yield Target(name, kind, inputs, (outputs,), base=_saved_weight(module))


def _saved_weight(module: Any) -> SavedWeight | None:
    weight = getattr(module, "weight", None)
    if weight is None or weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    shard = module.shard_indices
    return SavedWeight(weight.detach()[: shard.num_org_elements], shard.org_vocab_start_index)


def _in_layers(model: Any) -> list[Target]:
    # A model may read another linear's weight without calling it, which would skip the update in silence.
    kinds = lora_utils.auto_detect_lora_target_modules(model) | set(getattr(model, "supported_lora_modules", ()))
    applies = getattr(model, "should_apply_lora", lambda name: True)
    targets: list[Target] = []
    for name, module in model.named_modules():
        if layer_of(name) is None or not applies(name):
            continue
        parts = name.split(".")
        kind = next((kind for kind in (".".join(parts[-2:]), parts[-1]) if kind in kinds), None)
        if isinstance(module, FusedMoE):
            targets += _experts(name, module)
        elif kind and isinstance(module, LinearBase):
            widths = _widths(kind, module, model)
            if len(widths) == lora_utils.get_stacked_multiply(kind, model):
                targets.append(Target(name, kind, module.input_size, widths))
    # The pool has one buffer for each kind in a layer, so two modules of a kind would get each other's update.
    buffers = Counter(map(_buffer, targets))
    return [target for target in targets if buffers[_buffer(target)] == 1]


def _buffer(target: Target) -> tuple[int | None, str, bool]:
    return layer_of(target.module), target.kind, bool(target.experts)


def _widths(kind: str, linear: Any, model: Any) -> tuple[int, ...]:
    if isinstance(linear, QKVParallelLinear):  # its output_sizes count the KV heads that ranks replicate
        heads = linear.total_num_kv_heads
        return linear.total_num_heads * linear.head_size, heads * linear.head_size, heads * linear.v_head_size
    if isinstance(linear, MergedColumnParallelLinear):
        return tuple(linear.output_sizes)
    if kind == "fused_qkv_a_proj_with_mqa":
        query = model.config.get_text_config().q_lora_rank
        return query, linear.output_size - query
    return (linear.output_size,)


def _experts(name: str, layer: Any) -> list[Target]:
    runner = layer.moe_runner_config
    # Given an alpha, SGLang interleaves the rows of lora_B, whether or not the model does. The kernels then give each
    # half of the rows a slice's lora_A, which is right only because peft has one lora_A for both.
    alternate = runner.gemm1_alpha is not None
    if (alternate and not runner.gate_up_interleaved) or runner.apply_router_weight_on_input or not runner.is_gated:
        return []
    experts = layer.num_experts - layer.num_fused_shared_experts
    hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition * layer.moe_tp_size
    return [
        Target(f"{name}.gate_up_proj", "gate_up_proj", hidden, (inner, inner), experts, alternate=alternate),
        Target(f"{name}.down_proj", "down_proj", inner, (hidden,), experts),
    ]
