"""Quantised forms of tiny models. Each comes with its twin: the same weights, dequantised, for transformers to score.

made = quantised.compressed(quantised.llama(), "w4a16")
with serve(made.folder) as engine:
    assert engine.compare([None], model=made.twin).error < TOLERANCE

with serve(model, quantization="int4") as engine:
    assert engine.compare([None], model=quantised.rounded(model, "int4")).error < TOLERANCE
"""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.readers import rounding
from tests.harness import building, models, rig
from tests.harness.producers.nvfp4 import nvfp4_values

PROJECTION = re.compile(r"layers\.\d+\..*\b(\w+_proj|in_proj_qkv|in_proj_z|mlp\.fc[12]|self_attn\.dense)$")
ROW_PARALLEL = ("o_proj", "down_proj", "out_proj")

# A shard of 96 splits a group of 64.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "initializer_range": 0.07}

INT4, INT8, FP8 = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
GROUPS, BY_TOKEN = {"strategy": "group", "group_size": 64}, {"strategy": "token", "dynamic": True}
SCHEMES = {  # of compressed-tensors
    "w4a16": {"weights": INT4 | GROUPS},
    "w4a16-32": {"weights": INT4 | GROUPS | {"group_size": 32}},
    "w4a16-16": {"weights": INT4 | GROUPS | {"group_size": 16, "symmetric": False}},
    "w8a16-16": {"weights": INT8 | GROUPS | {"group_size": 16}},
    "fp8-16": {"weights": FP8 | GROUPS | {"group_size": 16}},
    "w4a16-asymmetric": {"weights": INT4 | GROUPS | {"symmetric": False}},
    "w4a16-act-order": {"weights": INT4 | GROUPS | {"symmetric": False, "actorder": "group"}},
    "w4a16-channel": {"weights": INT4 | {"strategy": "channel"}},
    "w4a8": {"weights": INT4 | GROUPS, "input_activations": INT8 | BY_TOKEN},
    "w8a16": {"weights": INT8 | GROUPS},
    "w8a16-asymmetric": {"weights": INT8 | GROUPS | {"symmetric": False}},
    "w8a8": {"weights": INT8 | {"strategy": "channel"}, "input_activations": INT8 | BY_TOKEN},
    "nvfp4": {"weights": FP4, "input_activations": FP4 | {"dynamic": "local"}},
    "nvfp4a16": {"weights": FP4},
    "fp8-tensor": {"weights": FP8 | {"strategy": "tensor"}, "input_activations": FP8 | {"strategy": "tensor"}},
    "fp8-channel": {"weights": FP8 | {"strategy": "channel"}, "input_activations": FP8 | BY_TOKEN},
    "fp8-block": {"weights": FP8 | {"strategy": "block", "block_structure": [64, 64]}},
}


class Made(NamedTuple):
    folder: str
    twin: str


def made(key, write):
    """Returns a checkpoint and its twin, which `write(folder, twin)` writes once in a session."""

    def write_both(root):
        torch.manual_seed(0)
        write(Path(root, "quantised"), Path(root, "twin"))

    root = building.once(key, write_both)
    return Made(f"{root}/quantised", f"{root}/twin")


