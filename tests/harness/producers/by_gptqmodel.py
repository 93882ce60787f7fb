"""Quantises with gptqmodel, in its own environment. See `quantised_producers`."""

import json
import sys

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from safetensors.torch import save_file


def produce(model, folder, **options):
    """The values are those that gptqmodel's torch layers read back from the files."""
    torch.manual_seed(0)
    texts = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.randint(3, 250, (8, 1, 128))]
    network = GPTQModel.load(model, QuantizeConfig(**options, device="cpu", offload_to_disk=False))
    network.quantize(texts)
    network.save(folder)
    values = {}
    for name, layer in GPTQModel.load(
        folder, device="cpu", backend=BACKEND.TORCH, dtype=torch.float16
    ).model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            values[name] = layer.dequantize_weight().T.contiguous()
    save_file(values, f"{folder}.values")


for job in json.loads(sys.argv[1]):
    produce(**job)
