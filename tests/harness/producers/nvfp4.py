"""compressed-tensors decompresses NVFP4 only to bfloat16. This calls the same two functions of it, for float32."""

import torch


def nvfp4_values(network):
    """Returns the weights of a compressed network's NVFP4 modules, by name."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    def values(module):
        packed = module.weight_packed.data
        numbers = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], dtype=torch.float32)
        scales = {"scale": module.weight_scale.data.float(), "global_scale": module.weight_global_scale.data}
        return dequantize(numbers, **scales, args=module.quantization_scheme.weights, dtype=torch.float32)

    return {name: values(each) for name, each in network.named_modules() if hasattr(each, "weight_global_scale")}
