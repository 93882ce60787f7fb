"""Tiny MoE models, and expert adapters in each form in which they are saved."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.harness import models

HIDDEN, INNER, EXPERTS, LAYERS = 64, 48, 6, 2
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def qwen3_moe(**config):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": INNER, "norm_topk_prob": True}
    heads = {"head_dim": 64, "num_attention_heads": 2}
    return models.tiny(transformers.Qwen3MoeConfig(**models.SIZES | sizes | heads | config))


def biased_config():
    """GLM-4 MoE routes by a sigmoid, and chooses with a bias."""
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": INNER, "n_shared_experts": 1}
    return transformers.Glm4MoeConfig(**models.SIZES, **experts, n_group=1, topk_group=1, head_dim=32)


def fused(model, parameters=FUSED, modules=(), **config):
    return models.adapter(model, target_parameters=list(parameters), target_modules=list(modules), **config)


def per_expert_tensors(rank, names=("gate_proj", "up_proj", "down_proj"), block="mlp"):
    """As peft wrote them while each expert was a module."""
    generator, tensors = torch.Generator().manual_seed(rank), {}
    for layer in range(LAYERS):
        for expert in range(EXPERTS):
            for name, (inputs, outputs) in zip(names, [(HIDDEN, INNER), (HIDDEN, INNER), (INNER, HIDDEN)], strict=True):
                key = f"base_model.model.model.layers.{layer}.{block}.experts.{expert}.{name}"
                tensors[f"{key}.lora_A.weight"] = 0.1 * torch.randn(rank, inputs, generator=generator)
                tensors[f"{key}.lora_B.weight"] = 0.05 * torch.randn(outputs, rank, generator=generator)
    return tensors, {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(names)}


def per_expert(folder, rank, **naming):
    tensors, config = per_expert_tensors(rank, **naming)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