def tensors(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def description(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def save(model, folder, weights, quantization_config=None):
    """Saves a copy of a model with other weights."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file({name: each.clone().contiguous() for name, each in weights.items()}, f"{folder}/model.safetensors")
    config = json.loads(Path(folder, "config.json").read_text()) | {"quantization_config": quantization_config}
    Path(folder, "config.json").write_text(json.dumps({name: v for name, v in config.items() if v is not None}))
    return str(folder)


def llama(**config):
    return models.llama(**SIZES | config)


def qwen3_moe(**config):
    return models.qwen3_moe(**SIZES | {"num_experts": 4, "moe_intermediate_size": 192} | config)


def qwen3_5(moe=False, vision=False):
    config = SIZES | {"num_hidden_layers": 2, "size": 32}
    if moe:
        config |= {"num_experts": 4, "num_experts_per_tok": 2}
        config |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    return models.qwen3_5_with_images(tower_std=0.02, **config) if vision else models.qwen3_5(**config)


def gpt_oss():
    """Returns gpt-oss as it is published, with experts in MXFP4. transformers dequantises them for the twin."""

    def write(folder, twin):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        model = models.gpt_oss()
        stored, plain = tensors(model), tensors(model)
        for name in [name for name in stored if ".experts." in name]:
            if name.endswith("_bias"):
                stored[name] = plain[name] = 0.1 * torch.randn_like(stored[name])
                continue
            experts, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(blocks, scales).float().cpu()
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        save(model, folder, stored, {"quant_method": "mxfp4", "modules_to_not_convert": kept})
        save(model, twin, plain)

    return made("gpt-oss", write)


def _gpt_oss_parts(stacks):
    """Yields each expert's tensor's name, its stack's name, and its index there. Gate and up columns alternate."""
    for name, stack in stacks.items():
        block, kind = name.rpartition(".")[0], "bias" if name.endswith("bias") else "weight"
        columns = {"gate": slice(0, None, 2), "up": slice(1, None, 2)} if "gate_up" in name else {"down": slice(None)}
        for expert, part in itertools.product(range(len(stack)), columns) if ".experts." in name else ():
            yield f"{block}.{expert}.{part}_proj.{kind}", name, (expert, ..., columns[part])


def restacked(model, weights):
    """Converts gpt-oss's weights from a module for each expert's projection to the stacks that transformers holds."""
    stacks, weights = {name: each.float() for name, each in tensors(model).items() if ".experts." in name}, {**weights}
    for part, name, place in _gpt_oss_parts(stacks):
        stacks[name][place] = weights.pop(part).t()
    return weights | stacks


def gpt_oss_by_expert(scheme):
    model = models.gpt_oss()

    def write_apart(folder):
        torch.manual_seed(0)
        weights = tensors(model)
        apart = {part: 0.1 * torch.randn_like(weights[name][at].t()) for part, name, at in _gpt_oss_parts(weights)}
        save(model, folder, {name: each for name, each in weights.items() if ".experts." not in name} | apart)

    source = compressed(building.once((model, "apart"), write_apart), scheme)
    twin = building.once(
        (source, "stacked"), lambda folder: save(model, folder, restacked(model, tensors(source.twin)))
    )
    return Made(source.folder, twin)


def gemma4_in_stacks(scheme):
    """compressed-tensors packs each expert, and each kind of its tensors is then stacked, as in published files."""
    import transformers

    experts = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 128}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    heads = {"head_dim": 64, "global_head_dim": 64, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True}
    model = models.tiny(transformers.Gemma4TextConfig(**models.SIZES | SIZES | experts | layers | heads))

    def write_apart(folder):
        weights = tensors(model)
        for name in [name for name in weights if ".experts." in name]:
            block, _, stack = name.rpartition(".")
            weights |= {f"{block}.{number}.{stack}.weight": each for number, each in enumerate(weights.pop(name))}
        save(model, folder, weights)

    def stacked(folder):
        weights = tensors(folder)
        for name in [name for name in weights if ".experts.0." in name]:
            each = [weights.pop(name.replace("experts.0.", f"experts.{number}.")) for number in range(3)]
            weights[name.replace("experts.0.", "experts.").replace(".weight", "")] = torch.stack(each)
        return weights

    source = compressed(building.once((model, "apart"), write_apart), scheme)

    def write(folder, twin):
        save(model, folder, stacked(source.folder), description(source.folder))
        save(model, twin, stacked(source.twin))

    return made((source, "stacked"), write)


def rounded(model, code, tp_size=1, dtype=rig.DTYPE):
    """Returns the twin of a model that is served with `quantization=code`."""

    def values(name, weight):
        inputs = weight.shape[-1] // (tp_size if name.endswith(ROW_PARALLEL) else 1)
        codec = CODECS[code](next(size for size in (128, 64, 32) if inputs % size == 0) if code == "int4" else 0)
        shards = weight.reshape(-1, inputs).to(getattr(torch, dtype))
        return codec.decode(rounding.rounded(shards, codec)).view(weight.shape)

    def write(folder):
        weights = tensors(model)
        for name, weight in weights.items():
            if PROJECTION.search(module := name.removesuffix(".weight")):
                weights[name] = values(module, weight)
        heads = [name for name in weights if name.endswith("lm_head.weight")]
        (head,) = heads or [name for name in weights if name.endswith(("embed_tokens.weight", "wte.weight"))]
        weights[head] = in_int8(weights[head].to(getattr(torch, dtype)).float())
        save(model, folder, weights)

    return building.once((model, code, tp_size, dtype), write)


def in_int8(weight):
    """Rounds each row to multiples of the smallest step with which -128 to 127 steps cover it."""
    step = (weight / torch.where(weight < 0, -128, 127)).amax(1, keepdim=True)
    return (weight / step).round().nan_to_num() * step


def native_fp8(model, scheme):
    """Returns compressed-tensors' fp8 tensors under the names and config of Qwen's and DeepSeek's fp8 files."""
    source, block = compressed(model, scheme), SCHEMES[scheme]["weights"].get("block_structure")
    config = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    weights = {
        name + "_inv" * (bool(block) and name.endswith("_scale")): x for name, x in tensors(source.folder).items()
    }
    return Made(building.once((source, "native"), lambda folder: save(model, folder, weights, config)), source.twin)


def compressed(model, scheme, ignore=(), also=(), **others):
    """Returns a checkpoint that compressed-tensors has written, and the twin that it has dequantised.

    `ignore` and `also` are patterns of modules to leave and to add. `others` gives a pattern, by the name of the
    scheme that those modules take instead.
    """

    def write(folder, twin):
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        weights = tensors(model)
        shell = _linear_layers(weights, [name for name in weights if any(re.search(p, name) for p in also)])
        names = [name for name, module in shell.named_modules() if isinstance(module, torch.nn.Linear)]
        chosen = [name for name in names if PROJECTION.search(name) or any(re.search(p, name) for p in also)]
        groups = {name: SCHEMES[name] | {"targets": [f"re:.*{pattern}"]} for name, pattern in others.items()}
        config = QuantizationConfig(
            config_groups={"all": SCHEMES[scheme] | {"targets": ["Linear"]}} | groups,
            ignore=[*sorted({*names} - {*chosen}), *(f"re:.*{pattern}" for pattern in ignore)],
        )
        apply_quantization_config(shell, config)
        for module in shell.modules():
            if hasattr(module, "quantization_scheme"):
                _observe(module)
        compressor = ModelCompressor.from_pretrained_model(shell)
        compressor.compress_model(shell)
        rest = {name: each for name, each in weights.items() if name.removesuffix(".weight") not in names}
        compressor.update_config(save(model, folder, rest | shell.state_dict()))
        values = nvfp4_values(shell)
        compressor.decompress_model(shell)
        values = {name: shell.get_submodule(name).weight.data for name in names} | values
        save(model, twin, rest | {f"{name}.weight": each for name, each in values.items()})

    return made((model, scheme, ignore, also, others), write)


def _linear_layers(weights, embeddings):
    """Returns a tree with a Linear for each matrix. transformers' own model keeps a layer's experts in one tensor."""
    shell = torch.nn.Module()
    for name, weight in weights.items():
        if weight.ndim == 2 and name.endswith(".weight") and ("embed" not in name or name in embeddings):
            *path, last, _ = name.split(".")
            parent = shell
            for word in path:
                if not hasattr(parent, word):
                    parent.add_module(word, torch.nn.Module())
                parent = getattr(parent, word)
            parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], bias=False))
            getattr(parent, last).weight.data = weight
    return shell


def _observe(module):
    """Sets scales from each group's range. Modules of one input size share an act-order, as merged ones must."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight.data
    if hasattr(module, "weight_g_idx"):
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        module.weight_g_idx.data, weight = (order.argsort() // args.group_size).int(), weight[:, order]
    rows, groups = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(rows, len(weight) // rows, groups, -1)
    overall = None
    if hasattr(module, "weight_global_scale"):  # each module has its own, though llmcompressor makes merged ones equal
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale=overall)
    module.weight_scale.data = scales.half().float().view_as(module.weight_scale)
    module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
    for name in "input_scale", "input_global_scale":
        if hasattr(module, name):
            getattr(module, name).data.fill_(0.05)
