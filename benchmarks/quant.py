"""Times the quantised matmuls of a Llama-3.1-8B layer, against Marlin and 16 bits: python -m benchmarks.quant"""

import dataclasses
import functools
import itertools

import torch

from benchmarks import _nvidia_peers, _results
from sglang_xpu import ops, settings
from sglang_xpu.bench import kernels
from sglang_xpu.bench.limits import measure_limits
from sglang_xpu.ops.core.spec import BF16
from sglang_xpu.ops.matmul import cases, fallback
from sglang_xpu.providers import timing
from sglang_xpu.providers.inputs import PAST_CACHE, OnDevice
from sglang_xpu.weights.codecs.fp8 import Fp8
from sglang_xpu.weights.codecs.int4 import Int4
from sglang_xpu.weights.codecs.int8 import Int8

SHAPES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
FORMATS = Int4(128), Fp8(), Fp8(128), Int8()
ROWS = 1, 2, 8, 16, 32, 64, 128, 512, 4096
SAMPLE = functools.partial(timing.samples, budget=0.01)


def measure(limits):
    make = functools.partial(OnDevice, settings.device_kind(), BF16)
    for form, shape in itertools.product(FORMATS, SHAPES):
        copies = 2 * PAST_CACHE // (shape[0] * shape[1])
        weights = [cases.random_weight(make(), form, *shape) for _ in range(copies)]
        unpacked = [fallback.unpack(weight, BF16) for weight in weights]
        for rows in ROWS:
            x, used = make().normal(rows, shape[1]), slice(None if rows <= 128 else 2)
            sets = [{"x": x, "weight": weight} for weight in weights[used]]
            op = ops.declared()[f"quant.{form.name}"]
            row = kernels.compare(op, str(form), sets, limits, True, False, SAMPLE, _nvidia_peers.of(op.name))
            row.record("graph", "16 bits", SAMPLE([functools.partial(torch.mm, x, w.T) for w in unpacked[used]], True))
            yield {"rows": rows, "shape": shape} | dataclasses.asdict(row)


if __name__ == "__main__":
    output = _results.parser(__file__, __doc__).parse_args().output
    limits = measure_limits()
    _results.save(output, **dataclasses.asdict(limits), rows=_results.shown(measure(limits)))
