"""Writes a miniature with transformers: a small model with random weights and every kind of layer of the real one."""

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from sglang_xpu import configuration
from sglang_xpu.check import shrinking
from sglang_xpu.check.findings import Unchecked
from sglang_xpu.configuration import Fields

MAX_PARAMETERS = 700_000_000
# Weights are these values times a power of two. They are exact in bfloat16, and in int4, int8 and fp8 if each
# quantisation group also holds a -8, which fixes its scale. So quantising at load loses nothing.
LEVELS = torch.tensor([-4.0, -2, -1, 0, 1, 2, 2, 4])
LEVELS_RMS = 2.75  # including the -8 that each group gets


def lengths(text: Any, context: int) -> dict[str, int]:
    """Returns the sequence lengths past which the model behaves differently, such as its sliding window, by field.

    `text` is the language model's configuration. Lengths that no request can reach are left out.
    """
    rope = getattr(text, "rope_parameters", None) or {}
    found = {name: getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size", "index_topk")}
    if getattr(text, "attn_temperature_tuning", False):
        found["floor_scale"] = text.floor_scale
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        found["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    return {name: length for name, length in found.items() if type(length) is int and 0 < length < context}


def _network(fields: Fields) -> Any:
    config = configuration.read(fields)
    return getattr(transformers, fields["architectures"][0])._from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def _layer_signatures(fields: Fields) -> list[Any]:
    """Returns a signature for each layer: its weights' shapes, and its entries in the per-layer lists of `fields`."""
    with torch.device("meta"):
        network = _network(fields)
    text = network.config.get_text_config(decoder=True)
    depth = text.num_hidden_layers
    modules = (module for name, module in network.named_modules() if "vis" not in name)  # not a vision tower's
    stacks = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
    if not (layers := next((each for each in stacks if len(each) == depth), None)):
        return list(range(depth))
    listed = [value for value in text.to_dict().values() if isinstance(value, list) and len(value) == depth]
    listed = [values for values in listed if len(set(map(str, values))) <= 4]  # more would keep too many layers
    return [
        str([[(name, weight.shape) for name, weight in layer.named_parameters()], [each[number] for each in listed]])
        for number, layer in enumerate(layers)
    ]


def _keep_leading_layers(fields: Fields) -> None:
    """Cuts the configuration to the fewest leading layers, but at least two, that include every kind of layer."""
    text, kinds = shrinking.text_of(fields), _layer_signatures(fields)
    kept = min(max(2, 1 + max(map(kinds.index, kinds))), len(kinds))
    if text.get("num_kv_shared_layers"):  # keep two periods of the layer types: the second shares the first's KV cache
        types = configuration.read(fields).get_text_config(decoder=True).layer_types
        text["num_kv_shared_layers"] = period = 1 + max(map(types.index, types))
        kept = 2 * period
    shrinking.keep_layers(text, len(kinds), kept)


def _fill(network: Any) -> None:
    """Draws weights that keep each layer's output about as large as its input, so that an error in any layer shows.

    Norm weights, biases and other vectors get a little noise on their initial values.
    """
    for name, weight in network.state_dict().items():
        if not weight.is_floating_point():
            continue
        if weight.ndim < 2 or name.endswith(("A_log", "bias")):
            weight.copy_((weight + 0.1 * torch.randn_like(weight)).bfloat16())
            continue
        fan_in = math.prod(weight.shape[1:]) if "experts" not in name else max(weight.shape[-2:])
        rows, columns = weight.shape[-2:]
        weight.copy_(LEVELS[torch.randint(len(LEVELS), weight.shape, dtype=torch.int32)])
        peaks = (torch.arange(rows)[:, None] % 32 + torch.arange(columns) % 32) == 31  # one in 32 along either axis
        weight.masked_fill_(peaks, -8).mul_(2.0 ** -round(math.log2(LEVELS_RMS * math.sqrt(fan_in))))


@torch.no_grad()
def write(fields: Fields, folder: Path) -> Any:
    """Writes the miniature, and returns it in float32. `fields` are already shrunk, except for the number of layers."""
    _keep_leading_layers(fields)
    with torch.device("meta"):
        if (size := _network(fields).num_parameters()) > MAX_PARAMETERS:
            raise Unchecked(f"even its miniature has {size:,} weights")
    torch.manual_seed(0)
    network = _network(fields).eval()
    _fill(network)
    transformers.logging.disable_progress_bar()
    network.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(fields, indent=1))
    return network


def adapt(network: Any, targets: list[str], folder: Path) -> Any:
    """Writes a random LoRA adapter on the language model's dense layers in `targets`. Returns the peft model."""
    import peft

    def chosen(name: str) -> bool:
        return name.rpartition(".")[2] in targets and not any(word in name for word in ("vis", "audio", "expert"))

    names = [name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear) and chosen(name)]
    config = peft.LoraConfig(r=8, target_modules=f"({'|'.join(names)})" if names else "all-linear")
    adapted = peft.get_peft_model(network, config)
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data = (torch.randn_like(weight) * 0.5 / math.sqrt(weight.shape[-1])).bfloat16().float()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()
