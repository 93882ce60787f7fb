"""Quantises with auto-round. See `quantised_producers`."""

import gc
import json
import os
import sys

import torch
import transformers
from auto_round import AutoRound
from safetensors.torch import save_file


def rounder(model, options):
    architecture = transformers.AutoConfig.from_pretrained(model).architectures[0]
    network = getattr(transformers, architecture).from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return AutoRound(network, tokenizer, iters=0, disable_opt_rtn=True, amp=False, device_map="cpu", **options)


def produce(model, folder, format, **options):
    """The values are those of a second run, which rounds in the same way but does not pack."""
    _, saved = rounder(model, options).quantize_and_save(f"{folder}.saved", format=format)
    os.rename(saved, folder)
    network, _ = rounder(model, options).quantize()
    linear = {name: each for name, each in network.named_modules() if isinstance(each, torch.nn.Linear)}
    save_file({name: each.weight.data.clone() for name, each in linear.items()}, f"{folder}.values")


gc.freeze()  # it collects garbage after every step
for job in json.loads(sys.argv[1]):
    produce(**job)
