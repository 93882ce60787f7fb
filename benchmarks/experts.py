"""Times one layer of Qwen3-30B-A3B's experts against SGLang's Triton runner and Marlin.

python -m benchmarks.experts
"""

import dataclasses

import torch

from benchmarks import _nvidia_peers, _results
from sglang_xpu import ops, settings
from sglang_xpu.bench import kernels
from sglang_xpu.bench.limits import measure_limits
from sglang_xpu.ops.core.spec import BF16
from sglang_xpu.ops.experts import cases
from sglang_xpu.ops.experts.spec import ExpertLayer
from sglang_xpu.providers.inputs import OnDevice
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.plain import PLAIN

LAYERS = [ExpertLayer(BF16, 128, 8, 2048, 768, formats=(form, form)) for form in (Int4(128), PLAIN)]
TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096


def batches(layer, arguments, tokens):
    """Yields batches with different routes, so that one batch's experts are not in the L2 cache for the next."""
    for _ in range(max(16 // tokens, 2)):
        x = arguments["x"].new_empty(tokens, layer.hidden).normal_()
        weights, routes = torch.randn(tokens, layer.experts, device=x.device).softmax(1).topk(layer.top_k)
        yield arguments | {"x": x, "routes": routes.int(), "weights": weights, "scale": 1.0}


def measure(limits):
    op, marlin = ops.declared()["experts"], _nvidia_peers.of("experts")
    for layer in LAYERS:
        arguments = cases.build(OnDevice(settings.device_kind(), layer.dtype), layer, 1)
        for tokens in TOKENS:
            sets = list(batches(layer, arguments, tokens))
            row = kernels.compare(op, str(layer.formats[0]), sets, limits, True, False, more_peers=marlin)
            yield {"tokens": tokens} | dataclasses.asdict(row)


if __name__ == "__main__":
    output = _results.parser(__file__, __doc__).parse_args().output
    limits = measure_limits()
    _results.save(output, **dataclasses.asdict(limits), rows=_results.shown(measure(limits)))
