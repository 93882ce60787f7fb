"""Finds which modules of a loaded model can take LoRA, their sizes, and the reason why each other module cannot.

That reason is called an obstacle. It is the end of the message that refuses an adapter which targets the module. A
module's kind is its name in SGLang's LoRA pool, such as qkv_proj.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.lora import utils as lora_utils
from sglang.srt.runtime_context import get_parallel

from sglang_xpu.adapters import Layout, SavedWeight, Target
from sglang_xpu.adapters.layout import canonical, layer_of
from sglang_xpu.adapters.refusal import MERGE
from sglang_xpu.integration.features.lora import rows
from sglang_xpu.integration.features.lora.wrappers import is_transformers_linear
from sglang_xpu.integration.features.quantisation.vocabulary_weight import VocabularyWeight

# A model may read a linear layer's weight without calling the layer, which would silently skip the LoRA update. So we
# accept only the layers that SGLang lists, the _PROJECTIONS of transformers' own code, and these, by parent class.
CALLED = {
    "DeepseekV2AttentionMLA": ("q_proj", "kv_a_proj_with_mqa"),
    "Gemma4DecoderLayer": ("per_layer_input_gate", "per_layer_projection"),
    "Gemma4TextModel": ("per_layer_model_projection",),
    "GraniteMoeSharedMLP": ("input_linear", "output_linear"),
    "Lfm2MLP": ("w1", "w2", "w3"),
    "PhiAttention": ("dense",),
    "PhiMLP": ("fc1", "fc2"),
}
_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "dense", "fc1", "fc2"}
_PLAIN = (linear.ColumnParallelLinear, linear.RowParallelLinear, linear.ReplicatedLinear)

_OUTSIDE = f"which is outside the language model's layers, where SGLang applies no LoRA. {MERGE}"
_BYPASSED = f"which SGLang does not pass through LoRA in this model. {MERGE}"
_UNNUMBERED = f"but SGLang's LoRA finds a layer by `layers.N` in its name, and this model's have other names. {MERGE}"

Found = Iterator[Target | tuple[str, str]]  # each item is a target, or a module's name and its obstacle


def read_layout(model: Any, dtype: torch.dtype, unserved: dict[str, str]) -> None:
    """Stores the model's `Layout` on it. This must run before SGLang wraps the modules for LoRA.

    `unserved` holds the obstacle for each kind of module that the LoRA backend does not support.
    """
    # Duplicates are kept, because a tied lm_head is the embedding under a second name.
    modules = dict(model.named_modules(remove_duplicate=False))
    absent = [name for name, module in modules.items() if isinstance(module, PPMissingLayer)]
    if not get_parallel().pp_group.is_last_rank and "lm_head" not in modules:
        absent.append("lm_head")
    on_other_stages = tuple(f"{canonical(name)}." for name in absent)
    found = [*_vocabulary(model, modules), *_layers(model, modules, unserved)]
    obstacles = dict(item for item in found if isinstance(item, tuple))
    # The pool has one buffer for each kind in a layer, so two modules of a kind would get each other's update.
    targets = [item for item in found if isinstance(item, Target)]
    buffers = Counter(map(buffer_of, targets))
    shared = f"but SGLang's pool has room for only one module of that name in a layer. {MERGE}"
    obstacles |= {target.module: shared for target in targets if buffers[buffer_of(target)] > 1}
    model.xpu_layout = Layout(
        [target for target in targets if buffers[buffer_of(target)] == 1],
        dtype,
        lambda name: f"{canonical(name)}.".startswith(on_other_stages),
        obstacles,
        getattr(model.config, "model_type", ""),
    )


def layout_of(model: Any) -> Layout:
    return model.xpu_layout


def buffer_of(target: Target) -> tuple[str, int]:
    """Returns the target's buffer name and layer in the pool. A linear between the layers counts as in layer 0."""
    return f"{target.kind}_moe" if target.experts else target.kind, layer_of(target.module) or 0


def _vocabulary(model: Any, modules: dict[str, Any]) -> Found:
    """Yields the targets and obstacles for the embedding and lm_head."""
    named = {name: module for name, module in modules.items() if canonical(name) in lora_utils.EMBEDDING_NAMES}
    has_head = "lm_head" in map(canonical, named) or any(isinstance(m, ParallelLMHead) for m in modules.values())
    headless = not has_head and getattr(model, "logits_processor", None) is not None
    if headless:
        yield "lm_head", f"but SGLang builds this model with no head: it reads the embedding's weight. {MERGE}"
    for name, module in named.items():
        kind = canonical(name)
        if headless:
            yield name, f"which SGLang also uses as this model's head, where the update does not belong. {MERGE}"
        elif hasattr(module, "embed_scale"):
            yield name, f"but this model's embedding scales its output, and SGLang's LoRA does not. {MERGE}"
        elif not isinstance(module, ParallelLMHead) and (
            type(module).forward is not VocabParallelEmbedding.forward or (kind == "lm_head" and name != kind)
        ):
            yield name, _BYPASSED
        else:
            vocab_size, width = module.org_vocab_size, module.embedding_dim
            inputs, outputs = (vocab_size, width) if kind == "embed_tokens" else (width, vocab_size)
            yield Target(name, kind, inputs, (outputs,), base=_saved_weight(module))


