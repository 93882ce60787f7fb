"""Recovers transformers' `rope_parameters` from a file's metadata, and from the tensors that scale its frequencies."""

import math

import torch
from torch import Tensor

from sglang_xpu.configuration import Fields
from sglang_xpu.weights.gguf import tensors
from sglang_xpu.weights.gguf.catalogue import Catalogue
from sglang_xpu.weights.gguf.metadata import Metadata
from sglang_xpu.weights.refusal import Refusal

DIVISORS = "rope_freqs.weight"  # holds the number by which each frequency is divided
UNROTATED = 1e20  # the converter gives a pair that is not rotated a divisor above this
LLAMA3_LOW, LLAMA3_HIGH = 1.0, 4.0  # the frequency factors of every published model with Llama 3's scaling


def parameters(metadata: Metadata, catalogue: Catalogue, rotated: int) -> Fields:
    """Returns the parameters for heads in which `rotated` columns are rotated."""
    theta = metadata.positive("rope.freq_base", 10000.0)
    scaled = _scaling(metadata)
    if DIVISORS in catalogue and not scaled:
        scaled = _llama3(tensors.table(catalogue, DIVISORS, rotated // 2), theta)
    elif "rope_factors_long.weight" in catalogue and not scaled:
        scaled = _longrope(metadata, catalogue, rotated)
    return {"rope_type": "default", "rope_theta": theta} | scaled


def _scaling(metadata: Metadata) -> Fields:
    """As in llama.cpp, a factor without a type is linear."""
    kind = metadata.text("rope.scaling.type", "linear")
    factor = metadata.number("rope.scaling.factor", 0.0) or metadata.number("rope.scale_linear", 0.0)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise metadata.wrong("rope.scaling.type", "none, linear, yarn or longrope")
    if kind == "yarn":
        return _yarn(metadata)
    return {"rope_type": "linear", "factor": factor} if kind == "linear" and factor not in (0, 1) else {}


def _yarn(metadata: Metadata) -> Fields:
    metadata.expect("rope.scaling.yarn_ext_factor", 1.0)
    fields = {
        "rope_type": "yarn",
        "factor": metadata.positive("rope.scaling.factor"),
        "original_max_position_embeddings": metadata.size("rope.scaling.original_context_length"),
        "beta_fast": metadata.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.positive("rope.scaling.yarn_beta_slow", 1.0),
        # Older converters do not write this key, and gpt-oss is the one model that turns it off.
        "truncate": metadata.flag("rope.scaling.yarn_truncate", metadata.prefix != "gpt-oss"),
    }
    attention_factor = metadata.positive("rope.scaling.yarn_attn_factor", 0.0)
    return fields | ({"attention_factor": attention_factor} if attention_factor else {})


def _longrope(metadata: Metadata, catalogue: Catalogue, rotated: int) -> Fields:
    fields: Fields = {"rope_type": "longrope", "attention_factor": metadata.positive("rope.scaling.attn_factor")}
    fields["original_max_position_embeddings"] = metadata.size("rope.scaling.original_context_length")
    for length in "short", "long":
        fields[f"{length}_factor"] = tensors.table(catalogue, f"rope_factors_{length}.weight", rotated // 2).tolist()
    return fields


def _llama3(divisors: Tensor, theta: float) -> Fields:
    """The file keeps only the result of Llama 3's scaling, so this finds the parameters that give those divisors."""
    pairs, factor = len(divisors), float(divisors.max())
    wavelengths = 2 * math.pi * theta ** (torch.arange(pairs, dtype=torch.float64, device="cpu") / pairs)
    for original in 8192, *(1 << power for power in range(4, 21)):
        blend = ((original / wavelengths - LLAMA3_LOW) / (LLAMA3_HIGH - LLAMA3_LOW)).clamp(0, 1)
        if torch.allclose(1 / ((1 - blend) / factor + blend), divisors.double(), rtol=1e-4, atol=0):
            limits = {"low_freq_factor": LLAMA3_LOW, "high_freq_factor": LLAMA3_HIGH}
            return {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": original} | limits
    raise Refusal(f"{DIVISORS} scales the rope frequencies in another way than Llama 3 does.")


def proportional(metadata: Metadata, catalogue: Catalogue, head_size: int) -> Fields:
    """Returns the parameters of Gemma 4's full-attention layers, which rotate only their first pairs."""
    divisors = tensors.table(catalogue, DIVISORS, head_size // 2)
    rotated = int((divisors < UNROTATED).sum())
    if not (divisors[:rotated] == 1).all():
        raise Refusal(f"{DIVISORS} scales the rope frequencies in another way than Gemma 4 does.")
    theta = metadata.positive("rope.freq_base")
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": rotated / len(divisors)}
