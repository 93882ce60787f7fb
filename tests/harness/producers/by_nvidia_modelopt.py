"""Quantises with NVIDIA's ModelOpt, in its own environment. See `quantised_producers`."""

import copy
import json
import sys

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file


def dequantised(stored, module):
    codes, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
    if codes.dtype != torch.uint8:
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale, block_sizes=None)
    packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
    return packed.dequantize(scale=scale, double_scale=stored[f"{module}.weight_scale_2"], block_sizes={-1: 16})


def produce(model, folder, recipe, in_fp8=None):
    """The modules that match the pattern `in_fp8` take fp8, which makes a checkpoint of mixed precision."""
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = copy.deepcopy(getattr(mtq, recipe))
    for kind in ("weight", "input") if in_fp8 else ():
        config["quant_cfg"].append({"quantizer_name": f"{in_fp8}{kind}_quantizer", "cfg": {"num_bits": (4, 3)}})
    mtq.quantize(network, config, lambda calibrated: calibrated(torch.randint(3, 250, (8, 128))))
    export_hf_checkpoint(network, export_dir=folder)
    stored = load_file(f"{folder}/model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
    save_file({module: dequantised(stored, module) for module in modules}, f"{folder}.values")


for job in json.loads(sys.argv[1]):
    produce(**job)
