"""Inputs for the experts."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from sglang_xpu.ops.core.cases import FLOATS, Case, Cases, Maker, Work
from sglang_xpu.ops.core.spec import BF16, FP16, FP32
from sglang_xpu.ops.core.tiles import cdiv
from sglang_xpu.ops.experts.kernels.plans import BLOCKS
from sglang_xpu.ops.experts.layout import Hooks, Nonlinearity
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.ops.matmul.cases import isolate_codes, random_weight, smaller
from sglang_xpu.ops.moe.cases import random_routes
from sglang_xpu.weights.codec import Codec
from sglang_xpu.weights.codecs import CODECS
from sglang_xpu.weights.codecs.codebook_quants import Iq3S
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8
from sglang_xpu.weights.codecs.k_quants import Q4K
from sglang_xpu.weights.codecs.mxfp4 import Mxfp4
from sglang_xpu.weights.codecs.nvfp4 import Nvfp4
from sglang_xpu.weights.codecs.plain import PLAIN
from sglang_xpu.weights.weight import Segment


def _fake_adapter(x: Tensor, out: Tensor, weights: Tensor, routes: Tensor) -> None:
    """A hook that stands in for LoRA. It adds a quarter of the first input to each result."""
    out += (x[:, :1].view(len(out), -1, 1) / 4).to(out.dtype)


def build(make: Maker, layer: ExpertLayer, tokens: int, hooked: bool = False, awkward: bool = False) -> dict[str, Any]:
    """Builds a call. An `awkward` one has every quantised value, gates past the limit, and invalid routes."""
    inputs = layer.hidden, layer.intermediate
    outputs = layer.intermediate * (1 if layer.function.rows == "ungated" else 2), layer.hidden
    matmuls = zip(layer.formats, outputs, layer.columns or inputs, layer.biases, inputs, strict=True)
    gate_up, down = (
        random_weight(make, form, layer.experts, rows, columns, bias=bias, inputs=width)
        for form, rows, columns, bias, width in matmuls
    )
    if awkward:
        isolate_codes(make, gate_up)
        isolate_codes(make, down)
        routes = random_routes(make, tokens, layer.top_k, layer.experts, strays=tokens > 1)
    else:  # As from a router, a token's experts all differ.
        routes = make.put(torch.rand(tokens, layer.experts, generator=make.generator).topk(layer.top_k).indices.int())
    x = make.normal(tokens, layer.hidden, std=max(layer.function.limit / 2, 1.0) if awkward else 1.0)
    if awkward and layer.function.limit > 2:
        x[1::2] /= 4  # These tokens' gates lie on the activation's curve, which large gates hide.
    return {
        "x": x,
        "routes": routes,
        "weights": make.normal(tokens, layer.top_k, dtype=torch.float32),
        "gate_up": gate_up,
        "down": down,
        "function": layer.function,
        "scale": 0.7,
        "hooks": Hooks(_fake_adapter, _fake_adapter) if hooked else None,
    }


def _case(layer: ExpertLayer, tokens: int, hooked: bool = False, awkward: bool = True) -> Case:
    sizes = f"{layer.top_k} of {layer.experts} {layer.hidden}x{layer.intermediate} columns={layer.columns}"
    kind = " ".join(map(str, (*layer.formats, *layer.function, *layer.biases)))
    label = f"tokens={tokens} {sizes} {kind}" + (" hooked" if hooked else "") + (" awkward" if awkward else "")
    return Case(label, layer.dtype, lambda make: build(make, layer, tokens, hooked, awkward))


def _twice(form: Codec) -> tuple[Codec, Codec]:
    return form, form


_GPT_OSS = Nonlinearity("clamped", "alternate", 1.0, 1.702), _twice(Mxfp4()), (True, True)
_ORDERED = _twice(Int4(32, zeros=True, ordered=True))
_LAYERS = (
    *(ExpertLayer(dtype, 8, 3, 96, 64, *_GPT_OSS) for dtype in FLOATS),
    ExpertLayer(FP32, 8, 2, 72, 40, Nonlinearity("gelu", limit=0.5), biases=(True, False)),
    ExpertLayer(BF16, 8, 2, 64, 32, Nonlinearity("relu2", "ungated")),
    ExpertLayer(FP32, 8, 2, 72, 40, Nonlinearity("gelu_tanh"), _ORDERED, columns=(96, 64)),
    ExpertLayer(FP16, 8, 2, 64, 136, formats=(Int8(), Fp8(128))),
)
# On Intel these take block loads, in both matmuls or in just one. Their rows end within a step.
_OF_BLOCK_LOADS = (
    ExpertLayer(BF16, 2, 2, 160, 128, *_GPT_OSS),
    ExpertLayer(FP16, 2, 2, 144, 48, formats=(Nvfp4(), PLAIN), biases=(True, True)),
    ExpertLayer(BF16, 2, 2, 112, 112, formats=_ORDERED, columns=(144, 128)),
    ExpertLayer(BF16, 2, 2, 64, 32, formats=(Fp8(16), Int4(16))),
)


def checked(spec: ExpertLayer) -> list[Case]:
    """Uses fewer and smaller experts, which select the same kernels.

    The third batch leaves blocks of 64 over half full, and the last one needs the two-launch sort.
    """
    experts = max(3, cdiv(spec.top_k, 4))
    layer = dataclasses.replace(
        spec, experts=experts, hidden=smaller(spec.hidden), intermediate=smaller(spec.intermediate)
    )
    if spec.columns:
        layer = dataclasses.replace(layer, columns=(smaller(spec.columns[0]), smaller(spec.columns[1])))
    pairs = 1, max(spec.top_k, experts) + 1, 64 * experts, BLOCKS[64] * experts + 1
    return [_case(layer, cdiv(count, spec.top_k), hooked) for hooked in {False, spec.adapted} for count in pairs]


def decoding(spec: ExpertLayer) -> list[Case]:
    return [_case(spec, tokens, awkward=False) for tokens in (1, 8)]


def work(x: Tensor, routes: Tensor, gate_up: Segment, down: Segment, **_: Any) -> Work:
    """Counts only the weights of the experts that the routes reach, or on the meta device are expected to."""
    pairs, experts = routes.numel(), gate_up.experts
    reached = 1 - (1 - 1 / experts) ** pairs if routes.is_meta else len(routes.cpu().unique()) / experts
    flops = 2 * pairs * sum(weight.outputs * weight.columns for weight in (gate_up, down))
    return Work(2 * x.nbytes + int(reached * (gate_up.nbytes + down.nbytes)), flops)


CASES = Cases(
    ExpertLayer,
    edge_cases=[
        *(_case(layer, tokens) for layer in _LAYERS for tokens in (1, 7)),
        *(_case(layer, tokens, hooked=True) for layer in _LAYERS[2:5] for tokens in (2, 7)),
        _case(ExpertLayer(FP16, 24, 3, 1032, 32), 2, hooked=True),  # few enough pairs to stay unsorted
        *(_case(dataclasses.replace(_LAYERS[0], experts=2), tokens) for tokens in (9, 90)),
        *(_case(layer, tokens) for layer in _OF_BLOCK_LOADS for tokens in (7, 100)),
        _case(_OF_BLOCK_LOADS[0], 7, hooked=True),
        *(_case(ExpertLayer(BF16, 3, 2, 32, 16, formats=(Q4K(), Iq3S())), tokens) for tokens in (1, 3)),
    ],
    more_edge_cases=[
        _case(ExpertLayer(BF16, 3, 2, 512, 64, formats=_twice(codec())), tokens)
        for codec in CODECS.values()
        if not codec.pads
        for tokens in (1, 7, 100)
    ],
    checked=checked,
    timed=lambda spec: decoding(spec) + [_case(spec, tokens, awkward=False) for tokens in (64, 512, 2048)],
    decoding=decoding,
    work=work,
)
