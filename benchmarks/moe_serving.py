"""The cost of expert LoRA in the real engine, beside SGLang's XPU loop and csgmv: python -m benchmarks.moe_serving"""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks._rig import describe_rig
from sglang_xpu.bench import serving
from sglang_xpu.bench.serving import NO_LORA, Setup
from sglang_xpu.ops.models import MODELS

MODEL, LAYERS = next(model for model in MODELS if model.name == "Qwen3-30B-A3B"), 6
SETUPS = [
    Setup(NO_LORA, "eager"),
    Setup("xpu", "eager"),
    Setup("csgmv", "eager", providers="expert_lora=sglang"),
    Setup(NO_LORA, "graph"),
    Setup("xpu", "graph"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results") / "moe_serving.json")
    args = parser.parse_args()
    rows = []
    for row in serving.measure(MODEL, LAYERS, SETUPS, serving.WORKLOADS[:1], side_by_side=len(SETUPS)):
        print(row, flush=True)
        rows.append(dataclasses.asdict(row))
    rig = describe_rig()
    args.output.write_text(json.dumps(rig | {"layers": LAYERS, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
