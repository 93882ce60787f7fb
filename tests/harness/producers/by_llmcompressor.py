"""Quantises with llmcompressor, in its own environment. See `quantised_producers`."""

import json
import sys

import datasets
import torch
import transformers
from compressed_tensors import ModelCompressor
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from nvfp4 import nvfp4_values
from safetensors.torch import save_file


def produce(model, folder, scheme, calibrated=False):
    """The values are those that its own version of compressed-tensors decompresses."""
    torch.manual_seed(0)
    ids = torch.randint(3, 250, (8, 128))
    texts = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    modifier = GPTQModifier if calibrated else QuantizationModifier
    recipe = modifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*mlp.gate$"])
    oneshot(model=network, recipe=recipe, dataset=texts if calibrated else None, num_calibration_samples=len(ids))
    network.save_pretrained(folder, save_compressed=True)
    in_float32 = nvfp4_values(network)
    ModelCompressor.from_pretrained_model(network).decompress_model(network)
    linear = {name: each for name, each in network.named_modules() if isinstance(each, torch.nn.Linear)}
    save_file({name: each.weight.data.clone() for name, each in linear.items()} | in_float32, f"{folder}.values")


for job in json.loads(sys.argv[1]):
    produce(**job)
