"""The cost of expert LoRA in the real engine, beside SGLang's XPU loop and csgmv: python -m benchmarks.moe_serving"""

import dataclasses

from benchmarks import _results
from sglang_xpu.bench import serving
from sglang_xpu.bench.serving import NO_LORA, Setup
from sglang_xpu.bench.shapes import QWEN3_MOE

MODEL, LAYERS = QWEN3_MOE, 6
THEIRS = "experts=sglang"  # in every row, so that they differ only in LoRA
SETUPS = [
    Setup(NO_LORA, "eager", providers=THEIRS),
    Setup("xpu", "eager", providers=THEIRS),
    Setup("csgmv", "eager", providers=f"{THEIRS},expert_lora=sglang"),
    Setup(NO_LORA, "graph", providers=THEIRS),
    Setup("xpu", "graph", providers=THEIRS),
]


def main():
    args = _results.parser(__file__, __doc__).parse_args()
    rows = serving.measure(MODEL, LAYERS, SETUPS, serving.WORKLOADS[:1], side_by_side=len(SETUPS))
    _results.save(args.output, layers=LAYERS, rows=_results.shown(map(dataclasses.asdict, rows)))


if __name__ == "__main__":
    main()