def _saved_weight(module: Any) -> SavedWeight | None:
    """Returns this shard's rows of the base weight, without padding, or None if SGLang has quantised it."""
    weight = getattr(module, "weight", None)
    if weight is None or weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    count, start = module.shard_indices.num_org_elements, module.shard_indices.org_vocab_start_index
    if not isinstance(weight, VocabularyWeight):
        return SavedWeight(weight.detach()[:count], start, weight.data_ptr())
    segment, rounds = weight.segment, weight.stored.rounds
    error = segment.read(slice(0, count))["scales"] / 2 if rounds else None
    return SavedWeight(weight[:count], start, segment.tensors[0].data_ptr(), error, quantised=not rounds)


def _layers(model: Any, modules: dict[str, Any], unserved: dict[str, str]) -> Found:
    """Yields the targets and obstacles for the linear layers and experts of the decoder."""
    kinds = lora_utils.auto_detect_lora_target_modules(model) | set(getattr(model, "supported_lora_modules", ()))
    applies = getattr(model, "should_apply_lora", lambda name: True)
    if all(layer_of(name) is None for name in modules):
        yield from ((name, _UNNUMBERED) for name, each in modules.items() if isinstance(each, torch.nn.ModuleList))
    # A vision or audio tower has numbered layers too, so the decoder's are recognised by their prefix.
    prefix = "layers." if any(canonical(name).startswith("layers.") for name in modules) else ""
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        path = canonical(name)
        called = any(leaf in CALLED.get(owner.__name__, ()) for owner in type(modules[parent]).__mro__)
        known = kinds | _PROJECTIONS if is_transformers_linear(module) else kinds
        kind = leaf if called else next((x for x in (".".join(name.split(".")[-2:]), leaf) if x in known), None)
        if not called and (layer_of(name) is None or not path.startswith(prefix)):
            if prefix and path not in ("", "layers", *lora_utils.EMBEDDING_NAMES) and "." not in path:
                yield name, _OUTSIDE
        elif isinstance(module, FusedMoE):
            yield from _experts(name, module) if applies(name) else [(name, _BYPASSED)]
        elif kind in unserved:
            yield name, unserved[kind]
        elif kind and _is_plain(module) and (called or applies(name)):
            yield _linear(name, kind, module, modules[parent], model)
        elif path.count(".") > 1 and next(module.children(), None) is None:  # any other leaf module in a layer
            yield name, _BYPASSED


def _is_plain(module: Any) -> bool:
    """Returns whether the layer has a standard `forward`. LoRA's wrapper replaces it, and can imitate no other."""
    if isinstance(module, linear.QKVParallelLinear) and module.v_head_size != module.head_size:
        return False
    return is_transformers_linear(module) or any(type(module).forward is plain.forward for plain in _PLAIN)


def _linear(name: str, kind: str, module: Any, parent: Any, model: Any) -> Target:
    config, widths = model.config.get_text_config(), (module.output_size,)
    if isinstance(module, linear.QKVParallelLinear):  # its output_sizes count the KV heads that ranks replicate
        queries, keys = module.total_num_heads * module.head_size, module.total_num_kv_heads * module.head_size
        order = (
            rows.deinterleaved_order(queries + keys, keys, module.head_size) if rows.deinterleaves_rope(model) else None
        )
        k_eq_v = getattr(config, "attention_k_eq_v", False) and config.layer_types[layer_of(name)] == "full_attention"
        return Target(name, kind, module.input_size, (queries, keys, keys), order=order, keys_as_values=k_eq_v)
    if isinstance(module, linear.MergedColumnParallelLinear):
        if rows.shards_contiguously(parent):
            return Target(name, kind, module.input_size, widths, order=rows.order_by_rank(module))
        if len(module.output_sizes) == lora_utils.get_stacked_multiply(kind, model):
            return Target(name, kind, module.input_size, tuple(module.output_sizes))
    if kind == "fused_qkv_a_proj_with_mqa":
        return Target(name, kind, module.input_size, (config.q_lora_rank, module.output_size - config.q_lora_rank))
    return Target(name, kind, module.input_size, widths)


def _experts(name: str, layer: Any) -> Found:
    runner = layer.moe_runner_config
    # With a gemm1_alpha, as in gpt-oss, SGLang interleaves the rows of lora_B, whether or not the model does. The
    # kernels then give each half of the rows one slice's lora_A, which is right only because peft has one for both.
    alternate = runner.gemm1_alpha is not None
    unsupported = {
        "are clamped but do not interleave gate and up": alternate and not runner.gate_up_interleaved,
        "take the router's weight on their input": runner.apply_router_weight_on_input,
        "have no gate": not runner.is_gated,
    }
    if cause := next((cause for cause, holds in unsupported.items() if holds), None):
        yield name, f"but SGLang's LoRA does not serve experts that {cause}, as this model's do. {MERGE}"
        return
    if layer.num_fused_shared_experts:
        fused = "which SGLang has fused with the routed experts. Start the server with --disable-shared-experts-fusion."
        yield from ((f"{name.rpartition('.')[0]}.{leaf}", fused) for leaf in ("shared_expert", "shared_experts"))
    experts = layer.num_experts - layer.num_fused_shared_experts
    hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition * layer.moe_tp_size
    yield Target(f"{name}.gate_up_proj", "gate_up_proj", hidden, (inner, inner), experts, alternate=alternate)
    yield Target(f"{name}.down_proj", "down_proj", inner, (hidden,), experts)
