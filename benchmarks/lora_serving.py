"""The cost of dense LoRA in the real engine, beside SGLang's Triton back ends: python -m benchmarks.lora_serving"""

from dataclasses import asdict

from benchmarks import _results
from sglang_xpu.bench import serving
from sglang_xpu.bench.limits import measure_limits
from sglang_xpu.bench.serving import NO_LORA, Setup, Workload
from sglang_xpu.bench.shapes import LLAMA_8B

# Four engines fit in 80 GB. In this order the baseline of each mode takes turns with the back ends nearest to it.
SETUPS = [
    *(Setup(backend, "graph") for backend in (NO_LORA, "xpu", "triton_v2", "triton")),
    *(Setup(backend, "eager") for backend in (NO_LORA, "xpu", "triton", "csgmv")),
    Setup("csgmv", "graph"),
    Setup("triton_v2", "eager"),
]
WIDER = Workload("C", 512, 64, requests=3, ranks=(32,) * 3)  # in engines of its own, as it would widen the others' pool


def waves(setup):
    """Eager waves are long, so they are repeated most where the difference is smallest."""
    return 5 if setup.mode == "graph" or setup.backend in (NO_LORA, "xpu") else 3


def rows():
    yield from serving.measure(LLAMA_8B, 32, SETUPS, waves=waves, side_by_side=4)
    yield from serving.measure(LLAMA_8B, 32, SETUPS[:4], [WIDER], waves=waves, side_by_side=4)


if __name__ == "__main__":
    output = _results.parser(__file__, __doc__).parse_args().output
    measured = _results.shown(map(asdict, rows()))
    _results.save(output, **asdict(measure_limits()), rows=measured)
